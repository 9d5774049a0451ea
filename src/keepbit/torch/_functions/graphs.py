"""Softmax within segments, and graph attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.scalars import check_live_probability
from keepbit._operators import graph
from keepbit._operators.graph import EdgeOptions
from keepbit.torch._arguments.indices import checked
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import check_tensor, check_whole_tensors, info, optional_info
from keepbit.torch._functions.dropout import draw_for, drop
from keepbit.torch._functions.observers import adjusted, count_modes
from keepbit.torch._runtime.launch import Launcher, Layouts, must_pack, prepare
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator


class _Softmax(Operator):
    def prepare(self, options: Any, device: torch.device, layouts: Layouts) -> Launcher:
        """It writes over the copy of an operand that is not contiguous, so that costs no memory."""
        return prepare(self.definition, options, device, layouts, must_pack(layouts[self.tensors[0]]))


_SEGMENTS = "Tensor index, SymInt segments"
_EDGES = "Tensor sources, Tensor targets"
_OPTIONS = "SymInt num_targets, float negative_slope"
SEGMENT_SOFTMAX = _Softmax(graph.SEGMENT_SOFTMAX, f"segment_softmax(Tensor x, {_SEGMENTS}) -> Tensor")
_Softmax(
    graph.SEGMENT_SOFTMAX_BACKWARD, f"segment_softmax_backward(Tensor dy, Tensor y, {_SEGMENTS}) -> Tensor"
)
EDGE_SUM = Operator(
    graph.EDGE_SUM,
    f"edge_sum(Tensor values, Tensor weights, {_EDGES}, Tensor? queries, {_OPTIONS}) -> Tensor",
)
EDGE_DOT = Operator(
    graph.EDGE_DOT, f"edge_dot(Tensor values, Tensor queries, {_EDGES}, Tensor? att, {_OPTIONS}) -> Tensor"
)


def _as_traced(given: Any, count: Any) -> Any:
    """`torch.jit.trace` makes a tensor of a size, and keeps for good the int that a check reads from one."""
    return given if isinstance(given, Tensor) and torch.jit.is_tracing() else count


def segment_softmax(
    x: Tensor, index: Tensor | None = None, *, offsets: Tensor | None = None, num_segments: int | None = None
) -> Tensor:
    """Softmax along axis 0, within each segment.

    A -inf is hidden, and a segment with nothing visible gives zeros. A NaN spoils only its own segment and
    column. An index that is out of range is a `ValueError` on the CPU. On CUDA its element gives 0.

    Args:
        x: `(E, ...)`, of a float type.
        index: `(E,)`: each element's segment, in any order.
        offsets: In place of `index`, for segments that lie end to end: where each starts, and then `E`.
        num_segments: Each index must be below it. By default any from 0 up will do, but under a compiler or
            on CUDA the index is then sorted, which is slower.
    """
    check_whole_tensors("x", x, index=index, offsets=offsets)
    count = graph.check_segments(info(x), optional_info(index), optional_info(offsets), num_segments)
    options, index = graph.prepare_segments(XP, x.shape[0], index, offsets, _as_traced(num_segments, count))
    return SEGMENT_SOFTMAX(options, x=x, index=index)[0]


def edge_weights(scores: Tensor, values: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """Only on the CPU have the edges been checked."""
    if not targets.is_cpu:
        targets = graph.good_targets(XP, sources, targets, values.shape[0], count)
    return graph.edge_weights(XP, scores, values, targets, count)


def graph_attention(
    scores: Tensor,
    values: Tensor,
    edges: Tensor,
    *,
    num_targets: int | None = None,
    dropout_p: float = 0.0,
    seed: Seed | None = None,
    training: bool = True,
) -> Tensor:
    """Each target's sum of its sources' values, weighted by `dropout(segment_softmax(scores, edges[1]))`.

    It never holds a row of values for each edge. Edges may repeat, and a target with none gives zeros. An
    edge that is out of range is a `ValueError` on the CPU, and is ignored on CUDA.

    Args:
        scores: `(E, H)`.
        values: `(sources, H, C)`. The result is `(num_targets, H, C)`, of their type.
        edges: `(2, E)` integers: the sources, and then the targets.
        num_targets: By default, the number of sources.
        dropout_p: The chance to drop a weight. `seed` and `training` work as in `dropout`.
    """
    check_tensor("values", values)
    check_tensor("edges", edges)
    check_whole_tensors("scores", scores, values=values, edges=edges)
    count, _ = graph.check_graph_attention(
        info(scores), info(values), info(edges), num_targets, dropout_p, training
    )
    count = _as_traced(num_targets, count)
    sources, targets = checked("edges[0]", edges[0], values.shape[0]), checked("edges[1]", edges[1], count)
    if graph.gains_by_copy(values.stride(), 1):
        values = values.contiguous()
    weights = edge_weights(scores, values, sources, targets, count)
    if count_modes():
        dropout_p, training, seed = adjusted("graph_attention", weights, dropout_p, training, seed)
    draw, seed = draw_for(weights, check_live_probability("dropout_p", dropout_p, training), seed, (), None)
    weights = drop(draw, seed, weights) if draw.p > 0.0 else weights
    return EDGE_SUM(EdgeOptions(count), values=values, weights=weights, sources=sources, targets=targets)[0]
