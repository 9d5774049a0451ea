"""Softmax within segments, and sums and dot products along edges.

Graph attention is `edge_sum` of the dropout of a segment softmax. `edge_sum` and `edge_dot` are one another's
gradients, and their formulas hold a row for each edge. Indices are int32 or int64. No kernel follows one that
is out of range: that element gives 0, and that edge is ignored.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from keepbit._contract.arrays import (
    ArrayInfo,
    Shape,
    check_float,
    check_integers,
    compute_type,
    promoted_type,
    type_name,
)
from keepbit._contract.kernel import Result, Results
from keepbit._contract.scalars import check_integer, check_live_probability, is_fixed
from keepbit._formulas.namespace import Array, Named, Namespace
from keepbit._operators.definition import Definition, Gradient, Needs, Saves

_RUN, _LEVELS = 16, 5  # of the tree in which a hub's terms are added


class SegmentOptions(NamedTuple):
    segments: int


class EdgeOptions(NamedTuple):
    num_targets: int
    negative_slope: float = 1.0  # of the leaky ReLU in a graph attention layer's scores


def check_count(name: str, value: Any) -> int:
    count = check_integer(name, value, "an int or None")
    if count < 0:
        raise ValueError(f"{name} is {count}; it must be 0 or more")
    return count


def check_segments(
    x: ArrayInfo, index: ArrayInfo | None, offsets: ArrayInfo | None, num_segments: Any
) -> int | None:
    """Return the number of segments, unless only `index`'s values tell it."""
    check_float("x", x.dtype)
    if len(x.shape) == 0:
        raise ValueError("x has no axes; it needs one element along axis 0 for each index")
    count = None if num_segments is None else check_count("num_segments", num_segments)
    if index is not None and offsets is None:
        check_integers("index", index)
        if tuple(index.shape) != tuple(x.shape[:1]):
            raise ValueError(
                f"index has shape {tuple(index.shape)}; it must be ({x.shape[0]},), as x's axis 0 is"
            )
        return count
    if offsets is None or index is not None:
        raise ValueError(
            f"index and offsets are both {'None' if index is None else 'given'}; pass one of them"
        )
    check_integers("offsets", offsets)
    if (
        len(offsets.shape) != 1
        or offsets.shape[0] == 0
        or (count is not None and offsets.shape[0] != count + 1)
    ):
        wanted = "(segments + 1,)" if count is None else f"({count + 1},), for num_segments={count}"
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must be {wanted}")
    return offsets.shape[0] - 1


def check_graph_attention(
    scores: ArrayInfo, values: ArrayInfo, edges: ArrayInfo, num_targets: Any, dropout_p: Any, training: Any
) -> tuple[int, float]:
    """Return the number of targets, and the chance to drop."""
    check_float("scores", scores.dtype)
    check_float("values", values.dtype)
    check_integers("edges", edges)
    if len(edges.shape) != 2 or edges.shape[0] != 2:
        raise ValueError(f"edges has shape {tuple(edges.shape)}; it must be (2, E), with the sources first")
    if len(values.shape) != 3:
        raise ValueError(f"values has shape {tuple(values.shape)}; it must be (sources, H, C)")
    if tuple(scores.shape) != (wanted := (edges.shape[1], values.shape[1])):
        raise ValueError(
            f"scores has shape {tuple(scores.shape)}; it must be {wanted}: (E, H), for edges and values"
        )
    count = values.shape[0] if num_targets is None else check_count("num_targets", num_targets)
    return count, check_live_probability("dropout_p", dropout_p, training)


def gains_by_copy(strides: Shape, item_size: int) -> bool:
    """Whether to make nodes' rows contiguous. Channels that lie apart are slow, but a broadcast must stay."""
    return strides[-1] != item_size and 0 not in strides


def _index_from_offsets(xp: Namespace, offsets: Array, elements: int) -> Array:
    """Each element's segment. Those outside the first and the last offset get one that is out of range."""
    steps = xp.segment_sum(xp.ones_like(offsets), xp.clip(offsets, 0, elements), elements + 1)
    return xp.cast(xp.cumsum(steps[:-1], 0) - 1, steps.dtype)


