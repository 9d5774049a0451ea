"""Softmax within segments, and graph attention, on NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, check_alike
from keepbit._formulas.namespace import Named, Namespace
from keepbit._numpy.arrays import Array, as_input, as_optional_input, info, optional_info
from keepbit._numpy.dropout import dropout
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed_again
from keepbit._operators import graph
from keepbit._operators.graph import EdgeOptions, SegmentOptions


class _NumPy(Namespace):
    def run(self, operator: Any, options: Any, /, **operands: Array) -> Named:
        """A softmax writes over the copy of an operand that is not contiguous, so that costs no memory."""
        loose = [
            name for name in operator.packed if name in operands and not operands[name].flags.c_contiguous
        ]
        copies = {name: operands[name].copy() for name in loose}
        into = copies[loose[0]] if loose and "index" in operands else None
        return launch(operator, options, into, **operands | copies)

    def contiguous(self, array: Array) -> Array:
        gains = array.ndim == 3 and graph.gains_by_copy(array.strides, array.itemsize)
        return np.ascontiguousarray(array) if gains else array


_XP = _NumPy(np)


def _segments(x: Array, index: Any, offsets: Any, num_segments: Any) -> tuple[SegmentOptions, Array]:
    index, offsets = as_optional_input("index", index), as_optional_input("offsets", offsets)
    count = graph.check_segments(info(x), optional_info(index), optional_info(offsets), num_segments)
    return graph.prepare_segments(_XP, len(x), index, offsets, count)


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
    return _XP.run(graph.SEGMENT_SOFTMAX, options, x=x, index=index)["out"]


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
    return _XP.run(graph.SEGMENT_SOFTMAX_BACKWARD, options, dy=dy, y=y, index=index)["out"]


def _on_edges(scores: Any, values: Any, edges: Any, *settings: Any) -> tuple[EdgeOptions, float, Named]:
    """The options, the chance to drop, and the operands of the sum, with the weights before dropout."""
    scores, values, edges = as_input("scores", scores), as_input("values", values), as_input("edges", edges)
    count, p = graph.check_graph_attention(info(scores), info(values), info(edges), *settings)
    sources, targets = (
        _XP.checked("edges[0]", edges[0], len(values)),
        _XP.checked("edges[1]", edges[1], count),
    )
    weights = graph.edge_weights(_XP, scores, values, targets, count)
    operands = {"values": _XP.contiguous(values), "weights": weights, "sources": sources, "targets": targets}
    return EdgeOptions(count), p, operands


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
        dropout_p: The chance to drop a weight. `seed` and `training` work as in `dropout`.
    """
    options, p, operands = _on_edges(scores, values, edges, num_targets, dropout_p, training)
    dropout(operands["weights"], p, seed=seed, out=operands["weights"])
    return _XP.run(graph.EDGE_SUM, options, **operands)["out"]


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
    dy, scores = as_input("dy", dy), as_input("scores", scores)
    options, p, operands = _on_edges(scores, values, edges, num_targets, dropout_p, training)
    values, weights, seed = operands["values"], operands["weights"], resolve_seed_again(seed, p, None)
    result = graph.EDGE_SUM.describe(options, info(values))["out"]
    check_alike("dy", info(dy), "the result", ArrayInfo(result.shape, result.dtype))
    saved = operands | {"weights": dropout(weights, p, seed=seed)}
    found: Any = graph.EDGE_SUM.backward(_XP, options, ("values", "weights"), saved, {"out": dy})
    dweights = dropout(found["weights"], p, seed=seed, out=found["weights"])
    segments = graph.softmax_for_sums(options.num_targets, values.shape)
    dscores = _XP.run(
        graph.SEGMENT_SOFTMAX_BACKWARD, segments, dy=dweights, y=weights, index=saved["targets"]
    )
    return _XP.cast(dscores["out"], scores.dtype), found["values"]
