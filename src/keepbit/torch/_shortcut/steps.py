"""The checks and steps that the shortcuts share."""

from typing import Any

import torch
from torch import Tensor

from keepbit.torch import _cpu
from keepbit.torch._backend import backend_for
from keepbit.torch._internals import is_bare_call, is_bare_on_cpu
from keepbit.torch._operators.masks import APPLY_MASK, Scaling
from keepbit.torch._seeds import draw_on_host, signed_seed

FLOAT_TYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def is_plain(tensor: Any) -> bool:
    return (
        is_bare_on_cpu(tensor)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
    )


def accepts(x: Any, p: Any, seed: Any) -> bool:
    return (
        is_bare_call()
        and type(p) is float
        and 0.0 < p <= 1.0
        and (seed is None or type(seed) is int)
        and is_plain(x)
        and x.dtype in FLOAT_TYPES
        and backend_for(False) is _cpu
    )


def resolved(seed: int | None) -> int:
    return draw_on_host() if seed is None else signed_seed(seed)


def kernels_serve_backward(*tensors: Tensor | None) -> bool:
    """They do unless backward is itself recorded, or a hook or transform has brought other tensors."""
    if torch.is_grad_enabled() or not is_bare_call():
        return False
    return all(tensor is None or is_plain(tensor) for tensor in tensors)


def masked(values: Tensor, bits: Tensor, p: float, overwrite: bool) -> Tensor:
    """Backward's use of the bits. `overwrite` says that nobody else holds `values`."""
    if not kernels_serve_backward(values, bits):
        return APPLY_MASK(Scaling(tuple(values.shape), p), (values, bits))
    out = values if overwrite else torch.empty_like(values)
    _cpu.contiguous_dropout(values, out, bits, p, None)
    return out
