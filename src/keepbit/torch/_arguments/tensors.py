"""Which tensors the kernels cover, what the checks may know of them, and their types under autocast."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from keepbit._contract.arrays import FLOATS, INTEGERS, ArrayInfo
from keepbit._strides.results import axis_order
from keepbit.torch._private.collectives import is_pending_collective
from keepbit.torch._private.dispatch import TRACER_TYPES, is_autocasting, overrides_operators

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*FLOATS, *INTEGERS, "bool")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_WITHOUT_MEMORY = ("meta", "lazy", "xla")  # their tensors only record a program


class OperandError(ValueError, RuntimeError):
    """A wrong shape, for which PyTorch's namesake raises `RuntimeError`: code may catch either."""


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def type_name(tensor: Tensor) -> str:
    return dtype_name(tensor.dtype)


def info(tensor: Tensor) -> ArrayInfo:
    return ArrayInfo(tuple(tensor.shape), type_name(tensor))


def optional_info(tensor: Tensor | None) -> ArrayInfo | None:
    return None if tensor is None else info(tensor)


def infos(**tensors: Tensor | None) -> dict[str, ArrayInfo]:
    return {name: info(tensor) for name, tensor in tensors.items() if tensor is not None}


def is_dtensor(value: Any) -> bool:
    if value is None or type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists before that
    return module is not None and isinstance(value, module.DTensor)


def _stands_for_plain(value: Tensor) -> bool:
    return (
        isinstance(value, TRACER_TYPES)
        or is_dtensor(value)
        or is_pending_collective(value)
        or (isinstance(value, Parameter) and not overrides_operators(type(value)))
    )


def _uncovered_storage(tensor: Tensor, any_device: bool = True) -> str | None:
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout is not torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if not (tensor.is_cpu or tensor.is_cuda or (any_device and tensor.device.type not in _WITHOUT_MEMORY)):
        return f"a tensor on the {tensor.device.type} device"
    return None


def uncovered(name: str, value: Any, any_device: bool = False) -> str | None:
    """What `value` is, if no kernel covers it, or with `any_device` no formula either; otherwise None."""
    if type(value) is Tensor or type(value) is Parameter:
        return _uncovered_storage(value, any_device)
    if isinstance(value, Tensor):
        return (
            _uncovered_storage(value, any_device) if _stands_for_plain(value) else f"a {type(value).__name__}"
        )
    if hasattr(value, "__torch_function__"):
        return f"a {type(value).__name__}"
    raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")


def refuse_keywords(reason: str, error: type[Exception], **given: bool) -> None:
    """Before handing a call to PyTorch, make sure that it asks for nothing that only keepbit can do."""
    for keyword, is_given in given.items():
        if is_given:
            raise error(
                f"{reason}, which no keepbit kernel covers, and PyTorch's own function cannot honour "
                f"{keyword}=; change that argument, or leave {keyword}= out"
            )


def check_tensor(name: str, value: Any) -> None:
    """For the operators that have no namesake to hand over to. Shape inference serves meta tensors."""
    kind = uncovered(name, value, any_device=True)
    if kind is None:
        return
    if (
        isinstance(value, Tensor)
        and not overrides_operators(type(value))
        and (value.is_meta or _uncovered_storage(value) is None)
    ):
        return
    raise TypeError(f"{name} is {kind}; it must be a plain, dense tensor on the CPU or a GPU")


def check_beside(model_name: str, model: Tensor, **others: Any) -> None:
    """Check the other tensors of a call, where given."""
    for name, other in others.items():
        if other is not None:
            check_tensor(name, other)
            if is_dtensor(other) and not is_dtensor(model):
                raise TypeError(
                    f"{name} is a DTensor, but {model_name} is a plain tensor; make {model_name} a DTensor "
                    "on the same mesh"
                )
            if other.device != model.device:
                raise ValueError(
                    f"{name} is on {other.device}, but {model_name} is on {model.device}; "
                    f"move it there with {name}.to({model_name}.device)"
                )


def check_whole_tensors(name: str, data: Any, **others: Any) -> None:
    """For the operators that take no `DTensor`."""
    check_tensor(name, data)
    for each, tensor in {name: data, **others}.items():
        if is_dtensor(tensor):
            raise TypeError(
                f"{each} is a DTensor, which this operator does not take; pass {each}.full_tensor()"
            )
    check_beside(name, data, **others)


def _autocast_device(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu or tensor.is_meta else tensor.device.type


def autocast_target(tensor: Any) -> str | None:
    """Autocast's type, if that is on for the tensor's device."""
    if not (isinstance(tensor, Tensor) and (is_autocasting() or tensor.is_mps)):  # which leaves Apple's out
        return None
    device = _autocast_device(tensor)
    return dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None


def product_type(dtype: str, target: str | None) -> str:
    """The type in which `dtype` enters a matrix product, under that `autocast_target`."""
    return target if target is not None and dtype in FLOATS and dtype != "float64" else dtype


def autocast_type(tensor: Tensor) -> torch.dtype:
    return DTYPES.get(product_type(type_name(tensor), autocast_target(tensor)), tensor.dtype)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = _autocast_device(like)
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def memory_order(tensor: Tensor) -> list[int]:
    return axis_order(tensor.shape, tensor.stride())


def without_broadcast(tensor: Tensor) -> Tensor:
    """A view in which each expanded axis has size 1 again."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """A view with leading axes of size 1 added."""
    return tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.ndim)]
