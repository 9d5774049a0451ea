"""Masked softmax and its log form."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_alike, check_float
from keepbit._contract.kernel import Result, Results
from keepbit._contract.masks import Band, Infos, check_band, check_masks, mask_operands
from keepbit._contract.scalars import check_axis, check_positive, split_temperature
from keepbit._formulas.namespace import Array, Named, Namespace
from keepbit._formulas.visibility import restrict
from keepbit._operators.definition import Definition, Gradient, Needs, Saves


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
    x: ArrayInfo, masks: Infos, axis: Any, causal: Any, window: Any, scale: Any, temperature: Any, log: bool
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


def times(xp: Namespace, x: Array, factor: float) -> Array:
    """Multiply by a positive factor. As in the kernels, it is kept from rounding to 0 or to infinity."""
    if not isinstance(factor, float):  # 1 / sqrt(D) for a traced D, which a comparison would fix
        return x * factor
    if factor == 1.0:
        return x
    limits = xp.finfo(x.dtype)
    if factor < (tiny := float(limits.tiny)):  # in two steps, since a host may flush a subnormal factor
        return xp.fence(x * tiny) * max(factor / tiny, float(limits.eps))
    return x * min(factor, float(limits.max))


def tempered(xp: Namespace, x: Array, temperature: float, scale: float = 1.0) -> Array:
    """`x * scale / temperature`, though the quotient lie outside `x`'s type."""
    rest, step = split_temperature(temperature, scale)
    if step != 1.0:
        x = xp.fence(xp.fence(xp.fence(x) * step) * step)
    return times(xp, x, scale / rest)


def _hidden_result(log: bool) -> float:
    return -math.inf if log else 0.0


def form_logits(xp: Namespace, x: Array, visible: Array, bias: Array | None, scale: float) -> Array:
    """`x * scale + bias`, and -inf for whatever is hidden."""
    visible = visible & (x != -math.inf)
    # The selection also keeps the product out of a fused multiply-add.
    logits = xp.where(visible, times(xp, xp.fence(x), scale), -math.inf)
    return logits if bias is None else xp.where(visible, logits + bias, -math.inf)


def exponentiate(xp: Namespace, logits: Array, options: SoftmaxOptions) -> tuple[Array, Array, Array, Array]:
    """Each row's maximum, the logits less that, their exponentials, and each row's sum (1 if empty)."""
    visible = logits != -math.inf
    row_max = xp.amax(xp.detach(logits), axis=options.axis, keepdims=True)
    half = 0.5 if options.temperature > 1.0 else 1.0  # or the gap could overflow where the quotient does not
    gaps = xp.where(visible, times(xp, logits, half) - times(xp, row_max, half), 0.0)
    shifted = tempered(xp, gaps, options.temperature * half)
    weights = xp.where(visible, xp.exp(shifted), 0.0)
    row_sum = xp.sum(weights, axis=options.axis, keepdims=True)
    return row_max, shifted, weights, xp.where(row_sum == 0.0, 1.0, row_sum)


def normalize(xp: Namespace, logits: Array, options: SoftmaxOptions) -> Array:
    """Softmax of logits in the compute type, of which the hidden ones are -inf."""
    if logits.shape[options.axis] == 0:
        return logits
    _, shifted, weights, row_sum = exponentiate(xp, logits, options)
    results = shifted - xp.log(row_sum) if options.log else weights / row_sum
    return xp.where(logits != -math.inf, results, _hidden_result(options.log))


def _times_jacobian(xp: Namespace, options: SoftmaxOptions, dx: Array, y: Array) -> Array:
    if not options.log:  # this Jacobian is symmetric
        return xp.run(SOFTMAX_BACKWARD, options, dy=dx, y=y)["out"]
    compute = xp.compute_type(y)
    stored = xp.cast(y, compute)
    live = stored != -math.inf
    dx = xp.where(live, xp.cast(dx, compute), 0.0)
    dy = dx - xp.sum(xp.exp(stored) * dx, axis=options.axis, keepdims=True)
    return xp.cast(tempered(xp, xp.where(live, dy, 0.0), options.temperature, options.scale), y.dtype)


class _AlongRows(Definition):
    options_type, is_batched = SoftmaxOptions, True

    def batched(self, options: SoftmaxOptions, size: int) -> SoftmaxOptions:
        return options._replace(axis=options.axis + 1)

    def split_axes(self, options: SoftmaxOptions, rank: int) -> Sequence[int]:
        return [axis for axis in range(rank) if axis != options.axis]


