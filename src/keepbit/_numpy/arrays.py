"""NumPy's arrays and masks, as the checks and the kernels see them."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepbit._contract.arrays import ArrayInfo, check_alike, check_writable, is_masked_array
from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import BOUNDS, fitted_bounds
from keepbit._strides.axes import Strided
from keepbit._strides.overlap import overlaps_itself

Array = NDArray[Any]

_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def _refuse_masked(name: str, value: Any) -> None:
    if is_masked_array(value):
        raise TypeError(
            f"{name} is a numpy.ma array, whose mask would be ignored; pass a plain array, such as "
            f"{name}.filled(), and for softmax its mask as where=~{name}.mask"
        )


def without_broadcast(array: Array) -> Array:
    """A view with each repeated axis cut to size 1."""
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def _copy(array: Array) -> Array:
    """A copy in native byte order, which repeats where the array does."""
    copy = without_broadcast(array).astype(array.dtype.newbyteorder("="))
    return np.broadcast_to(copy, array.shape)


def as_input(name: str, value: Any) -> Array:
    _refuse_masked(name, value)
    array = np.asarray(value)
    return array if array.dtype.isnative else _copy(array)


def as_optional_input(name: str, value: Any) -> Array | None:
    return None if value is None else as_input(name, value)


def _as_mask(name: str, value: Any) -> Any:
    if name == "where" and isinstance(value, BitMask):
        return BitMask(np.ascontiguousarray(value.bits), value.shape)
    return as_input(name, fitted_bounds(value) if name in BOUNDS else value)


def given_masks(**masks: Any) -> dict[str, Any]:
    return {name: _as_mask(name, value) for name, value in masks.items() if value is not None}


@functools.lru_cache(64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out afresh each time, which takes longer than a small kernel


def info(array: Array) -> ArrayInfo:
    return ArrayInfo(array.shape, dtype_name(array.dtype))


def optional_info(array: Array | None) -> ArrayInfo | None:
    return None if array is None else info(array)


def layout(array: Array) -> Strided:
    return Strided(dtype_name(array.dtype), array.shape, array.strides)


def address(array: Array) -> int:
    """`array.ctypes.data`, which takes as long as a small kernel. NumPy's ABI puts it after the header."""
    return _word_at(id(array) + _HEADER_BYTES).value


def check_out(out: Any, result: ArrayInfo, accumulate: bool = False) -> None:
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True adds to out, but out is None; pass the array to add to as out=")
        return
    _refuse_masked("out", out)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}; it must be a NumPy array or None")
    check_alike("out", info(out), "the result", result)
    overlapping = not out.flags.forc and overlaps_itself(out.shape, out.strides, out.itemsize)
    check_writable("out", read_only=not out.flags.writeable, overlaps_itself=overlapping)


class Destination:
    """Where a kernel writes the caller's `out`: that array, or a native copy of a byte-swapped one."""

    def __init__(self, out: Array) -> None:
        self._out, self.array = out, np.asarray(out, out.dtype.newbyteorder("="))

    def safe_input(self, array: Array) -> Array:
        """`array`, or a copy if writing could change it before it is read."""
        own = self.array
        is_own = address(array) == address(own) and layout(array) == layout(own)
        return array if is_own or not np.may_share_memory(array, own) else _copy(array)

    def result(self) -> Array:
        if not self._out.dtype.isnative:
            np.copyto(self._out, self.array)
        return self._out


def copy_into(out: Array | None, array: Array) -> Array:
    """The result where nothing is dropped. Multiplying by 1 would change the bits of some NaNs."""
    out = np.empty_like(array, order="C" if 0 in array.strides else "K") if out is None else out
    np.copyto(out, array)
    return out
