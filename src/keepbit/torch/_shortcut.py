"""The commonest calls, in the fewest Python steps: plain eager dropout of a contiguous CPU tensor, alone or
before a linear layer with no bias, as LoRA's is.

On a small tensor those steps are all of the cost. The result, the draw and what is saved are the same as
on the general path, which takes every call that this one declines, the wrong ones too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit.torch import _cpu
from keepbit.torch._backend import backend_for
from keepbit.torch._internals import OneLevelFunction, is_bare_call, is_bare_on_cpu
from keepbit.torch._operators.base import save_checked, saved_unchanged
from keepbit.torch._operators.linear import as_rows
from keepbit.torch._operators.masks import APPLY_MASK, Scaling, empty_bits
from keepbit.torch._operators.plain import without_autocast
from keepbit.torch._seeds import draw_on_host, signed_seed

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def _is_plain(tensor: Any) -> bool:
    return (
        is_bare_on_cpu(tensor)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
    )


def _accepts(x: Any, p: Any, seed: Any) -> bool:
    return (
        is_bare_call()
        and type(p) is float
        and 0.0 < p <= 1.0
        and (seed is None or type(seed) is int)
        and _is_plain(x)
        and x.dtype in _FLOATS
        and backend_for(False) is _cpu
    )


def _resolved(seed: int | None) -> int:
    return draw_on_host() if seed is None else signed_seed(seed)


def _masked(values: Tensor, bits: Tensor, p: float, overwrite: bool) -> Tensor:
    """Backward's use of the bits. `overwrite` says that nobody else holds `values`."""
    if torch.is_grad_enabled() or not (is_bare_call() and _is_plain(values) and _is_plain(bits)):
        return APPLY_MASK(Scaling(tuple(values.shape), p), (values, bits))
    out = values if overwrite else torch.empty_like(values)
    _cpu.contiguous_dropout(values, out, bits, p, None)
    return out


class ContiguousDropout(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        y, bits, ctx.p = torch.empty_like(x), empty_bits(x, (x.numel(),)), p
        _cpu.contiguous_dropout(x, y, bits, p, seed)
        save_checked(ctx, (bits,))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return _masked(dy, saved_unchanged(ctx)[0], ctx.p, False), None, None


def try_dropout(x: Any, p: Any, seed: Any) -> Tensor | None:
    """The result in training, or None to decline."""
    if not _accepts(x, p, seed):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return ContiguousDropout.apply(x, p, _resolved(seed))
    y = torch.empty_like(x)
    _cpu.contiguous_dropout(x, y, None, p, _resolved(seed))
    return y


def _dropout_linear(x: Tensor, weight: Tensor, bits: Tensor | None, p: float, seed: int) -> Tensor:
    if x.dtype == weight.dtype:
        dropped = torch.empty_like(x)
    else:
        dropped = x = x.to(weight.dtype)
    _cpu.contiguous_dropout(x, dropped, bits, p, seed)
    return F.linear(dropped, weight)


class ContiguousDropoutLinear(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, p: float, seed: int) -> Tensor:
        bits, needs, ctx.p = empty_bits(x, (x.numel(),)), ctx.needs_input_grad, p
        save_checked(ctx, (x if needs[1] else None, weight if needs[0] else None, bits))
        return _dropout_linear(x, weight, bits, p, seed).detach()  # autograd forbids writes to a view

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bits = saved_unchanged(ctx)
        dx = dweight = None
        with without_autocast(dy):
            if x is not None:
                cast = x if x.dtype == dy.dtype else x.to(dy.dtype)
                dweight = as_rows(dy).mT @ as_rows(_masked(cast, bits, ctx.p, cast is not x))
            if weight is not None:
                dx = _masked(dy @ weight, bits, ctx.p, True)
        return dx, dweight, None, None


def try_dropout_linear(x: Any, weight: Any, p: Any, seed: Any) -> Tensor | None:
    """The result in training, or None to decline."""
    if not (
        _accepts(x, p, seed)
        and _is_plain(weight)
        and weight.dtype in _FLOATS
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and not torch.is_autocast_enabled("cpu")
    ):
        return None
    if (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return ContiguousDropoutLinear.apply(x, weight, p, _resolved(seed))
    return _dropout_linear(x, weight, None, p, _resolved(seed))
