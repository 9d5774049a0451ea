"""Masked softmax's kernels, and its checks, which attention shares."""

from typing import Any, Literal, NamedTuple

import numpy as np

from keepbit._contract.arrays import (
    FLOATS,
    INTEGERS,
    ArrayInfo,
    Shape,
    broadcasts_to,
    check_addend,
    check_alike,
    check_float,
)
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.scalars import MAX_ELEMENTS, check_axis, check_flag, check_integer, check_positive

Causal = bool | Literal["upper_left", "lower_right"]
Window = tuple[int | None, int | None]

_DIAGONALS = ("upper_left", "lower_right")


class Band(NamedTuple):
    """`causal` and `window` as one rule: row `i` sees `i + low <= j <= i + high`. None sets no limit."""

    low: int | None = None
    high: int | None = None


class SoftmaxOptions(NamedTuple):
    axis: int  # from 0 up
    scale: float
    temperature: float
    band: Band = Band()
    log: bool = False
    accumulate: bool = False  # backward adds to `out`


def _check_where(where: ArrayInfo, name: str, shape: Shape) -> None:
    if where.dtype != "bool" and where.dtype not in INTEGERS:
        hint = "; pass `mask != 0` for a mask of zeros and ones, or bias= for an additive one"
        advice = hint if where.dtype in FLOATS else ""
        raise TypeError(f"where has type {where.dtype}, but must be bool or integer{advice}")
    if 1 < len(where.shape) < len(shape):
        index = ", ".join([":"] + ["None"] * (len(shape) - len(where.shape)) + [":"] * (len(where.shape) - 1))
        raise ValueError(
            f"where has shape {tuple(where.shape)} beside {name} of shape {tuple(shape)}, so its axes are "
            f"ambiguous; give it {len(shape)} axes, as where[{index}] does for a padding mask"
        )
    if not broadcasts_to(where.shape, shape):
        raise ValueError(
            f"where has shape {tuple(where.shape)}, which does not broadcast to {tuple(shape)}, the shape "
            f"of {name}; each axis must have that size or 1"
        )


def fitted_lengths(lengths: Any) -> Any:
    """Clamp Python's ints, alone or in lists, to what int64 holds. Anything else stays as it is."""
    if isinstance(lengths, (list, tuple)):
        return [fitted_lengths(length) for length in lengths] if lengths else np.empty(0, np.int64)
    return min(max(lengths, 0), MAX_ELEMENTS) if type(lengths) is int else lengths


def aligned_lengths_shape(lengths: Shape, rank: int, axis: int) -> Shape:
    """The shape that makes `lengths` broadcast to the data."""
    others = (*lengths, *(1,) * (rank - 1 - len(lengths)))
    return (*others[:axis], 1, *others[axis:])


def aligned_lengths(lengths: Any, rank: int, axis: int) -> Any:
    """Any front end's `lengths`, or None, in the shape that back ends take."""
    if lengths is None:
        return None
    return lengths.reshape(aligned_lengths_shape(tuple(lengths.shape), rank, axis))


def _check_lengths(lengths: ArrayInfo, name: str, shape: Shape, axis: int) -> None:
    if lengths.dtype not in INTEGERS:
        raise TypeError(f"lengths has type {lengths.dtype}; convert it to an integer type")
    if len(lengths.shape) >= len(shape) or not broadcasts_to(
        aligned_lengths_shape(lengths.shape, len(shape), axis), shape
    ):
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)}; from the left, its axes must be the other axes of "
            f"{name}, {(*shape[:axis], *shape[axis + 1 :])}, each of that size or 1"
        )


def check_masks(
    name: str,
    shape: Shape,
    axis: int,
    where: ArrayInfo | None,
    lengths: ArrayInfo | None,
    bias: ArrayInfo | None,
) -> None:
    if where is not None:
        _check_where(where, name, shape)
    if lengths is not None:
        _check_lengths(lengths, name, shape, axis)
    if bias is not None:
        check_addend("bias", bias, name, shape)


def _check_window(window: Any) -> tuple[int | None, ...]:
    wanted = "(left, right), each an int from 0 up or None"
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window is {window!r}; it must be {wanted}")
    sides = tuple(
        None if side is None else check_integer("a side of window", side, "an int or None") for side in window
    )
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"window is {window!r}; it must be {wanted}")
    # No array is this long, and the rest of the int64 range is room to add a position.
    return tuple(None if side is None or side >= 2**62 else side for side in sides)


def _check_causal(causal: Any) -> bool | str:
    if not isinstance(causal, str):
        return check_flag("causal", causal)
    if causal not in _DIAGONALS:
        raise ValueError(f"causal is {causal!r}; it must be True, False, 'upper_left' or 'lower_right'")
    return causal


def check_band(causal: Any, window: Any, shape: Shape, axis: int) -> Band:
    causal = _check_causal(causal)
    if not causal and window is None:
        return Band()
    left, right = (None, None) if window is None else _check_window(window)
    given = f"causal={causal!r}" if causal else "window"  # its sides may be symbolic, and so have no text
    if len(shape) < 2 or axis != len(shape) - 1:
        raise ValueError(
            f"{given} is for the last axis of an array with 2 axes or more, but axis is {axis} and the "
            f"shape is {tuple(shape)}; use where= instead"
        )
    queries, keys = shape[-2:]
    if not isinstance(causal, str) and queries != keys:
        raise ValueError(
            f"{given} is ambiguous with {queries} queries and {keys} keys; say where the diagonal lies, "
            "with causal='upper_left' (the first query is the first key) or causal='lower_right' "
            "(the last query is the last key)"
        )
    diagonal = keys - queries if causal == "lower_right" else 0
    if causal:
        right = 0
    return Band(None if left is None else diagonal - left, None if right is None else diagonal + right)


def check_softmax(
    x: ArrayInfo,
    where: ArrayInfo | None,
    lengths: ArrayInfo | None,
    bias: ArrayInfo | None,
    axis: Any,
    causal: Any,
    window: Any,
    scale: Any,
    temperature: Any,
    log: bool,
) -> SoftmaxOptions:
    check_float("x", x.dtype)
    axis = check_axis("axis", axis, len(x.shape))
    check_masks("x", x.shape, axis, where, lengths, bias)
    band = check_band(causal, window, x.shape, axis)
    return SoftmaxOptions(
        axis, check_positive("scale", scale), check_positive("temperature", temperature), band, log
    )


def check_softmax_backward(
    dy: ArrayInfo, y: ArrayInfo, axis: Any, scale: Any, temperature: Any, log: bool
) -> SoftmaxOptions:
    check_float("y", y.dtype)
    check_alike("dy", dy, "y", y)
    axis = check_axis("axis", axis, len(y.shape))
    return SoftmaxOptions(
        axis, check_positive("scale", scale), check_positive("temperature", temperature), log=log
    )


# `where` and `bias` broadcast to `x`, and so does `lengths`, in its aligned shape.
SOFTMAX = Kernel(
    "softmax",
    "softmax",
    ("x", "where", "lengths", "bias"),
    ("out",),
    lambda options, x, **_: {"out": Result(x.shape, x.dtype, like="x")},
)
# The gradient of `x`. With `scale=1` that is the gradient of the broadcast `bias`.
SOFTMAX_BACKWARD = Kernel(
    "softmax",
    "softmax_backward",
    ("dy", "y"),
    ("out",),
    lambda options, dy, y: {"out": Result(y.shape, y.dtype, like="y")},
)
