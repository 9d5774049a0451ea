"""Softmax within segments, and graph attention."""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract import graph
from keepbit._contract.arrays import compute_type, promoted_type
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._formulas.graph import good_edges, index_from_offsets, renumbered
from keepbit.torch._arguments.indices import checked, is_on_host
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import (
    DTYPES,
    check_tensor,
    check_whole_tensors,
    info,
    optional_info,
    type_name,
)
from keepbit.torch._functions.dropout import dropout, dropout_add
from keepbit.torch._functions.namesakes import left_to_pytorch
from keepbit.torch._functions.observers import announce
from keepbit.torch._operators.graph import EDGE_SUM, SEGMENT_SOFTMAX
from keepbit.torch._runtime.namespace import XP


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
    if index is None:
        assert offsets is not None
        index = index_from_offsets(XP, checked("offsets", offsets, x.shape[0], "offsets"), x.shape[0])
    else:
        index, count = checked("index", index, count), _as_traced(num_segments, count)
        if is_on_host(index):
            count = (int(index.max()) + 1 if index.numel() else 0) if count is None else count
            count = None if graph.is_sparse_numbering(count, x.shape[0]) else count
    if count is None:
        index, count = renumbered(XP, index.contiguous()), x.shape[0]
    return SEGMENT_SOFTMAX(SegmentOptions(count), x=x, index=index)[0]


def edge_weights(scores: Tensor, values: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """The softmax of each target's scores, in the compute type of `values`. The edges are checked."""
    if not targets.is_cpu:  # An edge with a bad source must not share in its target's softmax.
        targets = torch.where(good_edges(sources, targets, values.shape[0], count), targets, -1)
    x = scores.to(DTYPES[compute_type(promoted_type(type_name(scores), type_name(values)))])
    options = graph.softmax_for_sums(count, values.shape)
    return SEGMENT_SOFTMAX(options, x=x, index=targets)[0].to(XP.compute_type(values))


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
        dropout_p: The chance to drop a weight. `seed` and `training` are `dropout`'s.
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
    announce("graph_attention")
    if left_to_pytorch("scores", weights) is None:
        weights = dropout(weights, dropout_p, training, seed=seed)
    else:  # `dropout` would leave these to PyTorch, or refuse the seed
        weights = dropout_add(weights, weights.new_zeros(()), dropout_p, training, seed=seed)
    return EDGE_SUM(EdgeOptions(count), values=values, weights=weights, sources=sources, targets=targets)[0]
