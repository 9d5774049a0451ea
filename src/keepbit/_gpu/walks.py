"""From an element's number to its place. Strides count elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._strides.axes import broadcast_strides, merge_axes, row_major_strides

Strides = tuple[int, ...]

# Kernels index in 32 bits below this, which leaves room for the lanes of a last block that lie past the end.
NARROW_LIMIT = 2**31 - 2**20


class Walk(NamedTuple):
    """Turns a row-major position in `sizes` into an offset. Triton compiles a kernel for each rank."""

    sizes: Shape
    strides: Strides


class RowWalk(NamedTuple):
    """Over a stack of matrices, each of which is a sheet."""

    sheets: Walk
    row_stride: int
    column_stride: int
    unit: tl.constexpr = tl.constexpr(1)  # each row starts at a multiple of this
    vector: tl.constexpr = tl.constexpr(1)  # see `softmax.plan.in_vectors`


class Rows(NamedTuple):
    pointer: tl.tensor
    walk: RowWalk


def is_wide(largest_index: int) -> bool:
    return largest_index >= NARROW_LIMIT


def needs_wide(shape: Shape, operands: Sequence[Strides]) -> bool:
    reaches = (sum((size - 1) * step for size, step in zip(shape, own, strict=True)) for own in operands)
    return is_wide(max(math.prod(shape), *reaches))


def mask_strides(shape: Shape, whole: Shape, rank: int) -> Strides:
    """Of a box of `shape` in the row-major bits of `whole`, once broadcast to `rank` axes."""
    return broadcast_strides(shape, row_major_strides(whole), rank)


def strides_in(rank: int, tensor: Tensor, packed_shape: Shape | None = None) -> Strides:
    """Once broadcast to `rank` axes. For the bytes of a `BitMask` of `packed_shape`, they count bits."""
    if packed_shape is None:
        return broadcast_strides(tensor.shape, tensor.stride(), rank)
    return mask_strides(packed_shape, packed_shape, rank)


def shortest_walk(shape: Shape, strides: Strides) -> Walk:
    sizes, (steps,) = merge_axes(shape, strides)
    # A stride of 0 tells Triton that every offset is aligned.
    return Walk(sizes, steps) if sizes else Walk((1,), (0,))


def common_unit(*numbers: int) -> tl.constexpr:
    """What to tell Triton of numbers that would allow wide loads. By itself it sees only multiples of 16."""
    unit = math.gcd(16, *numbers)
    return tl.constexpr(unit if unit in (4, 8) else 1)


def row_walk(sheets: Walk, row_stride: int, column_stride: int) -> RowWalk:
    return RowWalk(sheets, row_stride, column_stride, common_unit(*sheets.strides, row_stride))


@triton.jit
def in_units(number: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Rounded down, which shows the compiler a multiple of `UNIT`."""
    if UNIT > 1:
        number = number // UNIT * UNIT
    return number


@triton.jit
def offset_of(position: tl.tensor, walk: Walk) -> tl.tensor:
    """The offset of the element that `walk` reaches at `position`."""
    offset = tl.full(position.shape, 0, position.dtype)
    for axis in tl.static_range(len(walk.sizes) - 1, 0, -1):
        offset += position % walk.sizes[axis] * walk.strides[axis]
        position = position // walk.sizes[axis]
    return offset + position * walk.strides[0]


@triton.jit
def offsets(walk: RowWalk, sheet: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    first = in_units(offset_of(sheet, walk.sheets), walk.unit) + row * in_units(walk.row_stride, walk.unit)
    return first + column * walk.column_stride


@triton.jit
def places(rows: Rows, sheet: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return rows.pointer + offsets(rows.walk, sheet, row, column)
