"""Softmax within segments, and graph attention, on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract import graph
from keepbit._contract.arrays import ArrayInfo, check_alike, compute_type, promoted_type
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._contract.kernel import Kernel
from keepbit._numpy.arrays import Array, as_input, as_optional_input, info, optional_info
from keepbit._numpy.dropout import dropout
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed, resolve_seed_again


def _run(kernel: Kernel, options: Any, **operands: Array) -> Array:
    """A softmax writes over the copy of an operand that is not contiguous, so that costs no memory."""
    copies = {
        name: each.copy()
        for name, each in operands.items()
        if name in kernel.packed and not each.flags.c_contiguous
    }
    into = next(iter(copies.values()), None) if "index" in operands else None
    return launch(kernel, options, into, **operands | copies)["out"]


def _as_rows(name: str, given: Any) -> Array:
    rows = as_input(name, given)
    return (
        np.ascontiguousarray(rows)
        if rows.ndim == 3 and graph.gains_by_copy(rows.strides, rows.itemsize)
        else rows
    )


def _in_range(name: str, index: Array, count: int | None) -> Array:
    stored = index[:1] if index.strides == (0,) else index
    if index.size:
        graph.check_in_range(name, int(stored.min()), int(stored.max()), count)
    return (
        index
        if index.dtype in (np.int32, np.int64)
        else np.broadcast_to(stored.astype(np.int64), index.shape)
    )


def _segments(x: Array, index: Any, offsets: Any, num_segments: Any) -> tuple[SegmentOptions, Array]:
    index, offsets = as_optional_input("index", index), as_optional_input("offsets", offsets)
    count = graph.check_segments(info(x), optional_info(index), optional_info(offsets), num_segments)
    if offsets is not None:
        graph.check_offsets(offsets, len(x))
        index = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets).astype(np.int64))
    index = _in_range("index", index, count)
    count = int(index.view(f"u{index.itemsize}").max(initial=0)) + 1 if count is None else count
    if graph.is_sparse_numbering(count, len(x)):
        return SegmentOptions(len(x)), np.unique(index, return_inverse=True)[1]
    return SegmentOptions(count), index


def segment_softmax(
    x: ArrayLike,
    index: ArrayLike | None = None,
    *,
    offsets: ArrayLike | None = None,
    num_segments: int | None = None,
) -> Array:
    """Softmax along axis 0, within each segment.

    A -inf is hidden, and a segment with nothing visible gives zeros. A NaN spoils only its own segment and
    column.

    Args:
        x: `(E, ...)`, of a float type.
        index: `(E,)`: each element's segment, in any order.
        offsets: In place of `index`, for segments that lie end to end: where each starts, and then `E`.
        num_segments: Each index must be below it. By default, any from 0 up will do.
    """
    x = as_input("x", x)
    options, index = _segments(x, index, offsets, num_segments)
    return _run(graph.SEGMENT_SOFTMAX, options, x=x, index=index)


def segment_softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    index: ArrayLike | None = None,
    *,
    offsets: ArrayLike | None = None,
    num_segments: int | None = None,
) -> Array:
    """The gradient of `segment_softmax`'s `x`, from its result `y` and that result's gradient `dy`."""
    dy, y = as_input("dy", dy), as_input("y", y)
    options, index = _segments(y, index, offsets, num_segments)
    check_alike("dy", info(dy), "y", info(y))
    return _run(graph.SEGMENT_SOFTMAX_BACKWARD, options, dy=dy, y=y, index=index)


class _GraphAttention:
    """One checked call."""

    def __init__(self, scores: Any, values: Any, edges: Any, *settings: Any) -> None:
        self.scores, self.values, edges = (
            as_input("scores", scores),
            _as_rows("values", values),
            as_input("edges", edges),
        )
        self.count, self.p = graph.check_graph_attention(
            info(self.scores), info(self.values), info(edges), *settings
        )
        self.segments = graph.softmax_for_sums(self.count, self.values.shape)
        self.sources = _in_range("edges[0]", edges[0], len(self.values))
        self.targets = _in_range("edges[1]", edges[1], self.count)

    def weights(self) -> Array:
        """Before dropout, in the values' compute type."""
        dtype = compute_type(promoted_type(self.scores.dtype.name, self.values.dtype.name))
        x = self.scores.astype(dtype, copy=False)
        weights = _run(graph.SEGMENT_SOFTMAX, self.segments, x=x, index=self.targets)
        return weights.astype(compute_type(self.values.dtype.name), copy=False)


def graph_attention(
    scores: ArrayLike,
    values: ArrayLike,
    edges: ArrayLike,
    *,
    num_targets: int | None = None,
    dropout_p: float = 0.0,
    seed: Seed = None,
    training: bool = True,
) -> Array:
    """Each target's sum of its sources' values, weighted by `dropout(segment_softmax(scores, edges[1]))`.

    It never holds a row of values for each edge. Edges may repeat, and a target with none gives zeros.

    Args:
        scores: `(E, H)`.
        values: `(sources, H, C)`. The result is `(num_targets, H, C)`, of their type.
        edges: `(2, E)` integers: the sources, and then the targets.
        num_targets: By default, the number of sources.
        dropout_p: The chance to drop a weight. `seed` and `training` are `dropout`'s.
    """
    call = _GraphAttention(scores, values, edges, num_targets, dropout_p, training)
    seed, weights = resolve_seed(seed, call.p, None), call.weights()
    dropout(weights, call.p, seed=seed, out=weights)
    edge_lists = {"sources": call.sources, "targets": call.targets}
    return _run(graph.EDGE_SUM, EdgeOptions(call.count), values=call.values, weights=weights, **edge_lists)


def graph_attention_backward(
    dy: ArrayLike,
    scores: ArrayLike,
    values: ArrayLike,
    edges: ArrayLike,
    *,
    num_targets: int | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    training: bool = True,
) -> tuple[Array, Array]:
    """`(dscores, dvalues)`, given the gradient `dy` of `graph_attention`'s result.

    The other arguments are the forward call's. With dropout, `seed` must be the int that it had.
    """
    call, dy = _GraphAttention(scores, values, edges, num_targets, dropout_p, training), _as_rows("dy", dy)
    values, sources, targets = call.values, call.sources, call.targets
    check_alike("dy", info(dy), "the result", ArrayInfo((call.count, *values.shape[1:]), info(values).dtype))
    seed, weights = resolve_seed_again(seed, call.p, None), call.weights()
    dropped = dropout(weights, call.p, seed=seed)
    dvalues = _run(
        graph.EDGE_SUM, EdgeOptions(len(values)), values=dy, weights=dropped, sources=targets, targets=sources
    )
    dweights = _run(
        graph.EDGE_DOT, EdgeOptions(call.count), values=values, queries=dy, sources=sources, targets=targets
    )
    dropout(dweights, call.p, seed=seed, out=dweights)
    dscores = _run(graph.SEGMENT_SOFTMAX_BACKWARD, call.segments, dy=dweights, y=weights, index=targets)
    return dscores.astype(call.scores.dtype, copy=False), dvalues
