"""Masked softmax and its log form. Logits are rounded in the compute type; results are float64."""

import numpy as np

from tests.reference.dtypes import HAS_LONG_DOUBLE, compute_type


def unpacked(where):
    """An array, or the bools of a `BitMask`."""
    if not hasattr(where, "bits"):
        return np.asarray(where)
    return np.unpackbits(where.bits, count=int(np.prod(where.shape)), bitorder="little").reshape(where.shape)


def visible(shape, where=None, *, axis=-1, lengths=None, starts=None, causal=False, window=None, shard=None):
    """What the options leave visible. Under `shard`, `causal` and `window` count in the whole."""
    axis %= len(shape)
    shown = np.ones(shape, bool)
    if where is not None:
        shown &= unpacked(where) != 0
    j = np.arange(shape[axis])
    for bounds, shows in ((lengths, np.less), (starts, np.greater_equal)):
        if bounds is not None:
            bounds, rows = np.asarray(bounds), np.moveaxis(shown, axis, -1)
            rows &= shows(j, bounds.reshape(bounds.shape + (1,) * (len(shape) - bounds.ndim)))
    if causal or window is not None:
        (*_, queries, keys), start = (shape, (0, 0)) if shard is None else (shard.shape, shard.start)
        j = j + int(start[-1])
        diagonal = int(start[-2]) + np.arange(shape[-2])[:, None]
        if causal == "lower_right":
            diagonal = diagonal + keys - queries
        left, right = window or (None, None)
        if causal:
            shown &= j <= diagonal
        if left is not None:
            shown &= diagonal - j <= left
        if right is not None:
            shown &= j - diagonal <= right
    return shown


def row_sum(array, axis):
    # NumPy sums pairwise only along a contiguous axis, and a running sum is too rough to judge float64.
    return np.expand_dims(np.ascontiguousarray(np.moveaxis(array, axis, -1)).sum(-1), axis)


@np.errstate(all="ignore")
def normalize(logits, shown, axis, temperature=1.0, log=False):
    """Softmax over the shown logits, in their own type."""
    shown = shown & (logits != -np.inf)
    largest = np.max(logits, axis, where=shown, initial=-np.inf, keepdims=True)
    shifted = np.where(shown, (logits - largest) / temperature, -np.inf)
    total = row_sum(np.exp(shifted), axis)
    if log:
        return np.where(shown, shifted - np.log(total), -np.inf)
    return np.where(shown, np.exp(shifted) / total, 0)


def _halves(x):
    """Two parts of 26 bits, whose products are exact."""
    spread = x * (2**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _shift_in_pairs(logits, largest, temperature):
    """`(logits - largest) / temperature` in float64, and what its two roundings lost."""
    divisor, exponent = np.frexp(temperature)
    # The power of two is applied where it cannot cause an overflow of its own.
    a, b = np.ldexp(logits, -max(exponent, 0)), np.ldexp(-largest, -max(exponent, 0))
    difference = a + b
    from_b = difference - a
    lost = (a - (difference - from_b)) + (b - from_b)
    difference, lost = np.ldexp(difference, -min(exponent, 0)), np.ldexp(lost, -min(exponent, 0))
    quotient = difference / divisor
    (q1, q2), (d1, d2) = _halves(quotient), _halves(divisor)
    remainder = difference - q1 * d1 - q1 * d2 - q2 * d1 - q2 * d2
    return quotient, np.nan_to_num((remainder + lost) / divisor, posinf=0, neginf=0)


@np.errstate(all="ignore")
def normalize_in_pairs(logits, shown, axis, temperature=1.0, log=False):
    """`normalize` of float64 logits to 2 units in the last place, without a wider type."""
    shown = shown & (logits != -np.inf)
    largest = np.max(logits, axis, where=shown, initial=-np.inf, keepdims=True)
    shifted, lost = _shift_in_pairs(logits, largest, float(temperature))
    weights = np.where(shown, np.exp(shifted), 0)
    corrections = weights * lost
    coarse = (weights + 2.0**26) - 2.0**26  # these have few bits, so their sum is exact
    total = row_sum(coarse, axis) + row_sum(weights - coarse + corrections, axis)
    if log:
        return np.where(shown, shifted + (lost - np.log(total)), -np.inf)
    return np.where(shown, (weights + corrections) / total, 0)


@np.errstate(all="ignore")
def _softmax(x, where, log, *, axis=-1, bias=None, scale=1.0, temperature=1.0, **masks):
    compute = compute_type(x.dtype)
    shown = visible(x.shape, where, axis=axis, **masks) & (x != -np.inf)
    logits = x.astype(compute) * compute(scale)
    if bias is not None:
        shown &= bias != -np.inf
        logits = logits + bias.astype(compute)
    # float64's own sum can be 8 units off, which would leave nothing of the bound for a float64 kernel.
    if compute is np.float64 and not HAS_LONG_DOUBLE:
        return normalize_in_pairs(logits, shown, axis, temperature, log)
    wide = np.longdouble if compute is np.float64 else np.float64
    return normalize(logits.astype(wide), shown, axis, temperature, log).astype(np.float64)


def masked_softmax(x, where=None, **options):
    return _softmax(x, where, False, **options)


def masked_log_softmax(x, where=None, **options):
    return _softmax(x, where, True, **options)


@np.errstate(all="ignore")
def masked_softmax_backward(dy, y, *, axis=-1, scale=1.0, temperature=1.0):
    """The gradient of `x`. At `scale=1`, `sum_to_shape` turns it into the gradient of `bias`."""
    y = y.astype(np.float64)
    dy = np.where(y == 0, 0, dy.astype(np.float64))
    return np.where(y == 0, 0, y * (dy - row_sum(dy * y, axis)) * scale / temperature)


@np.errstate(all="ignore")
def masked_log_softmax_backward(dy, y, *, axis=-1, scale=1.0, temperature=1.0):
    y = y.astype(np.float64)
    dy = np.where(y == -np.inf, 0, dy.astype(np.float64))
    return np.where(y == -np.inf, 0, (dy - np.exp(y) * row_sum(dy, axis)) * scale / temperature)


def sum_to_shape(gradient, shape):
    """The gradient of an array of `shape` that was broadcast to `gradient`'s shape."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return gradient.sum(axes, keepdims=True).reshape(shape)
