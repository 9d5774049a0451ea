"""The routines on graphs."""

import math

from keepbit._contract.arrays import compute_type
from keepbit._cpu.graph.plan import (
    EdgeCall,
    Graph,
    RowStrides,
    SegmentCall,
    plan_edge_dot,
    plan_edge_sum,
    plan_segments,
)
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._operators.graph import EdgeOptions, SegmentOptions
from keepbit._strides.axes import ITEM_SIZES, Strided

SEGMENTS = Routine("graph.segments", "segment_softmax", plan_segments, SegmentCall)
EDGE_SUM = Routine("graph.edge_sum", "edge_sum", plan_edge_sum, EdgeCall)
EDGE_DOT = Routine("graph.edge_dot", "edge_dot", plan_edge_dot, EdgeCall)
ROUTINES = (SEGMENTS, EDGE_SUM, EDGE_DOT)


def _is_wide(index: Strided) -> bool:
    if index.dtype not in ("int32", "int64"):
        raise TypeError(f"an index has type {index.dtype}; the kernels take int32 or int64")
    return index.dtype == "int64"


def segment_softmax(
    options: SegmentOptions, threads: int, index: Strided, out: Strided, **data: Strided
) -> Launch:
    """Backward, if there is a `dy`."""
    sizes = (0, 0, 0) if 0 in out.shape else (out.shape[0], math.prod(out.shape[1:]), options.segments)
    item_size = ITEM_SIZES[compute_type(out.dtype)]
    return Launch(
        make_program(SEGMENTS, out.dtype, *sizes, _is_wide(index), *index.strides, item_size, "dy" in data),
        SegmentCall(),
    )


segment_softmax_backward = segment_softmax


def _graph(
    options: EdgeOptions, values: Strided, sources: Strided, targets: Strided, **others: Strided
) -> Graph:
    """One with no edges and no nodes, if the result is empty."""
    sizes = sources.shape[0], values.shape[0], options.num_targets, *values.shape[1:]
    rows, lane_axis = (values, others.get("queries", values)), 1 if values.shape[2] == 1 else 2
    return Graph._make(
        (
            *(0 if 0 in others["out"].shape else size for size in sizes),
            _is_wide(sources),
            _is_wide(targets),
            *sources.strides,
            *targets.strides,
            *(RowStrides(*each.strides) for each in rows),
            all(each.strides[lane_axis] == ITEM_SIZES[each.dtype] for each in rows),
        )
    )


def edge_sum(options: EdgeOptions, threads: int, **arrays: Strided) -> Launch:
    dtype = arrays["values"].dtype
    program = make_program(
        EDGE_SUM, dtype, _graph(options, **arrays), ITEM_SIZES[compute_type(dtype)], threads
    )
    return Launch(program, EdgeCall(options.negative_slope))


def edge_dot(options: EdgeOptions, threads: int, **arrays: Strided) -> Launch:
    program = make_program(EDGE_DOT, arrays["values"].dtype, _graph(options, **arrays))
    return Launch(program, EdgeCall(options.negative_slope))
