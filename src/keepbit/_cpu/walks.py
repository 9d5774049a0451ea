"""Following a `Walk`."""

from typing import Any

from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.lanes import divide, minimum


@routine
def offset_of(walk: Any, index: int) -> int:
    offset, axis = 0, walk.rank - 1
    while index != 0:
        index, position = divide(index, walk.shape[axis])
        offset += position * walk.strides[axis]
        axis -= 1
    return offset


@routine
def run_stride(walk: Any) -> int:
    return walk.strides[walk.rank - 1]


@routine
def is_one_run(walk: Any) -> bool:
    return walk.rank == 2 and walk.shape[0] == 1


@routine
def for_each_run(walk: Any, start: int, count: int, visit: Any, context: Any) -> int:
    """Cover `count` indices from `start` with runs along the last axis.

    `visit(context, tally, offset, done, length)` gets the run's offset, the indices before it, and its own.
    It returns the next `tally`, a number of its own that starts at 0.
    """
    last = walk.rank - 1
    width, stride = walk.shape[last], walk.strides[last]
    height, row_stride = walk.shape[last - 1], walk.strides[last - 1]
    row, column = divide(start, width)
    done, tally, rows_left, row_offset = 0, 0, 0, 0
    while done < count:
        if rows_left == 0:
            rows_left, row_offset = height - divide(row, height)[1], offset_of(walk, row * width)
            row += rows_left
        length = minimum(width - column, count - done)
        tally = visit(context, tally, row_offset + column * stride, done, length)
        done, column, rows_left, row_offset = done + length, 0, rows_left - 1, row_offset + row_stride
    return tally
