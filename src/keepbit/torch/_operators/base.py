"""One description of an operator, and the two routes by which a call reaches its kernel.

The direct route serves plain eager calls, at the cost of one `autograd.Function` at most. Every other
call goes through `torch.ops.keepbit`, where compile, export, `torch.func`, forward mode, dispatch modes
and subclasses see it as they see a built-in operator.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from keepbit.torch import _internals
from keepbit.torch._backend import Backend, backend_for
from keepbit.torch._internals import are_bare, is_bare_call
from keepbit.torch._operators import schema
from keepbit.torch._operators.batching import batched_call
from keepbit.torch._operators.flops import teach_counters
from keepbit.torch._operators.plain import exports_plainly
from keepbit.torch._operators.saving import WriteWatch, save_checked, saved_unchanged
from keepbit.torch._operators.storage import check_storage

Tensors = Sequence[Any]  # an operator's operands in order, with None for those that are absent
Run = Callable[["Operator", Any, Tensors], Any]

_LIBRARY = torch.library.Library("keepbit", "DEF")


class _Call(NamedTuple):
    """The one argument of an operator's `autograd.Function` that is no tensor."""

    operator: "Operator"
    options: Any
    run: Run
    records: bool = True
    may_have_tangents: bool = False


class Operator(ABC):
    """`operator(options, tensors)` gives one tensor or a tuple, of which some may be differentiable."""

    name: str
    operands: tuple[str, ...]  # as a schema declares them; the first is the data
    results = 1
    constant_results: tuple[int, ...] = ()  # those that have no derivative
    options_type: type
    # Under `vmap`: operands that the kernel cannot take with a batch axis, and results that get none.
    unbatchable: tuple[str, ...] = ()
    unbatched_results: tuple[int, ...] = ()
    # `record` saves the operands and then the results, which backward makes again if they were overwritten.
    remakes_results = False

    def __init__(self) -> None:
        self.operand_names = [operand.split()[-1] for operand in self.operands]
        function: Any = type(type(self).__name__, (_Recorded,), {})
        self._apply = function.apply
        arguments = ", ".join([*self.operands, *schema.declare(self.options_type)])
        results = ", ".join(["Tensor"] * self.results)
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        _LIBRARY.define(f"{self.name}({arguments}) -> ({results})", tags=tags)
        self.op = getattr(torch.ops.keepbit, self.name).default
        _LIBRARY.impl(self.name, self._on_flat(self.compute), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._on_flat(self._autograd_step), "Autograd")
        torch.library.register_fake(self.op, self._on_flat(self.allocate), lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._vmap_step, lib=_LIBRARY)

    @abstractmethod
    def allocate(self, options: Any, tensors: Tensors) -> Any:
        """Empty results. This is shape inference too, so sizes may be symbolic."""

    @abstractmethod
    def run_kernel(self, backend: Backend, options: Any, tensors: Tensors) -> Any:
        """The results, laid out as `allocate` lays them out."""

    @abstractmethod
    def formula(self, options: Any, tensors: Tensors) -> Any:
        """The results from plain PyTorch operators."""

    @abstractmethod
    def batched(self, options: Any, size: int) -> Any:
        """The options for data with a new leading axis, all along which the mask is the same."""

    def flops(self, options: Any, tensors: Tensors) -> int:
        """Those of its matrix products, which are all that `FlopCounterMode` counts."""
        return 0

    def record(self, run: Run, options: Any, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        """Get the results from `run`, and choose what to save for the gradients in `needs`."""
        return run(self, options, tensors), tensors

    @abstractmethod
    def backward(self, options: Any, saved: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        """A gradient or None for each operand. Autograd sums and casts it to the operand's shape and type."""

    def jvp(self, options: Any, tensors: Tensors, results: Tensors, tangents: Tensors) -> Tensors:
        """A tangent or None for each result. `tensors` are still dual."""
        duals = _as_tuple(self.formula(options, tensors))
        return [
            None if index in self.constant_results else _tangent(dual) for index, dual in enumerate(duals)
        ]

    def __call__(self, options: Any, tensors: Tensors) -> Any:
        if not (is_bare_call() and are_bare(tensors)):
            if exports_plainly():
                return self.formula(options, tensors)
            return self.dispatch(options, tensors)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._apply(_Call(self, options, Operator.compute), *tensors)
        return self.compute(options, tensors)

    def compute(self, options: Any, tensors: Tensors) -> Any:
        check_storage(self.operand_names, tensors)
        return self.run_kernel(backend_for(tensors[0].is_cuda), options, tensors)

    def dispatch(self, options: Any, tensors: Tensors) -> Any:
        if not torch.compiler.is_dynamo_compiling() and type(self).flops is not Operator.flops:
            teach_counters(self.op.overloadpacket, self._on_flat(self.flops))
        return self.op(*tensors, *schema.flatten(options))

    def _split(self, arguments: Sequence[Any]) -> tuple[Any, Tensors]:
        count = len(self.operands)
        return schema.unflatten(self.options_type, iter(arguments[count:])), arguments[:count]

    def _on_flat(self, method: Callable[[Any, Tensors], Any]) -> Callable[..., Any]:
        return lambda *arguments: method(*self._split(arguments))

    def _autograd_step(self, options: Any, tensors: Tensors) -> Any:
        # `register_autograd` would silently give a zero tangent, and refuse `torch.func.grad`.
        if exports_plainly():  # of a program that was exported before
            return self.formula(options, tensors)
        grad_enabled, forward_enabled = torch.is_grad_enabled(), _internals.forward_mode_is_enabled()

        def run(operator: Operator, options: Any, tensors: Tensors) -> Any:
            with _internals.below_autograd(grad_enabled, forward_enabled):
                return operator.dispatch(options, tensors)

        with _internals.one_transform_level():
            return self._apply(_Call(self, options, run, grad_enabled, True), *tensors)

    def _vmap_step(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        options, tensors = self._split(arguments)
        return batched_call(self, options, tensors, in_dims[: len(tensors)], info.batch_size)


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _tangent(dual: Tensor) -> Tensor:
    tangent = unpack_dual(dual, level=0).tangent
    return torch.zeros_like(dual) if tangent is None else tangent


class _Recorded(_internals.OneLevelFunction):
    """Each operator has a subclass, so that its nodes in the graph carry its name."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Any:
        operator, options, run, records, may_have_tangents = ctx.call = call
        needs = ctx.needs_input_grad[1:] if records else (False,) * len(tensors)
        results, saved = operator.record(run, options, tensors, needs)
        ctx.watch = None
        if operator.remakes_results and any(needs):
            # Autograd would refuse such a write, or miss it under a checkpoint. It does not watch `.data`.
            ctx.watch = WriteWatch(results[0])
            saved = (*tensors, results[0].data, *results[1:])
        save_checked(ctx, saved, _as_tuple(results))
        ctx.set_materialize_grads(False)
        for index in operator.constant_results:
            ctx.mark_non_differentiable(results[index])
        if may_have_tangents:
            ctx.save_for_forward(*tensors, *_as_tuple(results))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        operator, needs = ctx.call.operator, ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(needs)
        options, saved = ctx.call.options, saved_unchanged(ctx, grads)
        if ctx.watch is not None and ctx.watch.has_seen_a_write():
            operands = saved[: len(operator.operands)]
            with torch.no_grad():
                saved = (*operands, *operator(options, operands))
        return None, *operator.backward(options, saved, needs[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        saved, count = ctx.saved_tensors, len(tangents)
        # PyTorch turns forward mode off here, which would make `jvp` of `jvp` zero.
        with _internals.forward_mode(True):
            return tuple(ctx.call.operator.jvp(ctx.call.options, saved[:count], saved[count:], tangents))
