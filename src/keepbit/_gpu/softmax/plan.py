"""Where softmax's kernels find their rows. Strides count elements."""

import functools
import math
from typing import NamedTuple

import triton.language as tl

from keepbit._contract.arrays import Shape
from keepbit._gpu.walks import RowWalk, Strides, needs_wide, row_walk, shortest_walk
from keepbit._strides.axes import memory_order, merge_axes, pick


class RowPlan(NamedTuple):
    """Softmax's data as `sheets` matrices, each of `rows` evenly spaced rows of `length` elements."""

    sheets: int
    rows: int
    length: int
    walks: tuple[RowWalk, ...]
    across: bool  # whether the first operand's rows lie closer together than its columns
    wide: bool


@functools.lru_cache(maxsize=1024)
def plan_rows(shape: Shape, operands: tuple[Strides, ...], axis: int, banded: bool) -> RowPlan:
    """Under a band, a sheet's rows are the queries, so that a row's number is its query's."""
    others = [other for other in memory_order(operands[0]) if other != axis]
    if banded:
        others.remove(axis - 1)
    sizes, steps = merge_axes(pick(shape, others), *(pick(strides, others) for strides in operands))
    if banded:
        sizes = (*sizes, shape[axis - 1])
        steps = [(*own, strides[axis - 1]) for own, strides in zip(steps, operands, strict=True)]
    elif not sizes:
        sizes, steps = (1,), [(0,)] * len(operands)
    walks = tuple(
        row_walk(shortest_walk(sizes[:-1], own[:-1]), own[-1], strides[axis])
        for own, strides in zip(steps, operands, strict=True)
    )
    across = sizes[-1] > 1 and 0 < walks[0].row_stride < walks[0].column_stride
    return RowPlan(math.prod(sizes[:-1]), sizes[-1], shape[axis], walks, across, needs_wide(shape, operands))


def in_vectors(plan: RowPlan, vector: int) -> RowPlan:
    """For long rows that start or end inside a `vector` of elements, as those of 50,257 do.

    Their tiles begin where that vector does. This marks the operands for which such tiles are aligned.
    """

    def phases(walk: RowWalk) -> tuple[Shape, list[int]]:
        return walk.sheets.sizes, [stride % vector for stride in (*walk.sheets.strides, walk.row_stride)]

    first = plan.walks[0]
    if first.column_stride != 1 or not (plan.length % vector or any(phases(first)[1])):
        return plan
    marked = (
        walk._replace(vector=tl.constexpr(vector))
        if walk.column_stride == 1 and phases(walk) == phases(first)
        else walk
        for walk in plan.walks
    )
    return plan._replace(walks=tuple(marked))
