"""`residual + dropout(input + bias)`, with and without the bits as a second result, and in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit.torch._backend import Backend, backend_for
from keepbit.torch._internals import are_bare, is_bare_call
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.masks import APPLY_MASK, Draw, Scaling, bool_mask, empty_bits, packed
from keepbit.torch._operators.plain import XP
from keepbit.torch._operators.saving import save_checked, saved_unchanged
from keepbit.torch._operators.storage import check_storage


def _empty_result(tensors: Tensors) -> Tensor:
    x, _, bias, residual = tensors
    if bias is None and residual is None:
        return torch.empty_like(x)
    dtype = x.dtype
    for addend in (bias, residual):
        if addend is not None:
            dtype = torch.promote_types(dtype, addend.dtype)
    return torch.empty_like(x, dtype=dtype)


class Dropout(Operator):
    name = "dropout"
    operands = ("Tensor input", "Tensor? seed", "Tensor? bias", "Tensor? residual")
    options_type = Draw
    unbatchable = ("seed",)

    def allocate(self, options: Draw, tensors: Tensors) -> Any:
        return _empty_result(tensors)

    def run_kernel(self, backend: Backend, options: Draw, tensors: Tensors) -> Any:
        results = self.allocate(options, tensors)
        x, seed, bias, residual = tensors
        backend.dropout(x, results, None, options.box, options.p, options.seed(seed), bias, residual)
        return results

    def formula(self, options: Draw, tensors: Tensors) -> Any:
        x, seed, bias, residual = tensors
        return _formulas.dropout_add(XP, x, residual, bias, bool_mask(options, x, seed), options.p)

    def batched(self, options: Draw, size: int) -> Draw:
        return options.batched()

    def record(self, run: Run, options: Draw, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        if options.p == 0.0 or not (needs[0] or needs[2]):
            return run(self, options, tensors), ()
        y, bits = run(DROPOUT_WITH_BITS, options, tensors)
        return y, (bits,)

    def backward(self, options: Draw, saved: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        dy = grads[0]
        dx = APPLY_MASK(Scaling(options.box.shape, options.p), (dy, saved[0])) if saved else dy
        return dx if needs[0] else None, None, dx if needs[2] else None, dy if needs[3] else None

    def jvp(self, options: Draw, tensors: Tensors, results: Tensors, tangents: Tensors) -> Tensors:
        dx, _, dbias, dresidual = tangents
        y = results[0]
        dx = torch.zeros_like(y) if dx is None else dx.to(y.dtype)
        return DROPOUT(options, (dx, tensors[1], dbias, dresidual)), *[None for _ in results[1:]]


class DropoutWithBits(Dropout):
    name = "dropout_with_bits"
    results = 2
    unbatched_results = constant_results = (1,)

    def allocate(self, options: Draw, tensors: Tensors) -> Any:
        return _empty_result(tensors), empty_bits(tensors[0], options.box.shape)

    def run_kernel(self, backend: Backend, options: Draw, tensors: Tensors) -> Any:
        results = self.allocate(options, tensors)
        x, seed, bias, residual = tensors
        y, bits = results
        backend.dropout(x, y, bits, options.box, options.p, options.seed(seed), bias, residual)
        return results

    def formula(self, options: Draw, tensors: Tensors) -> Any:
        x, seed, bias, residual = tensors
        keep = bool_mask(options, x, seed)
        return _formulas.dropout_add(XP, x, residual, bias, keep, options.p), packed(
            keep, x, options.box.shape
        )

    def record(self, run: Run, options: Draw, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        results = run(self, options, tensors)
        return results, results[1:]


DROPOUT = Dropout()
DROPOUT_WITH_BITS = DropoutWithBits()


def _overwrite(draw: Draw, x: Tensor, seed: Tensor | None, with_bits: bool) -> Tensor | None:
    bits = empty_bits(x, draw.box.shape) if with_bits else None
    backend_for(x.is_cuda).dropout(x, x, bits, draw.box, draw.p, draw.seed(seed))
    return bits


class _AskToWrite(torch.autograd.Function):
    """Writes nothing. Autograd refuses a write only after `forward`, when a real one would have been made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy


class _DropoutInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor | None, draw: Draw, made: list[Any]) -> Tensor:
        # The bits leave through `made`, because a function that writes to a view may have only one result.
        made.append(_overwrite(draw, x, seed, True))
        ctx.mark_dirty(x)
        save_checked(ctx, made, (x,))
        ctx.scaling = Scaling(draw.box.shape, draw.p)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return APPLY_MASK(ctx.scaling, (dy, *saved_unchanged(ctx, (dy,)))), None, None, None


def dropout_in_place(draw: Draw, x: Tensor, seed: Tensor | None, with_bits: bool) -> Tensor | None:
    """Overwrite `x`, and return the bits if they are asked for."""
    if not (is_bare_call() and are_bare((x, seed))):
        operands = (x, seed, None, None)
        y, bits = DROPOUT_WITH_BITS(draw, operands) if with_bits else (DROPOUT(draw, operands), None)
        x.copy_(y)
        return bits
    check_storage(("input", "seed"), (x, seed))
    if x.requires_grad and torch.is_grad_enabled():
        made: list[Tensor] = []
        _DropoutInPlace.apply(_AskToWrite.apply(x), seed, draw, made)
        return made[0]
    torch.autograd.graph.increment_version(x)
    return _overwrite(draw, x, seed, with_bits)