def _renumbered(xp: Namespace, index: Array, count: int | None) -> Array:
    """The same segments, under numbers that are below the number of elements. Those out of range stay so."""
    if isinstance(index, np.ndarray):
        return np.unique(index, return_inverse=True)[1]
    if count is not None and count <= xp.iinfo(index.dtype).max:
        index = xp.where(index < count, index, -1)
    order, count = xp.argsort(xp.contiguous(index)), index.shape[0]
    rising, places = index[order], xp.positions(count, index)
    is_new = rising != rising[xp.where(places > 0, places - 1, 0)]  # ONNX has no `searchsorted`
    return xp.where(index < 0, -1, xp.segment_sum(xp.cumsum(xp.cast(is_new, places.dtype), 0), order, count))


def prepare_segments(
    xp: Namespace, elements: int, index: Array, offsets: Array, count: int | None
) -> tuple[SegmentOptions, Array]:
    """The options and the index of a call that has passed `check_segments`, which gave `count`."""
    if offsets is not None:
        index = _index_from_offsets(xp, xp.checked("offsets", offsets, elements, "offsets"), elements)
    else:
        index = xp.checked("index", index, count)
    count = xp.count_of(index) if count is None else count
    # A table with a row for each segment must not dwarf the data. To compare a traced size would fix it.
    are_fixed = all(type(size) is int and is_fixed(size) for size in (count, elements))
    if count is None or (are_fixed and count > 4 * elements + 2**16):
        return SegmentOptions(elements), _renumbered(xp, index, count)
    return SegmentOptions(count), index


def softmax_for_sums(num_targets: int, values: Shape) -> SegmentOptions:
    """Rows with no channels need no weights, and so no table of the targets, however many those are."""
    return SegmentOptions(0 if 0 in values[2:] else num_targets)


def edge_weights(xp: Namespace, scores: Array, values: Array, targets: Array, num_targets: int) -> Array:
    """The softmax of each target's scores, in the compute type of `values`."""
    x = xp.cast(scores, getattr(xp, compute_type(promoted_type(type_name(scores), type_name(values)))))
    weights = xp.run(SEGMENT_SOFTMAX, softmax_for_sums(num_targets, values.shape), x=x, index=targets)["out"]
    return xp.cast(weights, xp.compute_type(values))


def _good_edges(sources: Array, targets: Array, num_sources: int, num_targets: int) -> Array:
    return (sources >= 0) & (sources < num_sources) & (targets >= 0) & (targets < num_targets)


def good_targets(xp: Namespace, sources: Array, targets: Array, num_sources: int, num_targets: int) -> Array:
    """For unchecked edges: one with a bad source must not share in its target's softmax."""
    return xp.where(_good_edges(sources, targets, num_sources, num_targets), targets, -1)


def _fitted(xp: Namespace, index: Array, count: int) -> Array:
    """`count` stands for anything out of range."""
    return xp.where((index >= 0) & (index < count), index, count)


def _by_row(flags: Array, like: Array) -> Array:
    return flags.reshape((flags.shape[0], *(1,) * (like.ndim - 1)))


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
        index = _index_from_offsets(xp, starts + xp.positions(count, index), runs + count)
        places = xp.positions(runs + count, index) - index
    return xp.segment_sum(rows, index, count)


def is_empty(array: Array) -> bool:
    """Along its first axis. An exporter cannot compare a size that depends on data."""
    return type(array.shape[0]) is int and array.shape[0] == 0


def _rows(xp: Namespace, nodes: Array, index: Array, is_good: Array) -> Array:
    """A row for each edge, in the compute type. A bad edge's is 0."""
    if is_empty(nodes):
        nodes = xp.sum(nodes, axis=0, keepdims=True)
    rows = xp.cast(nodes[xp.where(is_good, index, 0)], xp.compute_type(nodes))
    return xp.where(is_good[:, None, None], rows, 0.0)


