"""Softmax within segments, and graph attention, on JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from keepbit._operators import graph
from keepbit._operators.graph import EdgeOptions
from keepbit.jax._arguments import given, info, on_host, optional_info, static
from keepbit.jax._derivatives import Calls
from keepbit.jax._dropout import dropout
from keepbit.jax._mask import Seed
from keepbit.jax._namespace import XP, standard_promotion
from keepbit.jax._primitive import gathered, run
from keepbit.jax._task import Task


def _whole(name: str, index: Any) -> Any:
    """On the host if it can be, and else not split."""
    index = None if index is None else on_host(given(name, index))
    return gathered(index) if isinstance(index, jax.Array) else index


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
    x, index, offsets = given("x", x), _whole("index", index), _whole("offsets", offsets)
    num_segments = static("num_segments", num_segments)
    count = graph.check_segments(info(x), optional_info(index), optional_info(offsets), num_segments)
    options, index = graph.prepare_segments(XP, x.shape[0], index, offsets, count)
    return run(
        Task(graph.SEGMENT_SOFTMAX, options), {"x": jnp.asarray(x), "index": jnp.asarray(index).astype(int)}
    )[0]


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
        dropout_p: The chance to drop a weight. `seed` and `training` work as in `dropout`.
    """
    scores, values, edges = given("scores", scores), given("values", values), on_host(given("edges", edges))
    settings = (
        static("num_targets", num_targets),
        static("dropout_p", dropout_p),
        static("training", training),
    )
    count, p = graph.check_graph_attention(info(scores), info(values), info(edges), *settings)
    scores, values = jnp.asarray(scores), jnp.asarray(values)
    sources = jnp.asarray(XP.checked("edges[0]", edges[0], values.shape[0])).astype(int)
    targets = jnp.asarray(XP.checked("edges[1]", edges[1], count)).astype(int)
    targets = graph.good_targets(XP, sources, targets, values.shape[0], count)
    weights = dropout(graph.edge_weights(Calls(run), scores, values, targets, count), p, seed=seed)
    operands = {"values": values, "weights": weights, "sources": sources, "targets": targets}
    return run(Task(graph.EDGE_SUM, EdgeOptions(count)), operands)[0]
