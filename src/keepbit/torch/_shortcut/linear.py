"""Dropout before a linear layer with no bias, as LoRA's is. A narrow layer has kernels of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit._layout.linear import is_narrow
from keepbit.torch import _cpu
from keepbit.torch._internals import OneLevelFunction
from keepbit.torch._operators.linear import as_rows
from keepbit.torch._operators.masks import empty_bits
from keepbit.torch._operators.plain import without_autocast
from keepbit.torch._operators.saving import save_checked, saved_unchanged
from keepbit.torch._shortcut.steps import (
    FLOAT_TYPES,
    accepts,
    is_plain,
    kernels_serve_backward,
    masked,
    resolved,
)


def _narrow_sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int] | None:
    """Rows, columns and rank, if keepbit's own products serve the call."""
    rank, columns = weight.shape
    sizes = x.numel() // (columns or 1), columns, rank
    return sizes if weight.dtype == torch.float32 and is_narrow(*sizes) else None


def _dropout_linear(
    x: Tensor, weight: Tensor, bits: Tensor | None, p: float, seed: int, narrow: bool
) -> Tensor:
    cast = x if x.dtype == weight.dtype else x.to(weight.dtype)
    if narrow:
        y = cast.new_empty((*x.shape[:-1], weight.shape[0]))
        _cpu.narrow_linear(cast, weight, y, bits, p, seed)
        return y
    dropped = torch.empty_like(x) if cast is x else cast
    _cpu.contiguous_dropout(cast, dropped, bits, p, seed)
    return F.linear(dropped, weight).detach()  # autograd forbids writes to a view


class ContiguousDropoutLinear(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, p: float, seed: int) -> Tensor:
        bits, needs = empty_bits(x, (x.numel(),)), ctx.needs_input_grad
        ctx.p, ctx.narrow_sizes = p, _narrow_sizes(x, weight)
        y = _dropout_linear(x, weight, bits, p, seed, ctx.narrow_sizes is not None)
        save_checked(ctx, (x if needs[1] else None, weight if needs[0] else None, bits), (y,))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bits = saved_unchanged(ctx, (dy,))
        cast = x if x is None or x.dtype == dy.dtype else x.to(dy.dtype)
        dx = dweight = None
        if ctx.narrow_sizes and kernels_serve_backward(dy, cast, weight, bits):
            _, columns, rank = ctx.narrow_sizes
            dx = None if weight is None else dy.new_empty((*dy.shape[:-1], columns))
            dweight = None if x is None else dy.new_empty((rank, columns))
            _cpu.narrow_linear_backward(ctx.narrow_sizes, ctx.p, (cast, weight, bits), (dy, dx, dweight))
            return dx, dweight, None, None
        with without_autocast(dy):
            if x is not None:
                dweight = as_rows(dy).mT @ as_rows(masked(cast, bits, ctx.p, cast is not x))
            if weight is not None:
                dx = masked(dy @ weight, bits, ctx.p, True)
        return dx, dweight, None, None


def try_dropout_linear(x: Any, weight: Any, p: Any, seed: Any) -> Tensor | None:
    """The result in training, or None to decline."""
    if not (
        accepts(x, p, seed)
        and is_plain(weight)
        and weight.dtype in FLOAT_TYPES
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and not torch.is_autocast_enabled("cpu")
    ):
        return None
    if (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return ContiguousDropoutLinear.apply(x, weight, p, resolved(seed))
    return _dropout_linear(x, weight, None, p, resolved(seed), _narrow_sizes(x, weight) is not None)