class SegmentSoftmax(Definition):
    """It may write its result over `x`, and its backward over `dy` or `y`."""

    name, options_type = "segment_softmax", SegmentOptions
    operands, packed = ("x", "index"), ("x",)

    def describe(self, options: SegmentOptions, x: ArrayInfo, index: ArrayInfo) -> Results:
        return {"out": Result(x.shape, x.dtype)}

    def formula(self, xp: Namespace, options: SegmentOptions, x: Array, index: Array) -> Named:
        rows, index = options.segments + 1, _fitted(xp, index, options.segments)
        logits = xp.where(_by_row(index < options.segments, x), xp.cast(x, xp.compute_type(x)), -math.inf)
        visible = logits != -math.inf
        shifted = xp.where(visible, logits - xp.segment_max(xp.detach(logits), index, rows)[index], 0.0)
        weights = xp.where(visible, xp.exp(shifted), 0.0)
        total = xp.where(visible, _long_sums(xp, weights, index, rows)[index], 1.0)
        y = xp.cast(weights / total, x.dtype)
        return {"out": xp.where(y == 0.0, 0.0, y)}  # so that backward ignores `dy` there

    def saves(self, options: SegmentOptions, needs: Needs) -> Saves:
        return options, ("out", "index")

    def gradient(self, options: SegmentOptions, needs: Needs) -> Gradient:
        return Gradient(SEGMENT_SOFTMAX_BACKWARD, options, ("dy",), {"x": "out"}, {"out": "y"})

    def tangent(self, xp: Namespace, options: SegmentOptions, known: Named, tangents: Named) -> Named:
        """The Jacobian is symmetric."""
        return xp.run(
            SEGMENT_SOFTMAX_BACKWARD, options, dy=tangents["x"], y=known["out"], index=known["index"]
        )


class SegmentSoftmaxBackward(Definition):
    name, options_type = "segment_softmax_backward", SegmentOptions
    operands, packed, linear = ("dy", "y", "index"), ("dy", "y"), ("dy",)

    def describe(self, options: SegmentOptions, y: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"out": Result(y.shape, y.dtype)}

    def formula(self, xp: Namespace, options: SegmentOptions, dy: Array, y: Array, index: Array) -> Named:
        index, stored = _fitted(xp, index, options.segments), xp.cast(y, xp.compute_type(y))
        dy = xp.where(stored != 0.0, xp.cast(dy, stored.dtype), 0.0)
        dx = stored * (dy - _long_sums(xp, dy * stored, index, options.segments + 1)[index])
        return {"out": xp.cast(xp.where(stored != 0.0, dx, 0.0), y.dtype)}


def _forwards(options: EdgeOptions, saved: Named) -> tuple[EdgeOptions, Named]:
    return options, {"sources": saved["sources"], "targets": saved["targets"]}


def _backwards(options: EdgeOptions, saved: Named) -> tuple[EdgeOptions, Named]:
    """The same edges, from target to source."""
    edges = {"sources": saved["targets"], "targets": saved["sources"]}
    return EdgeOptions(saved["values"].shape[-3], options.negative_slope), edges


class _AlongEdges(Definition):
    """Without its last operand, it is linear in each of its first two."""

    options_type = EdgeOptions

    def tangent(self, xp: Namespace, options: EdgeOptions, known: Named, tangents: Named) -> Named | None:
        if self.operands[-1] in known:
            return None
        operands = {name: known[name] for name in self.operands[:-1]}
        first, *rest = [
            xp.run(self, options, **operands | {name: tangents[name]})["out"] for name in tangents
        ]
        return {"out": sum(rest, first)}


