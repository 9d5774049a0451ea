"""Find, by trial, the route by which each of a model's layers can do without its padding."""

import functools
import re
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from keepbit.transformers._kinds import by_name, classes_in
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._tokens import Tokens
from keepbit.transformers._unpadding.layers import Axes, Batch, Plan, Route, fits, operands_of, results_of
from keepbit.transformers._unpadding.trials import Record, Trials

Plans = dict[str, tuple[Plan, ...]]  # by the layer's name

_ACTS_ON_ROWS = re.compile(r"DropPath|StochasticDepth|Dropout\dd")  # only in training, which no trial shows


def _axes(value: Any, rows: int, length: int) -> Axes:
    axes: list[str | int] = ["tokens" if size == length else size for size in value.shape]
    if "tokens" in axes[1:] and value.shape[0] % rows == 0:
        axes[0] = "rows"
    elif rows in axes:
        axes[axes.index(rows)] = "rows"
    elif "tokens" in axes[1:] and value.shape[0] == 1:
        axes[0] = "rows"
    return tuple(axes)


def _new_batch(trials: Trials) -> Batch:
    return Batch(Tokens(trials.real), call_cost=2)


def _works(trials: Trials, plan: Plan, record: Record) -> bool:
    watcher = trials.watcher
    watcher.makes_positions = False

    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher.watch(*next(iter(operands_of(args, kwargs).values())).shape[:2])
        try:
            return trials.layers[record.name].forward(*args, **kwargs)
        finally:
            watcher.rest()

    try:
        with torch.no_grad():
            output = _new_batch(trials).run(plan, watched, record.args, record.kwargs)
        pairs = zip(plan.results, results_of(output), results_of(record.output), strict=True)
        agrees = all(
            trials.agree(ours, true, digits=0.7) for source, ours, true in pairs if source == "tokens"
        )
    except Exception:
        return False
    # A layer that numbers its own tokens may do with those numbers what only a long row shows.
    return agrees and (plan.route == "trimmed on the right" or not watcher.makes_positions)


def _plan(trials: Trials, record: Record, handed_on: set[int]) -> tuple[Plan, ...]:
    """The first route that gives the padded call's results, if one does."""
    layer, operands = trials.layers[record.name], operands_of(record.args, record.kwargs)
    places = {id(value): place for place, value in operands.items()}
    results = results_of(record.output)
    sources = tuple("tokens" if trials.is_of_tokens(each) else places.get(id(each)) for each in results)
    if sources[0] != "tokens" or not trials.is_of_tokens(next(iter(operands.values()), None)):
        return ()
    if not all(isinstance(each, (Tensor, CompactMask)) for each in operands.values()):
        return ()
    if any(source is None and id(each) in handed_on for source, each in zip(sources, results, strict=True)):
        return ()  # It makes something for the later layers, such as a bias for all pairs of tokens.
    axes = {place: _axes(value, *trials.real.shape) for place, value in operands.items()}
    has_own_mask = isinstance(by_name(layer, record.args, record.kwargs).get("attention_mask"), Tensor)
    needs_rows = has_own_mask or any(map(_ACTS_ON_ROWS.search, classes_in(layer)))
    for route in get_args(Route):
        plan = Plan(route, axes, sources)
        is_possible = fits(plan, operands, *trials.real.shape) and not (needs_rows and route == "packed")
        if is_possible and _works(trials, plan, record):
            return (plan,)
    return ()


def _work_together(trials: Trials, plans: Plans, expected: list[Tensor]) -> bool:
    """Whether the whole model is as it was, and its last row depends on no other. This is the last trial."""
    batch = _new_batch(trials)

    def run(plan: Plan, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return batch.run(plan, forward, args, kwargs)

    for name, layer in trials.layers.items():
        if plans[name]:
            layer.forward = functools.partial(run, plans[name][0], layer.forward)
    try:
        actual, _ = trials.split(trials.call())
        crosses = trials.reach([each[-1, :4] for each in actual])[:-1].any()
        return not crosses and all(
            trials.agree(*pair, digits=0.5) for pair in zip(actual, expected, strict=True)
        )
    except Exception:
        return False
    finally:
        for layer in trials.layers.values():
            vars(layer).pop("forward", None)


def find_plans(trials: Trials, records: list[Record], expected: list[Tensor]) -> Plans:
    """For the plain call that gave these, and for one with positions, which some models then hand on."""
    if records and "position_ids" in trials.parameters:
        trials.call(position_ids=torch.ones_like(trials.real).cumsum(1) - 1)
        records = records + trials.records
    operands = [operands_of(record.args, record.kwargs) for record in records]
    handed_on = {id(value) for each in operands for value in each.values()}
    kinds: dict[tuple[str, ...], Record] = {}
    for record, places in zip(records, operands, strict=True):
        kinds.setdefault((record.name, *places), record)
    plans: Plans = dict.fromkeys(trials.layers, ())
    for record in kinds.values():
        plans[record.name] += _plan(trials, record, handed_on)
    is_sound = expected and any(plans.values()) and _work_together(trials, plans, expected)
    return plans if is_sound else {}
