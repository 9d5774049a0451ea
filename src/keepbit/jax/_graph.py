"""Softmax within segments, and graph attention, on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from keepbit._contract import graph
from keepbit._contract.arrays import compute_type, promoted_type
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._formulas.graph import good_edges, index_from_offsets, renumbered
from keepbit.jax._arguments import given, info, largest_int, on_host, static
from keepbit.jax._dropout import dropout
from keepbit.jax._graph_tasks import EdgeSum, SegmentSoftmax
from keepbit.jax._mask import Seed
from keepbit.jax._namespace import XP, standard_promotion
from keepbit.jax._primitive import gathered, run


def _in_range(name: str, index: Any, count: int | None) -> jax.Array:
    if isinstance(index, np.ndarray) and index.size:
        graph.check_in_range(name, int(index.min()), int(index.max()), count)
    return jnp.asarray(index).astype(int)


@standard_promotion()
def segment_softmax(
    x: ArrayLike,
    index: ArrayLike | None = None,
    *,
    offsets: ArrayLike | None = None,
    num_segments: int | None = None,
) -> jax.Array:
    """Softmax along axis 0, within each segment.

    A -inf is hidden, and a segment with nothing visible gives zeros. A NaN spoils only its own segment and
    column. An index that is out of range is a `ValueError`; if it is traced, its element gives 0.

    Args:
        x: `(E, ...)`, of a float type.
        index: `(E,)`: each element's segment, in any order.
        offsets: In place of `index`, for segments that lie end to end: where each starts, and then `E`.
        num_segments: Each index must be below it. It is static. Without it the index is sorted, which is
            slower.
    """
    x = given("x", x)
    index, offsets = (
        None if each is None else on_host(given(name, each))
        for name, each in (("index", index), ("offsets", offsets))
    )
    index_info, offsets_info = (None if each is None else info(each) for each in (index, offsets))
    count = graph.check_segments(info(x), index_info, offsets_info, static("num_segments", num_segments))
    if isinstance(offsets, np.ndarray):
        graph.check_offsets(offsets, x.shape[0])
    if offsets is not None:
        index = index_from_offsets(XP, gathered(jnp.asarray(offsets)).astype(int), x.shape[0])
    elif isinstance(index, np.ndarray) and index.size and (count is None or count > largest_int()):
        graph.check_in_range("index", int(index.min()), int(index.max()), count)
        index, count = np.unique(index, return_inverse=True)[1], x.shape[0]  # before int32 could wrap it
    is_sparse = count is None or (
        not jax.export.is_symbolic_dim(x.shape[0]) and graph.is_sparse_numbering(count, x.shape[0])
    )
    index = _in_range("index", index, count)
    if count is None or is_sparse:
        index = index if count is None or count > largest_int() else jnp.where(index < count, index, -1)
        index, count = renumbered(XP, gathered(index)), x.shape[0]
    return run(SegmentSoftmax(SegmentOptions(count)), {"x": jnp.asarray(x), "index": index})[0]


@standard_promotion()
def graph_attention(
    scores: ArrayLike,
    values: ArrayLike,
    edges: ArrayLike,
    *,
    num_targets: int | None = None,
    dropout_p: float = 0.0,
    seed: Seed | None = None,
    training: bool = True,
) -> jax.Array:
    """Each target's sum of its sources' values, weighted by `dropout(segment_softmax(scores, edges[1]))`.

    On one CPU device it never holds a row of values for each edge. Edges may repeat, and a target with none
    gives zeros. An edge that is out of range is a `ValueError`; if it is traced, it is ignored.

    Args:
        scores: `(E, H)`.
        values: `(sources, H, C)`. The result is `(num_targets, H, C)`, of their type.
        edges: `(2, E)` integers: the sources, and then the targets.
        num_targets: By default, the number of sources. It is static.
        dropout_p: The chance to drop a weight. `seed` and `training` are `dropout`'s.
    """
    scores, values, edges = given("scores", scores), given("values", values), on_host(given("edges", edges))
    settings = (
        static("num_targets", num_targets),
        static("dropout_p", dropout_p),
        static("training", training),
    )
    count, p = graph.check_graph_attention(info(scores), info(values), info(edges), *settings)
    sources, targets = (
        _in_range("edges[0]", edges[0], values.shape[0]),
        _in_range("edges[1]", edges[1], count),
    )
    # An edge with a bad source must not share in its target's softmax.
    targets = jnp.where(good_edges(sources, targets, values.shape[0], count), targets, -1)
    x = jnp.asarray(scores).astype(compute_type(promoted_type(info(scores).dtype, info(values).dtype)))
    weights = run(SegmentSoftmax(graph.softmax_for_sums(count, values.shape)), {"x": x, "index": targets})[0]
    weights = dropout(weights.astype(compute_type(info(values).dtype)), p, seed=seed)
    operands = {"values": jnp.asarray(values), "weights": weights, "sources": sources, "targets": targets}
    return run(EdgeSum(EdgeOptions(count)), operands)[0]
