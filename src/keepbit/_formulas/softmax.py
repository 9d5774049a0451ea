"""Masked softmax, its log form, and their derivatives."""

import math

from keepbit._contract.scalars import split_temperature
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.visibility import restrict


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


def log_sum_exp(xp: Namespace, logits: Array) -> Array:
    """Along the last axis. An empty row gives -inf, and no gradient."""
    if logits.shape[-1] == 0:
        return xp.sum(logits, axis=-1) - math.inf
    row_max, _, _, row_sum = exponentiate(xp, logits, SoftmaxOptions(logits.ndim - 1, 1.0, 1.0))
    return (row_max + xp.log(row_sum))[..., 0]


def softmax(
    xp: Namespace, options: SoftmaxOptions, x: Array, bias: Array | None = None, **masks: Array
) -> Array:
    compute, log = xp.compute_type(x), options.log
    bias = None if bias is None else xp.cast(bias, compute)
    visible = restrict(xp, xp.ones_like(x, dtype=xp.bool), options.axis, options, bias=bias, **masks)
    logits = form_logits(xp, xp.cast(x, compute), visible, bias, options.scale)
    y = xp.cast(normalize(xp, logits, options), x.dtype)
    # No value changes here. It makes backward ignore `dy` where a visible result has underflowed.
    return xp.where(y == _hidden_result(log), _hidden_result(log), y)


def softmax_backward(xp: Namespace, options: SoftmaxOptions, dy: Array, y: Array) -> Array:
    """The gradient of `x`. With `scale=1` it is the gradient of the broadcast `bias`."""
    compute = xp.compute_type(y)
    stored = xp.cast(y, compute)
    live = stored != _hidden_result(options.log)
    dy = xp.where(live, xp.cast(dy, compute), 0.0)
    if options.log:
        dx = dy - xp.exp(stored) * xp.sum(dy, axis=options.axis, keepdims=True)
    else:
        dx = stored * (dy - xp.sum(dy * stored, axis=options.axis, keepdims=True))
    return xp.cast(tempered(xp, xp.where(live, dx, 0.0), options.temperature, options.scale), y.dtype)


def softmax_tangent(xp: Namespace, options: SoftmaxOptions, dx: Array, y: Array) -> Array:
    """The tangent of `y` for a tangent of `x`: the transpose of `softmax_backward`."""
    if not options.log:
        return softmax_backward(xp, options, dx, y)  # this Jacobian is symmetric
    compute = xp.compute_type(y)
    stored = xp.cast(y, compute)
    live = stored != -math.inf
    dx = xp.where(live, xp.cast(dx, compute), 0.0)
    dy = dx - xp.sum(xp.exp(stored) * dx, axis=options.axis, keepdims=True)
    return xp.cast(tempered(xp, xp.where(live, dy, 0.0), options.temperature, options.scale), y.dtype)
