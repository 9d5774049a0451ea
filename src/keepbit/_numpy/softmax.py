"""Masked softmax on NumPy arrays."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import Causal, Window, mask_infos, mask_operands
from keepbit._contract.scalars import check_flag
from keepbit._numpy.arrays import Array, as_input, check_out, given_masks, info
from keepbit._numpy.launch import launch
from keepbit._operators.softmax import SOFTMAX, SOFTMAX_BACKWARD, check_softmax, check_softmax_backward


def _forward(x: Any, masks: dict[str, Any], out: Any, *settings: Any) -> Array:
    x = as_input("x", x)
    options = check_softmax(info(x), mask_infos(masks, info), *settings)
    check_out(out, info(x))
    return launch(SOFTMAX, options, out, x=x, **mask_operands(masks, x.ndim, options.axis))["out"]


def masked_softmax(
    x: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
    out: Array | None = None,
) -> Array:
    """`softmax((x * scale + bias) / temperature)` over the visible elements along `axis`.

    A hidden element gives exactly 0, whatever it holds, and a row with nothing visible gives zeros.

    Args:
        x: float16, bfloat16, float32 or float64. A -inf is hidden.
        where: Bool or integer; false or 0 hides. It broadcasts to `x`, and has `x`'s rank unless every
            axis but its last is 1.
        axis: The axis that sums to 1.
        lengths: Integers; position `j` is hidden if `j >= length`. Its axes match the leading axes of `x`,
            not counting `axis`.
        starts: Hides position `j` if `j < start`. It is shaped like `lengths`.
        causal: Hide the keys after each query, for the last two axes. Where they differ in size, say
            where the diagonal lies: "upper_left" or "lower_right".
        window: `(left, right)`, how far from the diagonal a query sees. None sets no limit on a side.
        bias: Floats that broadcast to `x`. A -inf hides.
        scale: Finite and above 0.
        temperature: Finite and above 0.
        out: Where to write the result. It may be `x`.
    """
    masks = given_masks(where=where, lengths=lengths, starts=starts, bias=bias)
    return _forward(x, masks, out, axis, causal, window, scale, temperature, False)


def masked_log_softmax(
    x: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
    out: Array | None = None,
) -> Array:
    """The logarithm of `masked_softmax`, with the same arguments. A hidden element gives -inf."""
    masks = given_masks(where=where, lengths=lengths, starts=starts, bias=bias)
    return _forward(x, masks, out, axis, causal, window, scale, temperature, True)


def _backward(dy: Any, y: Any, out: Any, accumulate: Any, *settings: Any) -> Array:
    dy, y = as_input("dy", dy), as_input("y", y)
    options = check_softmax_backward(info(dy), info(y), *settings)
    accumulate = check_flag("accumulate", accumulate)
    check_out(out, info(y), accumulate)
    return launch(SOFTMAX_BACKWARD, options._replace(accumulate=accumulate), out, dy=dy, y=y)["out"]


def masked_softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    *,
    axis: int = -1,
    scale: float = 1.0,
    temperature: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The gradient of `masked_softmax`'s `x`, from its result `y` and that result's gradient `dy`.

    Where `y` is 0, `dy` is ignored and the gradient is 0, so no mask is needed. `axis`, `scale` and
    `temperature` are the forward call's. `out` may be `dy` or `y`, and `accumulate=True` adds to it.
    """
    return _backward(dy, y, out, accumulate, axis, scale, temperature, False)


def masked_log_softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    *,
    axis: int = -1,
    scale: float = 1.0,
    temperature: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """As `masked_softmax_backward`, for `masked_log_softmax`. Where `y` is -inf, the gradient is 0."""
    return _backward(dy, y, out, accumulate, axis, scale, temperature, True)
