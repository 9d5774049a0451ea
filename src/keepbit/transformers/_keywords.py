"""Which of the keywords that attention is left with may be passed over.

A model hands its layers all the keywords that it was called with, so most have nothing to do with attention.
One matters if the model's own eager attention function reads it.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from keepbit.transformers._kinds import globals_beside

# These select keys in ways that "eager" is told of by its mask, and other back ends are not.
_SELECT_KEYS = ("block_indices", "block_table", "read_index", "write_index")
_HONOURED = (
    *("dropout", "scaling", "is_causal", "position_bias", "softcap", "s_aux", "sliding_window"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "output_attentions"),
)
# These say nothing new, or nothing of attention.
_HARMLESS = (
    *("position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k", "deterministic"),
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "num_items_in_batch"),
)


def eager_functions(kind: type) -> set[Callable[..., Any]]:
    """The eager attention functions beside a layer's classes."""
    return {
        value
        for names in globals_beside(kind)
        for name, value in names.items()
        if "eager_attention" in name and inspect.isfunction(value)
    }


@functools.lru_cache(maxsize=1024)
def _read_by_eager(kind: type) -> frozenset[str] | None:
    """The keywords that they name, as arguments or as in `kwargs.get("head_mask")`; None if unknown."""
    names: set[str] = set()
    for function in eager_functions(kind):
        try:
            names.update(re.findall(r"""["'](\w+)["']""", inspect.getsource(function)))
        except OSError:
            return None
        names.update(inspect.signature(function).parameters)
    return frozenset(names) or None


@torch.compiler.assume_constant_result
def _may_matter(kind: type, keyword: str) -> bool:
    read = _read_by_eager(kind)
    return keyword not in _HARMLESS if read is None else keyword in read


def refusal(module: nn.Module, what: str) -> NotImplementedError:
    return NotImplementedError(
        f'{type(module).__name__} asks for {what}, which attn_implementation="keepbit" cannot honour; '
        'use attn_implementation="eager"'
    )


def wants_weights(keywords: dict[str, Any]) -> bool:
    """Some models keep `output_attentions` from their layers, and collect the weights by hooks."""
    collected = None if torch.compiler.is_dynamo_compiling() else output_capturing._active_collector.get()
    return bool(keywords.get("output_attentions")) or "attentions" in (collected or ())


def needs_eager(module: nn.Module, keywords: dict[str, Any]) -> bool:
    given = [name for name, value in keywords.items() if value is not None and name not in _HONOURED]
    return wants_weights(keywords) or any(_may_matter(type(module), name) for name in given)


def check_keywords(module: nn.Module, keywords: dict[str, Any], mask: Any) -> None:
    if wants_weights(keywords):
        raise refusal(module, "output_attentions=True")
    for keyword, value in keywords.items():
        if value is None or keyword == "output_attentions":
            continue
        if keyword == "cache" and "Paged" in type(value).__name__:
            raise refusal(module, "a paged cache")
        # A model that has put its choice of keys into the mask has made a tensor of that.
        selects_keys = keyword in _SELECT_KEYS or (keyword == "indices" and not isinstance(mask, Tensor))
        if selects_keys or _may_matter(type(module), keyword):
            raise refusal(module, f"{keyword}=")