class MaskedSoftmax(_AlongRows):
    """`where` and `bias` broadcast to `x`, and so do `lengths` and `starts`, in their aligned shape."""

    name, operands = "softmax", ("x", "where", "lengths", "bias", "starts")

    def describe(self, options: SoftmaxOptions, x: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"out": Result(x.shape, x.dtype, like="x")}

    def formula(
        self, xp: Namespace, options: SoftmaxOptions, x: Array, bias: Array | None = None, **masks: Array
    ) -> Named:
        compute, log = xp.compute_type(x), options.log
        bias = None if bias is None else xp.cast(bias, compute)
        visible = restrict(xp, xp.ones_like(x, dtype=xp.bool), options.axis, options, bias=bias, **masks)
        logits = form_logits(xp, xp.cast(x, compute), visible, bias, options.scale)
        y = xp.cast(normalize(xp, logits, options), x.dtype)
        # No value changes here. It makes backward ignore `dy` where a visible result has underflowed.
        return {"out": xp.where(y == _hidden_result(log), _hidden_result(log), y)}

    def aligned(self, options: SoftmaxOptions, operands: Named) -> Named:
        return mask_operands(operands, len(operands["x"].shape), options.axis)

    def saves(self, options: SoftmaxOptions, needs: Needs) -> Saves:
        return options, ("out",)

    def gradient(self, options: SoftmaxOptions, needs: Needs) -> Gradient | None:
        if "bias" in needs:
            return None
        return Gradient(SOFTMAX_BACKWARD, options, ("dy",), {"x": "out"}, {"out": "y"})

    def backward(
        self, xp: Namespace, options: SoftmaxOptions, needs: Needs, saved: Named, grads: Named
    ) -> Named:
        dy, y, found = grads["out"], saved["out"], {}
        if "x" in needs:
            found["x"] = xp.run(SOFTMAX_BACKWARD, options, dy=dy, y=y)["out"]
        if "bias" not in needs:
            return found
        # The bias may be wider than `y`, and its gradient a long sum, so its terms are not narrowed.
        compute = xp.compute_type(y)
        if found and y.dtype == compute and options.scale == 1.0:
            return found | {"bias": found["x"]}
        wide = {"dy": xp.cast(dy, compute), "y": xp.cast(y, compute)}
        return found | {"bias": xp.run(SOFTMAX_BACKWARD, options._replace(scale=1.0), **wide)["out"]}

    def tangent(self, xp: Namespace, options: SoftmaxOptions, known: Named, tangents: Named) -> Named:
        y = known["out"]
        wide = xp.cast(y, xp.compute_type(y)) if "bias" in tangents else y
        first, *rest = [
            _times_jacobian(xp, own, xp.spread(xp.cast(tangents[name], wide.dtype), y), wide)
            for name, own in (("x", options), ("bias", options._replace(scale=1.0)))
            if name in tangents
        ]
        return {"out": xp.cast(sum(rest, first), y.dtype)}

    def split_axes(self, options: SoftmaxOptions, rank: int) -> Sequence[int]:
        # A band counts queries from the first in hand, so they stay together too.
        return super().split_axes(options, rank) if options.band == Band() else range(rank - 2)


class MaskedSoftmaxBackward(_AlongRows):
    """The gradient of `x`. With `scale=1` that is the gradient of the broadcast `bias`."""

    name, operands, linear = "softmax_backward", ("dy", "y"), ("dy",)

    def describe(self, options: SoftmaxOptions, dy: ArrayInfo, y: ArrayInfo) -> Results:
        return {"out": Result(y.shape, y.dtype, like="y")}

    def formula(self, xp: Namespace, options: SoftmaxOptions, dy: Array, y: Array) -> Named:
        compute = xp.compute_type(y)
        stored = xp.cast(y, compute)
        live = stored != _hidden_result(options.log)
        dy = xp.where(live, xp.cast(dy, compute), 0.0)
        if options.log:
            dx = dy - xp.exp(stored) * xp.sum(dy, axis=options.axis, keepdims=True)
        else:
            dx = stored * (dy - xp.sum(dy * stored, axis=options.axis, keepdims=True))
        dx = tempered(xp, xp.where(live, dx, 0.0), options.temperature, options.scale)
        return {"out": xp.cast(dx, y.dtype)}


SOFTMAX, SOFTMAX_BACKWARD = MaskedSoftmax(), MaskedSoftmaxBackward()
