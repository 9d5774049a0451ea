"""Log-probability, entropy and sampling along the last axis, and the derivatives of the first two."""

import math
from typing import NamedTuple

from keepbit._contract.choice import LOWEST_LOG, ChoiceOptions
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.softmax import exponentiate, form_logits, tempered
from keepbit._formulas.visibility import restrict


class _Rows(NamedTuple):
    """Each keeps the last axis. A hidden element has `p` 0, and a `log_p` that means nothing."""

    visible: Array
    row_max: Array
    log_sum: Array
    p: Array
    log_p: Array
    surprise: Array  # `-log_p`, but finite
    entropy: Array


def _total(xp: Namespace, terms: Array) -> Array:
    return xp.sum(terms, axis=-1, keepdims=True)


def _rows(xp: Namespace, options: ChoiceOptions, x: Array, where: Array | None) -> _Rows:
    settings = options.of_softmax(x.ndim)
    visible = restrict(xp, xp.ones_like(x, dtype=xp.bool), settings.axis, settings, where=where)
    # The backward kernel reads `x` as stored, so `stats` must not come from a finer value that led to it.
    logits = form_logits(xp, xp.cast(xp.fence(x), xp.compute_type(x)), visible, None, 1.0)
    if x.shape[-1] == 0:
        zeros = _total(xp, logits)
        return _Rows(visible, zeros, zeros, logits, logits, logits, zeros)
    row_max, shifted, weights, row_sum = exponentiate(xp, logits, settings)
    visible, log_sum = logits != -math.inf, xp.log(row_sum)
    p, log_p = xp.where(visible, weights / row_sum, 0.0), shifted - log_sum
    surprise = xp.where(visible & ~(log_p < LOWEST_LOG), 0.0 - log_p, 0.0)
    row_max = xp.where(row_max == -math.inf, 0.0, row_max)
    return _Rows(visible, row_max, log_sum, p, log_p, surprise, _total(xp, p * surprise))


def _by_row(x: Array, numbers: Array) -> Array:
    return numbers.reshape((*x.shape[:-1], 1))


def _at_index(xp: Namespace, rows: _Rows, index: Array) -> tuple[Array, Array]:
    """Where the index points to a visible element, and whether it does so in each row."""
    is_index = xp.positions(rows.p.shape[-1], rows.p) == _by_row(rows.p, index)
    is_index = is_index & rows.visible & (rows.log_p != -math.inf)
    return is_index, _total(xp, xp.cast(is_index, rows.p.dtype)) > 0


def choice(
    xp: Namespace, options: ChoiceOptions, x: Array, where: Array | None = None, index: Array | None = None
) -> dict[str, Array]:
    """`index` is of a signed type."""
    rows, results = _rows(xp, options, x, where), {}
    is_visible = xp.zeros_like(rows.entropy, dtype=xp.bool)
    if index is not None:
        (is_index, is_visible), index = _at_index(xp, rows, index), _by_row(x, index)
        log_prob = xp.where(is_visible, _total(xp, xp.where(is_index, rows.log_p, 0.0)), -math.inf)
        results["log_prob"] = xp.where(index < 0, 0.0, xp.where(index < x.shape[-1], log_prob, math.nan))[
            ..., 0
        ]
    stats = [rows.row_max, rows.log_sum, rows.entropy, xp.cast(is_visible, rows.p.dtype)]
    return results | {"entropy": rows.entropy[..., 0], "stats": xp.detach(xp.concatenate(stats, axis=-1))}


def _slopes(xp: Namespace, rows: _Rows, index: Array | None) -> dict[str, tuple[Array, Array]]:
    """For each result, its derivative by each logit, and the elements on which it depends."""
    slopes = {"entropy": (rows.p * (rows.surprise - rows.entropy), rows.visible)}
    if index is not None:
        is_index, is_visible = _at_index(xp, rows, index)
        slopes["log_prob"] = xp.cast(is_index, rows.p.dtype) - rows.p, rows.visible & is_visible
    return slopes


def choice_backward(
    xp: Namespace,
    options: ChoiceOptions,
    x: Array,
    where: Array | None = None,
    index: Array | None = None,
    **gradients: Array,
) -> Array:
    """The gradient of `x`, from `dlog_prob`, `dentropy` or both."""
    rows = _rows(xp, options, x, where)
    slopes, dx = _slopes(xp, rows, index), xp.zeros_like(rows.p)
    for name, gradient in gradients.items():
        (slope, counts), gradient = slopes[name.removeprefix("d")], _by_row(x, gradient)
        counts = counts & ~((gradient == 0) & xp.isnan(rows.log_sum))  # a row of padding may hold NaN
        dx = dx + xp.where(counts, gradient, 0.0) * xp.where(counts, slope, 0.0)
    return xp.cast(tempered(xp, dx, options.temperature), x.dtype)


def choice_tangents(
    xp: Namespace,
    options: ChoiceOptions,
    dx: Array,
    x: Array,
    where: Array | None = None,
    index: Array | None = None,
) -> dict[str, Array]:
    """The transpose of `choice_backward`."""
    rows = _rows(xp, options, x, where)
    dx = tempered(xp, xp.cast(dx, rows.p.dtype), options.temperature)
    return {
        name: xp.sum(xp.where(counts, slope, 0.0) * xp.where(counts, dx, 0.0), axis=-1)
        for name, (slope, counts) in _slopes(xp, rows, index).items()
    }


def sample(xp: Namespace, options: ChoiceOptions, x: Array, u: Array, where: Array | None = None) -> Array:
    p, length = _rows(xp, options, x, where).p, x.shape[-1]
    position, u = xp.positions(length, x), xp.cast(u.reshape((*x.shape[:-1], 2)), p.dtype)
    if length == 0:
        return xp.cast(xp.sum(p, axis=-1), position.dtype) - 1
    passes = (xp.cumsum(p, -1) > _total(xp, u)) & (p > 0)
    # Rounding may leave `u` past the whole row. Its last element that has a chance then stands.
    last = xp.amax(xp.where(p > 0, position, -1), axis=-1)
    return xp.minimum(xp.amin(xp.where(passes, position, length), axis=-1), last)
