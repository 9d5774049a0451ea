"""Checks on an array's type and shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Axes = int | Sequence[int]

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


class ArrayInfo(NamedTuple):
    """What a check may know of an array. `dtype` is NumPy's name for the type."""

    shape: Shape
    dtype: str

    def reshape(self, shape: Shape) -> "ArrayInfo":
        return ArrayInfo(shape, self.dtype)


def type_name(array: Any) -> str:
    """NumPy's name for the type of any front end's array."""
    return array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype).removeprefix("torch.")


def compute_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def promoted_type(*dtypes: str) -> str:
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    return "float64" if "float64" in dtypes else "float32"


def check_float(name: str, dtype: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} has type {dtype}; convert it to float16, bfloat16, float32 or float64")


def check_integers(name: str, array: ArrayInfo) -> None:
    if array.dtype not in INTEGERS:
        raise TypeError(f"{name} has type {array.dtype}; convert it to an integer type")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    extra = len(target) - len(shape)
    return extra >= 0 and all(size == target[extra + axis] or size == 1 for axis, size in enumerate(shape))


def check_addend(name: str, addend: ArrayInfo, target_name: str, target: Shape) -> None:
    check_float(name, addend.dtype)
    if not broadcasts_to(addend.shape, target):
        raise ValueError(
            f"{name} has shape {tuple(addend.shape)}, which does not broadcast to {tuple(target)}, the "
            f"shape of {target_name}; counted from the end, each axis must have that size or 1"
        )


def check_alike(name: str, array: ArrayInfo, model_name: str, model: ArrayInfo) -> None:
    if array.dtype != model.dtype:
        raise TypeError(f"{name} has type {array.dtype}; it must be {model.dtype}, like {model_name}")
    if tuple(array.shape) != tuple(model.shape):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; it must be {tuple(model.shape)}, like {model_name}"
        )


def check_writable(name: str, *, read_only: bool, overlaps_itself: bool) -> None:
    if overlaps_itself:
        raise ValueError(
            f"{name} overlaps itself in memory, as a broadcast view does; "
            "pass an array in which each element has its own place"
        )
    if read_only:
        raise ValueError(f"{name} is read-only; pass a writable array")


def is_masked_array(value: Any) -> bool:
    """Only for a subclass is `numpy.ma` imported: a fork during that import would hang the child."""
    is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    return is_subclass and isinstance(value, np.ma.MaskedArray)
