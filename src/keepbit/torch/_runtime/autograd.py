"""An operator's node in the autograd graph, on either route."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from keepbit._contract.arrays import ArrayInfo
from keepbit._formulas.namespace import Named
from keepbit._strides.replay import prepared
from keepbit.torch._arguments.tensors import DTYPES
from keepbit.torch._private.autograd import Modes, OneLevelFunction, count_of_writes
from keepbit.torch._private.dispatch import are_bare, is_traced, signatures_check
from keepbit.torch._runtime.backend import thread_counts
from keepbit.torch._runtime.launch import Launcher, Operands, Results
from keepbit.torch._runtime.signatures import bare_signatures, device_of, layouts_of


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """From a tuple to the tuple of its items at `places`, with no Python frame."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Step(NamedTuple):
    """All of a recorded call but its operands, so that calls of one signature share it."""

    operator: Any
    options: Any
    needs: frozenset[str]
    launcher: Launcher
    saved: tuple[str, ...]
    results: tuple[str, ...]
    pick_saved: Callable[..., Any]  # these two take the operands and then the results
    pick_results: Callable[..., Any]
    is_plain: bool  # it keeps nothing but the tensors that it saves
    # The types and shapes of what is saved, and then of the results. None on the dispatcher's route.
    expected: tuple[Any, ...] | None
    backwards: list[Any]  # the last two that it prepared, each with a quick check of its tensors


def make_step(
    operator: Any,
    options: Any,
    needs: frozenset[str],
    launcher_for: Callable[[Any], Launcher],
    infos: Mapping[str, ArrayInfo] | None = None,
) -> Step:
    """The eager route gives the operands' `infos`. Only the dispatcher's may meet tangents."""
    own_options, saved = operator.saves(options, needs) if needs else (options, ())
    names, results = (*operator.operands, *operator.results), operator.node_results(options)
    expected = None
    if infos is not None:
        known = {
            "seed": ArrayInfo((), "int64"),
            **infos,
            **operator.definition.describe(own_options, **infos),
        }
        arrays = map(known.get, (*saved, *results))
        expected = tuple(each and (DTYPES[each.dtype], each.shape) for each in arrays)
    pick_saved = picker([names.index(name) for name in saved])
    pick_results = picker(range(len(operator.operands), len(operator.operands) + len(results)))
    is_plain = not (infos is None or operator.remakes_results or "seed" in saved)
    launcher, picks = launcher_for(own_options), (pick_saved, pick_results)
    return Step(operator, options, needs, launcher, saved, results, *picks, is_plain, expected, [])


def _prepare_backward(
    operator: Any, needs: frozenset[str], options: Any, expected: Any, signatures: Any, *_: Any
) -> tuple[Launcher, Any, Any] | None:
    """Backward as one launch, with what picks its operands and then the gradients.

    They pick from the saved tensors, the results' gradients, the seed, None, and then the launch's results.
    """
    saved, gradient = operator.saves(options, needs)[1], operator.gradient(options, needs)
    if gradient is None or signatures[len(saved)] is None:
        return None
    if any(
        each and (each[0].dtype, each[1]) != wanted for each, wanted in zip(signatures, expected, strict=True)
    ):
        return None  # for `check_unchanged` to say
    backward, count = gradient.operator, len(gradient.incoming)
    names = [*gradient.operand_names(saved)[count:], *gradient.incoming]
    places = {name: place for place, name in enumerate(names)} | {"seed": len(signatures)}
    absent = len(signatures) + 1
    given = [signatures[places[name]] if name in places else None for name in backward.tensors]
    launcher = backward.prepare(gradient.options, device_of(given), layouts_of(backward.tensors, given))
    pick_operands = picker([places.get(name, absent) for name in backward.operands])
    places |= {name: absent + 1 + place for place, name in enumerate(backward.results)}
    found = [places[gradient.found[name]] if name in needs else absent for name in operator.operands]
    return launcher, pick_operands, picker([absent, *found])


def _launch_backward(ctx: Any, step: Step, saved: Operands, grads: Operands) -> Operands | None:
    """The gradients, if backward is one plain call."""
    seed = None
    if not step.is_plain:
        if step.expected is None or (ctx.watch is not None and ctx.watch.has_seen_a_write()):
            return None
        seed = saved[step.saved.index("seed")] if ctx.number is None else ctx.number
    if is_grad_enabled() or is_traced():
        return None
    tensors = saved + grads
    classes = (*map(type, tensors),)
    for own_classes, check, pick_given, call in step.backwards:  # noqa: B007
        if classes == own_classes and check(*pick_given(tensors)):
            break
    else:
        if (signatures := bare_signatures(tensors)) is None:
            return None
        known = step.operator, step.needs, step.options, step.expected
        call = prepared(_prepare_backward, *known, signatures, *thread_counts())
        pick_given = picker([place for place, each in enumerate(signatures) if each])
        latest = classes, signatures_check(pick_given(tensors)), pick_given, call
        step.backwards[:] = latest, *step.backwards[:1]
    if call is None:
        return None
    launcher, pick_operands, pick_gradients = call
    values = (*tensors, seed, None)
    return pick_gradients(values + launcher(*pick_operands(values)))