class EdgeSum(_AlongEdges):
    """For each target, the sum over its edges of `weights[edge] * values[source]`.

    `weights` is (E, H), in the compute type, and a weight of 0 hides its value. With `queries`, the term is
    the weight times leaky ReLU's slope at `queries[target] + values[source]`.
    """

    name, operands = "edge_sum", ("values", "weights", "sources", "targets", "queries")
    packed, linear = ("weights",), operands[:2]

    def describe(self, options: EdgeOptions, values: ArrayInfo, **_: ArrayInfo) -> Results:
        return {"out": Result((options.num_targets, *values.shape[1:]), values.dtype)}

    def formula(self, xp: Namespace, options: EdgeOptions, **operands: Array) -> Named:
        return {"out": xp.cast(self.wide_sums(xp, options, **operands), operands["values"].dtype)}

    def wide_sums(
        self,
        xp: Namespace,
        options: EdgeOptions,
        values: Array,
        weights: Array,
        sources: Array,
        targets: Array,
        queries: Array = None,
    ) -> Array:
        """In the compute type."""
        count, weights = options.num_targets, weights[..., None]
        is_good = _good_edges(sources, targets, values.shape[0], count)
        terms = _rows(xp, values, sources, is_good)
        if queries is not None:
            is_positive = terms + _rows(xp, queries, targets, is_good) > 0.0
            terms = xp.where(is_positive, xp.ones_like(terms), options.negative_slope)
        terms = weights * xp.where((weights != 0.0) | xp.isfinite(terms), terms, 0.0)
        return _long_sums(xp, terms, xp.where(is_good, targets, count), count + 1)[:-1]

    def backward(
        self, xp: Namespace, options: EdgeOptions, needs: Needs, saved: Named, grads: Named
    ) -> Named | None:
        if "queries" in saved:
            return None
        dy, found = xp.contiguous(grads["out"]), {}
        if "values" in needs:
            flipped, edges = _backwards(options, saved)
            found["values"] = xp.run(self, flipped, values=dy, weights=saved["weights"], **edges)["out"]
        if "weights" in needs:
            _, edges = _forwards(options, saved)
            found["weights"] = xp.run(EDGE_DOT, options, values=saved["values"], queries=dy, **edges)["out"]
        return found


class EdgeDot(_AlongEdges):
    """For each edge and head, `queries[target] . values[source]`.

    With `att`, which is (H, C), it is `att . leaky_relu(queries[target] + values[source])`.
    """

    name, operands = "edge_dot", ("values", "queries", "sources", "targets", "att")
    packed, linear = ("att",), operands[:2]

    def describe(
        self, options: EdgeOptions, values: ArrayInfo, sources: ArrayInfo, **_: ArrayInfo
    ) -> Results:
        return {"out": Result((*sources.shape, values.shape[1]), compute_type(values.dtype))}

    def formula(
        self,
        xp: Namespace,
        options: EdgeOptions,
        values: Array,
        queries: Array,
        sources: Array,
        targets: Array,
        att: Array = None,
    ) -> Named:
        is_good = _good_edges(sources, targets, values.shape[0], options.num_targets)
        left, right = _rows(xp, queries, targets, is_good), _rows(xp, values, sources, is_good)
        if att is not None:
            both = left + right
            left, right = xp.cast(att, both.dtype), xp.where(both > 0.0, both, both * options.negative_slope)
        return {"out": xp.sum(left * right, axis=-1)}

    def backward(
        self, xp: Namespace, options: EdgeOptions, needs: Needs, saved: Named, grads: Named
    ) -> Named:
        weights, att, found = xp.contiguous(grads["out"]), saved.get("att"), {}
        for name, other, direction in (("queries", "values", _forwards), ("values", "queries", _backwards)):
            if name not in needs and "att" not in needs:
                continue
            own_options, edges = direction(options, saved)
            own = {} if att is None else {"queries": saved[name]}
            sums = xp.run(EDGE_SUM, own_options, values=saved[other], weights=weights, **edges, **own)["out"]
            found[name] = sums if att is None else sums * att
            if "att" in needs:  # Leaky ReLU is its input times its slope, and that input has two terms.
                found["att"] = found.get("att", 0) + (sums * saved[name]).sum(0)
        return found


SEGMENT_SOFTMAX, SEGMENT_SOFTMAX_BACKWARD = SegmentSoftmax(), SegmentSoftmaxBackward()
EDGE_SUM, EDGE_DOT = EdgeSum(), EdgeDot()
