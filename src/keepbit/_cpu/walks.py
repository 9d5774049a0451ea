"""Following a `Walk`, a run at a time:

run = first_run(walk, start, count)
while run.length > 0:
    ...
    run = next_run(walk, run)
"""

from typing import NamedTuple

from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import divide, minimum
from keepbit._strides.axes import Walk


class Run(NamedTuple):
    """Indices that lie along a walk's last axis."""

    offset: int
    stride: int
    length: int
    done: int  # the indices before it
    # The rest is for `next_run`. A sheet is the walk's last two axes.
    total: int
    width: int
    row: int
    row_offset: int
    row_stride: int
    sheet_end: int  # the row that starts the next sheet


@routine
def offset_of(walk: Walk, index: int) -> int:
    offset, axis = 0, walk.rank - 1
    while index != 0:
        index, position = divide(index, walk.shape[axis])
        offset += position * walk.strides[axis]
        axis -= 1
    return offset


@traced
def is_one_run(walk: Walk) -> bool:
    return (walk.rank == 2) & (walk.shape[0] == 1)


@routine
def first_run(walk: Walk, start: int, count: int) -> Run:
    """The first of the runs that cover `count` indices from `start`."""
    last = walk.rank - 1
    width, height, stride = walk.shape[last], walk.shape[last - 1], walk.strides[last]
    row, column = divide(start, width)
    row_offset = offset_of(walk, start - column)
    return Run(
        offset=row_offset + column * stride,
        stride=stride,
        length=minimum(width - column, count),
        done=0,
        total=count,
        width=width,
        row=row,
        row_offset=row_offset,
        row_stride=walk.strides[last - 1],
        sheet_end=(row // height + 1) * height,
    )


@routine
def next_run(walk: Walk, run: Run) -> Run:
    """After the last run comes one of length 0."""
    done, row = run.done + run.length, run.row + 1
    offset, sheet_end = run.row_offset + run.row_stride, run.sheet_end
    if row == sheet_end and done < run.total:
        offset, sheet_end = offset_of(walk, row * run.width), row + walk.shape[walk.rank - 2]
    length = minimum(run.width, run.total - done)
    return Run(offset, run.stride, length, done, run.total, run.width, row, offset, run.row_stride, sheet_end)
