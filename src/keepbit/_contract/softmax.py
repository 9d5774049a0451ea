"""Masked softmax's checks and kernels."""

from typing import Any, NamedTuple

from keepbit._contract.arrays import (
    ArrayInfo,
    Shape,
    check_alike,
    check_float,
)
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.masks import Band, Infos, check_band, check_masks
from keepbit._contract.scalars import check_axis, check_positive


class SoftmaxOptions(NamedTuple):
    axis: int  # from 0 up
    scale: float
    temperature: float
    band: Band = Band()
    log: bool = False
    accumulate: bool = False  # backward adds to `out`
    # If given, the operand `where` is the bytes of a `BitMask` of this shape.
    where_shape: Shape | None = None


def check_softmax(
    x: ArrayInfo,
    masks: Infos,
    axis: Any,
    causal: Any,
    window: Any,
    scale: Any,
    temperature: Any,
    log: bool,
) -> SoftmaxOptions:
    check_float("x", x.dtype)
    axis = check_axis("axis", axis, len(x.shape))
    where_shape = check_masks("x", x.shape, axis, masks)
    band = check_band(causal, window, x.shape, axis)
    scale, temperature = check_positive("scale", scale), check_positive("temperature", temperature)
    return SoftmaxOptions(axis, scale, temperature, band, log, where_shape=where_shape)


def check_softmax_backward(
    dy: ArrayInfo, y: ArrayInfo, axis: Any, scale: Any, temperature: Any, log: bool
) -> SoftmaxOptions:
    check_float("y", y.dtype)
    check_alike("dy", dy, "y", y)
    axis = check_axis("axis", axis, len(y.shape))
    return SoftmaxOptions(
        axis, check_positive("scale", scale), check_positive("temperature", temperature), log=log
    )


# `where` and `bias` broadcast to `x`, and so do `lengths` and `starts`, in their aligned shape.
SOFTMAX = Kernel(
    "softmax",
    "softmax",
    ("x", "where", "lengths", "bias", "starts"),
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
