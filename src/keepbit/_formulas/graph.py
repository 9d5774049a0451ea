"""The operators on graphs. The sums and dot products hold a row for each edge."""

import math

from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._formulas.namespace import Array, Namespace

_RUN, _LEVELS = 16, 5  # of the tree in which a hub's terms are added


def _fitted(xp: Namespace, index: Array, count: int) -> Array:
    """`count` stands for anything out of range."""
    return xp.where((index >= 0) & (index < count), index, count)


def _by_row(flags: Array, like: Array) -> Array:
    return flags.reshape((flags.shape[0], *(1,) * (like.ndim - 1)))


def index_from_offsets(xp: Namespace, offsets: Array, elements: int) -> Array:
    """Each element's segment.

    Those before the first offset, or past the last, get one that is out of range.
    """
    steps = xp.segment_sum(xp.ones_like(offsets), xp.clip(offsets, 0, elements), elements + 1)
    return xp.cast(xp.cumsum(steps[:-1], 0) - 1, offsets.dtype)


def renumbered(xp: Namespace, index: Array) -> Array:
    """The same segments, under numbers that are below the number of elements. Negative ones stay."""
    order, count = xp.argsort(index), index.shape[0]
    rising, places = index[order], xp.positions(count, index)
    is_new = rising != rising[xp.where(places > 0, places - 1, 0)]  # ONNX has no `searchsorted`
    return xp.where(index < 0, -1, xp.segment_sum(xp.cumsum(xp.cast(is_new, places.dtype), 0), order, count))


def _long_sums(xp: Namespace, rows: Array, index: Array, count: int) -> Array:
    """Each segment's sum, as accurate as a pairwise one. Added one by one, a million floats can be 1% off."""
    if xp.has_float64(rows) and rows.dtype != xp.float64:
        return xp.cast(xp.segment_sum(xp.cast(rows, xp.float64), index, count), rows.dtype)
    if 0 in rows.shape[1:]:
        return xp.segment_sum(rows, index, count)
    # In sorted order, the rows are cut into runs. The pair of a run and a segment gets the number
    # run + segment, which no other pair has. The sums of the pairs are the next level's rows.
    places, sizes = xp.argsort(xp.argsort(index)), xp.segment_sum(xp.ones_like(index), index, count)
    starts, runs = xp.cumsum(sizes, 0) - sizes, rows.shape[0]
    for _ in range(_LEVELS):
        if type(runs) is int and runs <= _RUN:  # a traced size may be any
            break
        starts, runs = starts // _RUN, runs // _RUN + 1
        rows = xp.segment_sum(rows, places // _RUN + index, runs + count)
        index = index_from_offsets(xp, starts + xp.positions(count, index), runs + count)
        places = xp.positions(runs + count, index) - index
    return xp.segment_sum(rows, index, count)


def segment_softmax(xp: Namespace, options: SegmentOptions, x: Array, index: Array) -> Array:
    rows, index = options.segments + 1, _fitted(xp, index, options.segments)
    logits = xp.where(_by_row(index < options.segments, x), xp.cast(x, xp.compute_type(x)), -math.inf)
    visible = logits != -math.inf
    shifted = xp.where(visible, logits - xp.segment_max(xp.detach(logits), index, rows)[index], 0.0)
    weights = xp.where(visible, xp.exp(shifted), 0.0)
    total = xp.where(visible, _long_sums(xp, weights, index, rows)[index], 1.0)
    y = xp.cast(weights / total, x.dtype)
    return xp.where(y == 0.0, 0.0, y)  # so that backward ignores `dy` there


def segment_softmax_backward(
    xp: Namespace, options: SegmentOptions, dy: Array, y: Array, index: Array
) -> Array:
    index, stored = _fitted(xp, index, options.segments), xp.cast(y, xp.compute_type(y))
    dy = xp.where(stored != 0.0, xp.cast(dy, stored.dtype), 0.0)
    dx = stored * (dy - _long_sums(xp, dy * stored, index, options.segments + 1)[index])
    return xp.cast(xp.where(stored != 0.0, dx, 0.0), y.dtype)


def _rows(xp: Namespace, nodes: Array, index: Array, is_good: Array) -> Array:
    """A row for each edge, in the compute type. A bad edge's is 0."""
    if nodes.shape[0] == 0:
        nodes = xp.sum(nodes, axis=0, keepdims=True)
    rows = xp.cast(nodes[xp.where(is_good, index, 0)], xp.compute_type(nodes))
    return xp.where(is_good[:, None, None], rows, 0.0)


def good_edges(sources: Array, targets: Array, num_sources: int, num_targets: int) -> Array:
    return (sources >= 0) & (sources < num_sources) & (targets >= 0) & (targets < num_targets)


def edge_sum(
    xp: Namespace,
    options: EdgeOptions,
    values: Array,
    weights: Array,
    sources: Array,
    targets: Array,
    queries: Array | None = None,
) -> Array:
    """In the compute type."""
    count, weights = options.num_targets, weights[..., None]
    is_good = good_edges(sources, targets, values.shape[0], count)
    terms = _rows(xp, values, sources, is_good)
    if queries is not None:
        is_positive = terms + _rows(xp, queries, targets, is_good) > 0.0
        terms = xp.where(is_positive, xp.ones_like(terms), options.negative_slope)
    terms = weights * xp.where((weights != 0.0) | xp.isfinite(terms), terms, 0.0)
    return _long_sums(xp, terms, xp.where(is_good, targets, count), count + 1)[:-1]


def edge_dot(
    xp: Namespace,
    options: EdgeOptions,
    values: Array,
    queries: Array,
    sources: Array,
    targets: Array,
    att: Array | None = None,
) -> Array:
    is_good = good_edges(sources, targets, values.shape[0], options.num_targets)
    left, right = _rows(xp, queries, targets, is_good), _rows(xp, values, sources, is_good)
    if att is not None:
        both = left + right
        left, right = xp.cast(att, both.dtype), xp.where(both > 0.0, both, both * options.negative_slope)
    return xp.sum(left * right, axis=-1)
