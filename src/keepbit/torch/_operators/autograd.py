"""An operator's node in the autograd graph, on either route."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from keepbit.torch import _internals
from keepbit.torch._launch import Launcher, Named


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
        self.may_have_tangents = may_have_tangents
        own_options, self.saved = operator.saves(options, needs) if needs else (options, ())
        self.launcher = launcher_for(own_options)
        results = operator.kernel.results
        self.saved_places = [(*operator.operands, *results).index(name) for name in self.saved]
        # Bits that are made only for backward are no result of the call.
        self.unasked = results.index("bits") if own_options != options else len(results)
        self.constant_places = [results.index(name) for name in operator.constant_results if name != "bits"]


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


class Recorded(_internals.OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Any:
        results = step.launcher(operands)
        values = operands + results
        saved = [values[place] for place in step.saved_places]
        ctx.step, ctx.number, ctx.watch = step, None, None
        if "seed" in step.saved and not isinstance(operands[-1], Tensor):
            ctx.number, saved[step.saved.index("seed")] = operands[-1], None
        if step.operator.remakes_results and saved:
            # Autograd would refuse a write to the result, or miss it under a checkpoint. `.data` it ignores.
            ctx.watch, saved[len(operands)] = WriteWatch(results[0]), results[0].data
        ctx.save_for_backward(*saved)
        results = results[: step.unasked] + (None,) * (len(results) - step.unasked)
        ctx.expected = types_and_shapes((*saved, *results))
        ctx.set_materialize_grads(False)
        for place in step.constant_places:
            ctx.mark_non_differentiable(results[place])
        if step.may_have_tangents:
            ctx.seed = None if isinstance(operands[-1], Tensor) else operands[-1]
            ctx.save_for_forward(*(each if isinstance(each, Tensor) else None for each in operands + results))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        step: Step = ctx.step
        operator = step.operator
        found = {}
        if named_grads := _named(operator.kernel.results, grads):
            tensors = ctx.saved_tensors
            check_unchanged(tensors, grads, ctx.expected)
            saved = _named(step.saved, tensors)
            if ctx.number is not None:
                saved["seed"] = ctx.number
            if ctx.watch is not None and ctx.watch.has_seen_a_write():
                with torch.no_grad():
                    saved |= _named(operator.kernel.results, operator(step.options, **saved))
            found = operator.backward(step.options, step.needs, saved, named_grads)
        return None, *[found.get(name) if name in step.needs else None for name in operator.operands]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operator, saved = ctx.step.operator, ctx.saved_tensors
        operands = _named(operator.operands, saved) | _named(["seed"], [ctx.seed])
        results = _named(operator.kernel.results, saved[len(tangents) :])
        # PyTorch turns forward mode off here, which would make `jvp` of `jvp` zero.
        with _internals.forward_mode(True):
            found = operator.jvp(ctx.step.options, operands, results, _named(operator.operands, tangents))
        return tuple(map(found.get, operator.kernel.results))
