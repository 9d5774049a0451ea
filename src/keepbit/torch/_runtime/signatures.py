"""All that a launcher may depend on in a tensor. Every eager call reads it, so it must cost little."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from keepbit._contract.arrays import Shape
from keepbit._strides.axes import Strided
from keepbit.torch._arguments.tensors import dtype_name
from keepbit.torch._private.dispatch import are_bare, is_bare_call, is_traced, kind_check
from keepbit.torch._private.modes import has_function_modes, without_function_modes


@dataclass(frozen=True, eq=False)
class TensorKind:
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


Signature = tuple[TensorKind, Shape, tuple[int, ...]]  # with its strides
Signatures = tuple[Any, ...]  # one for each tensor, or None where that is absent

_kind = functools.cache(TensorKind)  # so that kinds compare by identity
_checks_by_rank: defaultdict[int, list[tuple[Callable[[Tensor], bool], TensorKind]]] = defaultdict(list)


def signature(tensor: Tensor | None) -> Signature | None:
    if tensor is None:
        return None
    return _kind(tensor.dtype, tensor.device, tensor.requires_grad), tensor.shape, tensor.stride()


def bare_signatures(tensors: Sequence[Any]) -> Signatures | None:
    """None unless the call and each tensor are bare."""
    if is_traced():
        return None
    if has_function_modes():  # each question to a tensor would be put to them
        with without_function_modes():
            return bare_signatures(tensors)
    found: list[Signature | None] = []
    for tensor in tensors:
        if tensor is None:
            found.append(None)
            continue
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return None
        for check, kind in _checks_by_rank[tensor.ndim]:  # noqa: B007
            if check(tensor):
                break
        else:
            if not (is_bare_call() and are_bare((tensor,))):
                return None
            kind = _kind(tensor.dtype, tensor.device, tensor.requires_grad)
            _checks_by_rank[tensor.ndim].append((kind_check(tensor), kind))
        found.append((kind, tensor.shape, tensor.stride()))
    return tuple(found)


def _layout(kind: TensorKind, shape: Shape, strides: tuple[int, ...]) -> Strided:
    return Strided(
        dtype_name(kind.dtype), tuple(shape), tuple(each * kind.dtype.itemsize for each in strides)
    )


def layouts_of(names: Iterable[str], signatures: Iterable[Signature | None]) -> dict[str, Strided | None]:
    return {name: each and _layout(*each) for name, each in zip(names, signatures, strict=True)}


def device_of(signatures: Iterable[Signature | None]) -> torch.device:
    return next(filter(None, signatures))[0].device
