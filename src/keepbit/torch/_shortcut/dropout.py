"""Dropout with a whole mask."""

from typing import Any

import torch
from torch import Tensor

from keepbit.torch import _cpu
from keepbit.torch._internals import OneLevelFunction
from keepbit.torch._operators.masks import empty_bits
from keepbit.torch._operators.saving import save_checked, saved_unchanged
from keepbit.torch._shortcut.steps import accepts, masked, resolved


class ContiguousDropout(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        y, bits, ctx.p = torch.empty_like(x), empty_bits(x, (x.numel(),)), p
        _cpu.contiguous_dropout(x, y, bits, p, seed)
        save_checked(ctx, (bits,), (y,))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return masked(dy, saved_unchanged(ctx, (dy,))[0], ctx.p, False), None, None


def try_dropout(x: Any, p: Any, seed: Any) -> Tensor | None:
    """The result in training, or None to decline."""
    if not accepts(x, p, seed):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return ContiguousDropout.apply(x, p, resolved(seed))
    y = torch.empty_like(x)
    _cpu.contiguous_dropout(x, y, None, p, resolved(seed))
    return y