class WriteWatch:
    """Tells whether a tensor has been written in place since, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.witness = tensor.detach()  # It shares the count of writes, and goes on doing so once emptied.
        if are_bare((tensor,)):
            self.witness.data = tensor.new_empty(0)
        self.version = count_of_writes(self.witness)

    def has_seen_a_write(self) -> bool:
        return count_of_writes(self.witness) != self.version


def types_and_shapes(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if tensor is None else (tensor.dtype, tensor.shape) for tensor in tensors]


def check_unchanged(saved: tuple[Any, ...], grads: tuple[Any, ...], expected: Sequence[Any]) -> None:
    """Kernels trust what reaches backward, and a hook or `.data =` may have swapped a tensor for another."""
    for place, tensor in enumerate(saved + grads):
        if tensor is not None and (found := (tensor.dtype, tensor.shape)) != expected[place]:
            raise RuntimeError(
                f"a tensor saved for backward was {expected[place]}, and came back as {found}; a "
                "saved-tensor hook must restore each one's type and shape"
                if place < len(saved)
                else f"a result of {expected[place]} got a gradient of {found}; "
                "a hook must keep its type and shape"
            )


def _named(names: Iterable[str], values: Iterable[Any]) -> Named:
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def _save_seed_and_watch(
    ctx: Any, step: Step, operands: Operands, results: Results, saved: Operands
) -> Operands:
    """For a step with a seed, a watched result or tangents. Returns the tensors to save."""
    ctx.number = None if isinstance(operands[-1], Tensor) else operands[-1]
    tensors, ctx.watch = [each if isinstance(each, Tensor) else None for each in saved], None
    if step.operator.remakes_results and saved:
        # Autograd would refuse a write to the result, or miss it under a checkpoint. `.data` it ignores.
        ctx.watch, tensors[len(operands)] = WriteWatch(results[0]), results[0].data
    for name, result in zip(step.results, results, strict=True):
        if name in step.operator.constant_results and name != "bits":
            ctx.mark_non_differentiable(result)
    if step.expected is None:
        ctx.save_for_forward(*(each if isinstance(each, Tensor) else None for each in operands + results))
        ctx.expected = types_and_shapes((*tensors, *results))
    return tuple(tensors)


def _restore_seed_and_results(ctx: Any, step: Step, saved: Named) -> Named:
    rest = _named(["seed"], [ctx.number]) if "seed" in step.saved else {}
    if ctx.watch is not None and ctx.watch.has_seen_a_write():
        with torch.no_grad():
            rest |= _named(step.operator.results, step.operator(step.options, **saved, **rest))
    return rest


class Recorded(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Any:
        values = operands + step.launcher(*operands)
        saved, results = step.pick_saved(values), step.pick_results(values)
        ctx.step = step
        if not step.is_plain:
            saved = _save_seed_and_watch(ctx, step, operands, results, saved)
        ctx.to_save, ctx.materialize_grads = saved, False  # as its two methods would, in less time
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        step: Step = ctx.step
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (1 + len(step.operator.operands))
        tensors = ctx.saved_tensors
        if gradients := _launch_backward(ctx, step, tensors, grads):
            return gradients
        operator, saved = step.operator, _named(step.saved, tensors)
        check_unchanged(tensors, grads, ctx.expected if step.expected is None else step.expected)
        operator.note_backward(ctx, saved)
        if not step.is_plain:
            saved |= _restore_seed_and_results(ctx, step, saved)
        found = operator.backward(step.options, step.needs, saved, _named(operator.results, grads))
        return None, *[found.get(name) if name in step.needs else None for name in operator.operands]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operator, saved = ctx.step.operator, ctx.saved_tensors
        operands = _named(operator.operands, saved) | _named(["seed"], [ctx.number])
        results = _named(operator.results, saved[len(tangents) :])
        # PyTorch turns forward mode off here, which would make `jvp` of `jvp` zero.
        modes, given = Modes.now()._replace(forward=True), _named(operator.operands, tangents)
        found = modes.call(operator.jvp, ctx.step.options, operands, results, given)
        return tuple(map(found.get, ctx.step.results))
