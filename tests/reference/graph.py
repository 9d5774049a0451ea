"""Softmax within segments, and graph attention, one segment at a time and in float64."""

import numpy as np

from tests.reference.dropout import apply_mask
from tests.reference.softmax import masked_softmax_backward, normalize
from tests.reference.stream import keep_mask


def _members(index):
    order = np.argsort(index, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(index[order])) + 1)


def segment_softmax(x, index):
    y = np.zeros(x.shape)
    for members in _members(index):
        y[members] = normalize(x[members].astype(float), True, 0)
    return y


def segment_softmax_backward(dy, y, index):
    dx = np.zeros(y.shape)
    for members in _members(index):
        dx[members] = masked_softmax_backward(dy[members], y[members], axis=0)
    return dx


@np.errstate(invalid="ignore")
def _sums(weights, values, sources, targets, count):
    out, weights = np.zeros((count, *values.shape[1:])), weights[..., None]
    np.add.at(out, targets, np.where(weights == 0, 0, weights * values[sources].astype(float)))
    return out


@np.errstate(invalid="ignore")
def graph_attention(scores, values, edges, *, num_targets=None, dropout_p=0.0, seed=None, dy=None):
    """The output; or with `dy`, `(dscores, dvalues)`."""
    sources, targets = edges.astype(np.int64)
    weights, keep = segment_softmax(scores, targets), keep_mask(scores.shape, dropout_p, seed=seed)
    dropped = apply_mask(weights, keep, dropout_p)
    if dy is None:
        return _sums(dropped, values, sources, targets, len(values) if num_targets is None else num_targets)
    dweights = apply_mask(
        (dy[targets].astype(float) * values[sources].astype(float)).sum(-1), keep, dropout_p
    )
    return segment_softmax_backward(dweights, weights, targets), _sums(
        dropped, dy, targets, sources, len(values)
    )
