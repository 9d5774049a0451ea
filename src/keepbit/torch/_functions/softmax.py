"""Masked softmax and its log form."""

from __future__ import annotations

import enum
from typing import Any

from torch import Tensor

from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import Causal, Infos, Window, mask_infos
from keepbit._operators.softmax import SOFTMAX, SOFTMAX_BACKWARD, SoftmaxOptions, check_softmax
from keepbit.torch._arguments.tensors import check_tensor, info, is_dtensor
from keepbit.torch._arguments.visibility import Bounds, given_masks
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._runtime.operator import Operator

_OPTIONS = (
    "SymInt softmax_axis, float softmax_scale, float softmax_temperature, "
    "SymInt? band_low, SymInt? band_high, bool log"
)
MASKED_SOFTMAX = Operator(
    SOFTMAX,
    f"masked_softmax(Tensor x, Tensor? where, Tensor? lengths, Tensor? bias, {_OPTIONS}, "
    "Tensor? starts=None, SymInt[]? where_shape=None) -> Tensor",
)
Operator(SOFTMAX_BACKWARD, f"masked_softmax_backward(Tensor dy, Tensor y, {_OPTIONS}) -> Tensor")


class _Axis(enum.IntEnum):
    """The default: a -1 that can be told from the caller's own."""

    LAST = -1

    def __repr__(self) -> str:
        return "-1"


_LAST = _Axis.LAST


def _one_axis(axis: Any, dim: Any) -> Any:
    if axis is _LAST:
        return -1 if dim is None else dim
    if dim is not None and axis != dim:
        raise TypeError(f"axis is {axis!r} and dim is {dim!r}; they are one argument, so give only one")
    return axis


def _check(operands: Infos, *settings: Any) -> SoftmaxOptions:
    return check_softmax(operands["x"], operands, *settings)


def _softmax(x: Tensor, where: Any, lengths: Any, bias: Any, starts: Any, *settings: Any) -> Tensor:
    if results := MASKED_SOFTMAX.run_if_plain(_check, (x, where, lengths, bias, starts), settings):
        return results[0]
    check_tensor("x", x)
    given = {"x": x} | given_masks("x", x, where=where, lengths=lengths, starts=starts, bias=bias)
    options = _check(mask_infos(given, info), *settings)
    operands = MASKED_SOFTMAX.aligned(options, given)
    if is_dtensor(x):
        return on_dtensors().masked_softmax(options, **operands)
    return MASKED_SOFTMAX(options, **operands)[0]


def masked_softmax(
    x: Tensor,
    where: Tensor | BitMask | None = None,
    *,
    axis: int = _LAST,
    dim: int | None = None,
    lengths: Bounds | None = None,
    starts: Bounds | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> Tensor:
    """`softmax((x * scale + bias) / temperature)` over the visible elements.

    A hidden element gives exactly 0 whatever it holds, and a row with nothing visible gives zeros and
    zero gradients. A -inf in `x` or `bias` hides too.

    Args:
        x: A float tensor. The result has its type.
        where: A bool or integer tensor, or a `BitMask`, in which false hides. It has `x`'s rank unless
            every axis but its last is 1.
        axis: The axis to normalise along.
        dim: PyTorch's name for `axis`.
        lengths: Hides position `j` if `j >= length`. Its axes match the leading axes of `x`, not counting
            `axis`.
        starts: Hides position `j` if `j < start`. It is shaped like `lengths`.
        causal: Hides later positions along the last axis. With unequal last two axes, say where the
            diagonal lies: `"upper_left"` or `"lower_right"`.
        window: `(left, right)`, how far from the diagonal is visible. None sets no limit on that side.
        bias: A float tensor that broadcasts to `x`. It gets a gradient.
        scale: Multiplies `x`. It is finite and above 0.
        temperature: Divides the logits. It is finite and above 0.
    """
    axis = _one_axis(axis, dim)
    return _softmax(x, where, lengths, bias, starts, axis, causal, window, scale, temperature, False)


def masked_log_softmax(
    x: Tensor,
    where: Tensor | BitMask | None = None,
    *,
    axis: int = _LAST,
    dim: int | None = None,
    lengths: Bounds | None = None,
    starts: Bounds | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> Tensor:
    """The logarithm of `masked_softmax`, with the same arguments. A hidden element gives -inf."""
    axis = _one_axis(axis, dim)
    return _softmax(x, where, lengths, bias, starts, axis, causal, window, scale, temperature, True)
