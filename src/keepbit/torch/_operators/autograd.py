"""An operator's node in the autograd graph, on either route."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from keepbit.torch import _internals
from keepbit.torch._generated import Code, define, listed
from keepbit.torch._guards import guard_for
from keepbit.torch._internals import is_traced
from keepbit.torch._launch import Launcher, Named, Operands, Results


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """From a tuple to the tuple of its items at `places`, with no Python frame."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Gradient(NamedTuple):
    """Backward as one call. It takes what was saved by name, and the gradients of the first results."""

    operator: Any
    options: Any
    incoming: tuple[str, ...]  # the operands that take those gradients
    found: dict[str, str]  # for each forward operand's gradient: a result of the call, or an incoming one
    renamed: dict[str, str] | None = None  # saved tensors that the call knows by another name

    def operand_names(self, saved: Iterable[str]) -> list[str]:
        """For the gradients, and then for each saved tensor."""
        return [*self.incoming, *((self.renamed or {}).get(name, name) for name in saved)]

    def run(self, saved: Named, grads: Sequence[Tensor | None]) -> Named:
        operands = _named(self.operand_names(saved), (*grads[: len(self.incoming)], *saved.values()))
        known = operands | _named(self.operator.kernel.results, self.operator(self.options, **operands))
        return {name: known.get(source) for name, source in self.found.items()}


class Step:
    """All of a recorded call but its operands, so that calls of one signature share it."""

    def __init__(
        self,
        operator: Any,
        options: Any,
        needs: frozenset[str],
        launcher_for: Callable[[Any], Launcher],
        may_have_tangents: bool = False,
    ) -> None:
        self.operator, self.options, self.needs = operator, options, needs
        self.saved: tuple[str, ...]
        own_options, self.saved = operator.saves(options, needs) if needs else (options, ())
        self.launcher = launcher_for(own_options)
        results, count = operator.kernel.results, len(operator.operands)
        self.pick_saved = picker([(*operator.operands, *results).index(name) for name in self.saved])
        self.results = operator.node_results(options)
        self.pick_results = picker(range(count, count + len(self.results)))
        self.constant_places = [results.index(name) for name in operator.constant_results if name != "bits"]
        self.may_have_tangents = may_have_tangents
        self.is_plain = not (may_have_tangents or operator.remakes_results or "seed" in self.saved)
        self.expected: list[Any] = []  # the types and shapes of what is saved, and then of the results
        self.repeated: Callable[..., Any] | None = None  # backward, once it has been checked and prepared


def _prepare_backward(step: Step, grads: Operands, saved: Operands) -> Callable[..., Any] | None:
    """Backward for gradients and saved tensors like these. For any others it returns None."""
    gradient = step.operator.gradient(step.options, step.needs)
    if gradient is None or step.may_have_tangents or grads[0] is None:
        return None
    operator, names = gradient.operator, gradient.operand_names(step.saved)
    values = (*grads[: len(gradient.incoming)], *saved)
    given = dict(zip(names, values, strict=True))
    if (launcher := operator.launcher(gradient.options, tuple(map(given.get, operator.operands)))) is None:
        return None
    operands = [name if name in given else None for name in operator.operands]
    found = [gradient.found.get(name) if name in step.needs else None for name in step.operator.operands]
    is_unwritten = "not ctx.watch.has_seen_a_write() and " if step.operator.remakes_results else ""
    lines = [
        f"if {is_unwritten}guard({listed(names)}):",
        *["    seed = ctx.number if seed is None else seed"] * ("seed" in names),
        f"    {listed(operator.kernel.results)} = launcher({listed(operands)})",
        f"    return None, {listed(found)}",
    ]
    unused = [f"_{place}" for place in range(len(gradient.incoming), len(grads))]
    parameters = ["ctx", *gradient.incoming, *unused, *names[len(gradient.incoming) :]]
    return define("backward", parameters, Code(lines, {"guard": guard_for(values), "launcher": launcher}))


class WriteWatch:
    """Tells whether a tensor has been written in place since, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.witness = tensor.detach()  # It shares the count of writes, and goes on doing so once emptied.
        if _internals.are_bare((tensor,)):
            self.witness.data = tensor.new_empty(0)
        self.version = self.witness._version

    def has_seen_a_write(self) -> bool:
        return self.witness._version != self.version


def types_and_shapes(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if tensor is None else (tensor.dtype, tensor.shape) for tensor in tensors]


def check_unchanged(saved: tuple[Any, ...], grads: tuple[Any, ...], expected: list[Any]) -> None:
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
    for place in step.constant_places:
        ctx.mark_non_differentiable(results[place])
    if step.may_have_tangents:
        ctx.save_for_forward(*(each if isinstance(each, Tensor) else None for each in operands + results))
    ctx.expected = types_and_shapes((*tensors, *results))
    return tuple(tensors)


def _restore_seed_and_results(ctx: Any, step: Step, saved: Named) -> Named:
    rest = _named(["seed"], [ctx.number]) if "seed" in step.saved else {}
    if ctx.watch is not None and ctx.watch.has_seen_a_write():
        with torch.no_grad():
            rest |= _named(step.operator.kernel.results, step.operator(step.options, **saved, **rest))
    return rest


class Recorded(_internals.OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Any:
        values = operands + step.launcher(*operands)
        saved, results = step.pick_saved(values), step.pick_results(values)
        ctx.step = step
        if not step.is_plain:
            saved = _save_seed_and_watch(ctx, step, operands, results, saved)
        ctx.to_save, ctx.materialize_grads = saved, False  # as its two methods would, in less time
        if not step.expected:
            step.expected = types_and_shapes((*saved, *results))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        step: Step = ctx.step
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (1 + len(step.operator.operands))
        tensors, is_eager = ctx.saved_tensors, not (is_grad_enabled() or is_traced())
        if is_eager and (repeated := step.repeated) and (gradients := repeated(ctx, *grads, *tensors)):
            return gradients
        operator, saved = step.operator, _named(step.saved, tensors)
        check_unchanged(tensors, grads, step.expected if step.is_plain else ctx.expected)
        if is_eager:
            step.repeated = _prepare_backward(step, grads, tensors)
        operator.note_backward(ctx, saved)
        if not step.is_plain:
            saved |= _restore_seed_and_results(ctx, step, saved)
        found = operator.backward(step.options, step.needs, saved, _named(operator.kernel.results, grads))
        return None, *[found.get(name) if name in step.needs else None for name in operator.operands]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operator, saved = ctx.step.operator, ctx.saved_tensors
        operands = _named(operator.operands, saved) | _named(["seed"], [ctx.number])
        results = _named(operator.kernel.results, saved[len(tangents) :])
        # PyTorch turns forward mode off here, which would make `jvp` of `jvp` zero.
        with _internals.forward_mode(True):
            found = operator.jvp(ctx.step.options, operands, results, _named(operator.operands, tangents))
        return tuple(map(found.get, ctx.step.results))
