"""What is known of a model from its trials, and so whether one call of it would read padding."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from keepbit.transformers._kinds import Kwargs, classes_in, parameters_of
from keepbit.transformers._unpadding.layers import Plan, results_of
from keepbit.transformers._unpadding.routes import find_plans
from keepbit.transformers._unpadding.trials import ROWS, Trials
from keepbit.transformers._unpadding.twin import MixesTokens

_STUDIED = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "labels")


class Study(NamedTuple):
    subject: tuple[Any, ...]  # the study holds for as long as this does
    obstacle: str = ""  # why every call runs padded
    mask_rank: int = 2
    reads_padding: tuple[str, ...] = ()  # in which of `ROWS`
    gives_states: bool = False  # whether its first result is a hidden state for each token
    scores_tokens: bool = False  # whether its logits are for each token
    label_lag: int | None = None  # how far before a label its loss reads; None if that is unknown
    plans: Mapping[str, tuple[Plan, ...]] = {}


def _pad_token(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def subject_of(model: Any) -> tuple[Any, ...]:
    return classes_in(model), _pad_token(model), any(each.is_meta for each in model.parameters())


def _may_be_labelled(real: Tensor, lag: int) -> Tensor:
    return real & F.pad(real[:, :-1], (1, 0), value=True) if lag else real


def _label_lag(trials: Trials) -> int | None:
    for lag in (0, 1):
        try:
            output = trials.call(labels=torch.where(_may_be_labelled(trials.real, lag), 0, -100))
        except Exception:
            return None
        losses = [each for each in trials.split(output)[1] if each.ndim == 0]
        if losses and not (trials.reach(losses) & ~trials.real).any():
            return lag
    return None


def _first_call(trials: Trials) -> Any:
    try:
        return trials.call()
    except (RuntimeError, IndexError, ValueError):  # A choice among texts has one more axis.
        if "MultipleChoice" not in type(trials.twin).__name__:
            raise
        trials.inputs = {name: value[:, None] for name, value in trials.inputs.items()}
        return trials.call()


def _own_results(output: Any) -> list[Tensor]:
    """Without the tuples of states, whose first may come before any layer."""
    results = output.values() if isinstance(output, Mapping) else results_of(output)
    return [each for each in results if isinstance(each, Tensor) and each.is_floating_point()]


def _conclusions(trials: Trials, subject: tuple[Any, ...]) -> Study:
    output = _first_call(trials)
    (of_tokens, others), records = trials.split(output), trials.records
    if not any(each.requires_grad for each in of_tokens + others):
        return Study(subject, "its layers do not take their tokens as (batch, tokens, ...)")
    if any(each.ndim and not each.requires_grad for each in _own_results(output)):
        return Study(subject, "one of its results has no gradient, so it may read padding unseen")
    has_text = trials.real.any(1, keepdim=True)  # The stock model may give NaN to the empty row.
    if (trials.reach(list(map(trials.at_real_tokens, of_tokens))) & ~trials.real & has_text).any():
        raise MixesTokens("a path that attention_mask does not close")
    if trials.watcher.counts_tokens:
        return Study(subject, "a layer counts its tokens, padding too, as an expert with a capacity does")
    read = trials.reach(others) & ~trials.real
    first = results_of(output)[0]
    named = output if isinstance(output, Mapping) else {"logits": first}
    scores_tokens = trials.is_of_tokens(named.get("logits"))
    return Study(
        subject,
        mask_rank=trials.inputs["attention_mask"].ndim,
        reads_padding=tuple(name for name, row in zip(ROWS, read, strict=True) if row.any()),
        gives_states=trials.is_of_tokens(named.get("last_hidden_state", first)),
        scores_tokens=scores_tokens,
        label_lag=_label_lag(trials) if scores_tokens else 0 if "logits" in named else None,
        plans=find_plans(trials, records, of_tokens),
    )


def _study(model: Any, stocks: dict[int, str]) -> Study:
    subject, trials = subject_of(model), None
    try:
        trials = Trials(model, stocks)
        with trials.watcher:
            return _conclusions(trials, subject)
    except MixesTokens:
        raise
    except Exception as error:
        return Study(subject, f"a trial on a small batch failed ({type(error).__name__}: {error})")
    finally:
        if trials is not None:
            vars(trials).clear()  # Its hooks make a cycle, which would hold the weights.


def study(model: Any, stocks: dict[int, str]) -> Study:
    """`stocks` has, by id, the modules that are to take the back end, and the attention that each has had.

    It runs in a thread of its own, which none of the caller's modes, hooks or autocast reach.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_study, model, stocks).result()


def _is_known(model: Any, name: str) -> bool:
    """Whether the argument was tried, or is only on its way to a model inside this one."""
    if name in _STUDIED or name.startswith("decoder_"):
        return True
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)][1:]
    return any(name in parameters_of(type(part)) for part in parts)


def obstacle_by_study(model: Any, study: Study, given: Kwargs) -> str:
    """Why such a call runs padded, wherever its padding lies."""
    mask, labels = given["attention_mask"], given.get("labels")
    text = given.get("input_ids", given.get("inputs_embeds"))
    if study.obstacle:
        return study.obstacle
    if text is None or mask.ndim != study.mask_rank or text.shape[: mask.ndim] != mask.shape:
        return "attention_mask does not have the shape of the text"
    if "always" in study.reads_padding:
        return "its pooler reads padding"
    is_misshapen = study.scores_tokens and getattr(labels, "shape", None) != mask.shape
    if labels is not None and (study.label_lag is None or is_misshapen):
        return "its loss may read padding"
    for name, value in given.items():
        if isinstance(value, Tensor) and value.ndim and not _is_known(model, name):
            return f"the model may read padding when it is given {name}"
    return ""


def reads_padding(model: Any, study: Study, given: Kwargs, real: Tensor) -> Tensor | None:
    """Whether its pooler or its loss does, in this batch. None if they never do."""
    ways = []
    if "first" in study.reads_padding:
        ways.append(~real[:, 0].all())
    if "holes" in study.reads_padding:
        ways.append(((real & ~F.pad(real[:, :-1], (1, 0))).sum(1) > 1).any())
    if "empty" in study.reads_padding:
        ways.append(~real.any(1).all())
    if "ids" in study.reads_padding:
        pad, ids = _pad_token(model), given.get("input_ids")
        is_text = torch.ones_like(real) if pad is None or ids is None else ids.reshape(real.shape) != pad
        ways += [(is_text & ~real).any(), ~is_text.any(1).all()]
    if type(kept := given.get("logits_to_keep")) is int and kept == 1:  # as `generate` asks
        ways.append(~real[:, -1].all())
    if study.scores_tokens and "labels" in given:
        is_labelled = given["labels"].to(real.device) != -100
        ways.append((is_labelled & ~_may_be_labelled(real, study.label_lag or 0)).any())
    return torch.stack(ways).any() if ways else None
