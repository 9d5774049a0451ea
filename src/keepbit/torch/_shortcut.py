"""The commonest call, in the fewest Python steps: plain eager dropout of a contiguous CPU tensor.

On a small tensor those steps are all of the cost. The result, the draw and what is saved are the same as
on the general path, which takes every call that this one declines, the wrong ones too.
"""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.scalars import check_seed
from keepbit.torch import _cpu
from keepbit.torch._backend import backend_for
from keepbit.torch._internals import OneLevelFunction, is_bare_cpu_call
from keepbit.torch._operators.base import saved_unchanged
from keepbit.torch._operators.masks import APPLY_MASK, Scaling
from keepbit.torch._seeds import draw_on_host

_FLOAT_SIZES = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 4, torch.float64: 8}


class ContiguousDropout(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        y, bits = torch.empty_like(x), x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)
        _cpu.contiguous_dropout(x, y, bits, p, seed)
        ctx.save_for_backward(bits)
        ctx.p, ctx.saved_as = p, [(torch.uint8, bits.shape)]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return APPLY_MASK(Scaling(tuple(dy.shape), ctx.p), (dy, *saved_unchanged(ctx))), None, None


def try_dropout(x: Any, p: Any, seed: Any) -> Tensor | None:
    """The result in training, or None to decline."""
    if not (
        is_bare_cpu_call(x)
        and type(p) is float
        and 0.0 < p <= 1.0
        and (seed is None or type(seed) is int)
        and (itemsize := _FLOAT_SIZES.get(x.dtype))
        and x.is_contiguous()
        and x.untyped_storage().nbytes() >= (x.storage_offset() + x.numel()) * itemsize
        and backend_for(False) is _cpu
    ):
        return None
    seed = draw_on_host() % 2**64 if seed is None else check_seed(seed)
    if x.requires_grad and torch.is_grad_enabled():
        return ContiguousDropout.apply(x, p, seed)
    y = torch.empty_like(x)
    _cpu.contiguous_dropout(x, y, None, p, seed)
    return y
