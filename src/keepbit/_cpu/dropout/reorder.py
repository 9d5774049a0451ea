"""Plans that bring a mask's bits from logical order into the order of the output's memory."""

import functools
import math
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._strides.axes import Walk, ceil_div, merge_axes, round_up, row_major_strides, walk
from keepbit._strides.tracing import minimum

PIECE = 56  # the bits that one unaligned load is sure to hold
_FEWEST_TILE_ROWS = 16  # with fewer, tiles would be mostly padding


class Transposition(NamedTuple):
    """Tiles of 32 x 32 bits. A row is contiguous in the logical mask, and a column in memory order."""

    rows: int
    columns: int
    row_stride: int  # bits, in the logical mask
    column_stride: int  # bits, in the transposed mask
    tiles: int
    source: Walk  # from a matrix's number to its first bit
    target: Walk
    offset: int  # of the transposed mask in the shared scratch
    size: int


class Interleaving(NamedTuple):
    """Too few rows for tiles, such as the 3 channels of an image whose channels are last."""

    rows: int
    row_stride: int  # bits, in the logical mask
    columns: Walk  # from a column's number to its first bit
    step: int  # the columns that are moved at once
    spread: tuple[int, ...]  # for any `step` bits, those bits set `rows` apart


NO_WALK = walk((), ())
NO_TRANSPOSITION = Transposition(0, 0, 0, 0, 0, NO_WALK, NO_WALK, 0, 0)
NO_INTERLEAVING = Interleaving(0, 0, NO_WALK, 0, ())


def plan_transposition(
    shape: Shape, bit_strides: tuple[int, ...], order: list[int], offset: int
) -> tuple[Transposition, tuple[int, ...]]:
    """Plan the middle pass if it pays, and return the strides of the bits that the last pass reads."""
    axes = [axis for axis in order if bit_strides[axis] != 0]
    sizes, (strides,) = merge_axes([shape[axis] for axis in axes], [bit_strides[axis] for axis in axes])
    if len(sizes) < 2 or strides[-1] == 1:
        return NO_TRANSPOSITION, bit_strides
    column_axis = strides.index(1)
    rows, columns = sizes[-1], sizes[column_axis]
    if rows < _FEWEST_TILE_ROWS or columns < 4:
        return NO_TRANSPOSITION, bit_strides
    # Padding gives each tile whole words of its own to write.
    padded = (*sizes[:-1], round_up(rows, 32))
    targets = row_major_strides(padded)
    others = [axis for axis in range(len(sizes) - 1) if axis != column_axis]
    tiles = math.prod(sizes[axis] for axis in others) * ceil_div(rows, 32) * ceil_div(columns, 32)
    moved, stride = list(bit_strides), 1
    for axis in reversed(axes):
        moved[axis] = stride
        stride *= shape[axis]
        if stride == rows:
            stride = padded[-1]
    source, target = walk(sizes, strides, others), walk(sizes, targets, others)
    size = math.prod(padded) // 8
    plan = Transposition(
        rows, columns, strides[-1], targets[column_axis], tiles, source, target, offset, size
    )
    return plan, tuple(moved)


@functools.cache
def _spread(step: int, rows: int) -> tuple[int, ...]:
    return tuple(sum((bits >> bit & 1) << bit * rows for bit in range(step)) for bits in range(2**step))


def plan_interleaving(keep: Walk) -> Interleaving:
    """`keep` leads from an element of the output to its bit."""
    rows = keep.shape[-1]
    if rows >= _FEWEST_TILE_ROWS or keep.strides[-2] != 1:
        return NO_INTERLEAVING
    step = minimum(8, PIECE // rows)
    columns = walk(keep.shape[:-1], keep.strides[:-1])
    return Interleaving(rows, keep.strides[-1], columns, step, _spread(int(step), int(rows)))
