"""Tiles of rows, which softmax and the choices share. A row is what is summed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._contract.masks import BOUNDS
from keepbit._gpu.floats import kernel_compute_type, store_float
from keepbit._gpu.launch import Launch, index_type, program_index
from keepbit._gpu.softmax.plan import RowPlan, in_vectors, plan_rows
from keepbit._gpu.walks import Rows, common_unit, in_units, offsets, places, strides_in
from keepbit._strides.axes import row_major_strides

# Elements of a tile: the fewest worth a program, those of one step along long rows, and the most that the
# registers hold of a type below float64.
SMALL_TILE, STEP_TILE, FULL_TILE = 2048, 4096, 16384
WARP_ELEMENTS, MOST_WARPS = 512, 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for, beside its arguments' types."""

    rows: int  # of a tile
    columns: int
    whole: bool  # whether a tile holds its rows from end to end
    unit: int  # a row's length is a multiple of this
    index: tl.dtype
    compute: tl.dtype
    packed: bool  # whether `where` is a `BitMask`
    step: float  # `split_temperature`'s
    log: bool
    banded: bool


class TileSpan(NamedTuple):
    """A program's rows, and the columns from `start` up to `stop` that each may see."""

    sheet: tl.tensor
    row: tl.tensor
    is_row: tl.tensor
    lanes: tl.tensor  # counts a tile's columns from 0
    lead: tl.tensor  # by how many columns the first tile begins before its row
    length: tl.tensor
    start: tl.tensor
    stop: tl.tensor


def _choose_tile(plan: RowPlan, capacity: int) -> Tile:
    """Hold whole rows where the registers have the `capacity`, and otherwise step along them."""
    rows, columns = triton.next_power_of_2(plan.rows), triton.next_power_of_2(max(plan.length, 1))
    # Where the rows lie side by side, it takes many to fill a cache line.
    fewest_rows = min(rows, 32) if plan.across else 1
    if fewest_rows * columns > capacity:
        columns = STEP_TILE // fewest_rows
    rows = min(rows, max(fewest_rows, SMALL_TILE // columns))
    return Tile(rows, columns, warps=min(max(rows * columns // WARP_ELEMENTS, 1), MOST_WARPS))


def launch_rows(
    kernel: Any,
    tensors: dict[str, Tensor | None],
    axis: int,
    capacity: int = FULL_TILE,
    where_shape: Shape | None = None,
    by_row: dict[str, Tensor | None] | None = None,
    *,
    step: float,
    log: bool = False,
    banded: bool = False,
    **arguments: Any,
) -> Iterator[Launch]:
    """Run `kernel` on the rows along `axis` of the first of `tensors`, to which the others broadcast.

    Those `by_row` are contiguous, and hold a few numbers for each row of the last axis, as their columns.
    """
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    data = next(iter(given.values()))
    rows = data.shape[:axis] + data.shape[axis + 1 :]
    if rows.numel() == 0 or (data.numel() == 0 and by_row is None):
        return
    strides = [
        strides_in(data.ndim, each, where_shape if name == "where" else None) for name, each in given.items()
    ]
    for name, numbers in (by_row or {}).items():
        if numbers is not None:
            given[name] = numbers
            strides.append(row_major_strides((*rows, numbers.numel() // rows.numel())))
    plan = plan_rows(tuple(data.shape), tuple(strides), axis, banded)
    tile = _choose_tile(plan, STEP_TILE if data.dtype == torch.float64 or plan.across else capacity)
    skips = banded or any(name in given for name in BOUNDS)
    if tile.rows == 1 and tile.columns < plan.length and not skips:
        plan = in_vectors(plan, 16 // data.itemsize)
    operands = {name: Rows(given[name], walk) for name, walk in zip(given, plan.walks, strict=True)}
    whole, unit = tile.columns >= plan.length, common_unit(plan.length).value
    types = index_type(plan.wide), kernel_compute_type(data.dtype)
    form = Form(tile.rows, tile.columns, whole, unit, *types, where_shape is not None, step, log, banded)
    arguments |= {**tensors, **(by_row or {}), **operands, "row_count": plan.rows, "length": plan.length}
    programs = plan.sheets * triton.cdiv(plan.rows, tile.rows)
    yield Launch(kernel, programs, **arguments, FORM=form, num_warps=tile.warps)


@triton.jit
def _count_up(COUNT: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    # Claiming no more than 16 bytes of data in a row gives a bool mask the data's layout among the threads.
    # Otherwise the mask's layout wins, and each result crosses shared memory.
    VECTOR: tl.constexpr = min(COUNT, 128 // STORED.primitive_bitwidth)
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, COUNT), VECTOR), VECTOR)


@triton.jit
def open_span(
    first_program: tl.tensor, x: Rows, row_count: tl.tensor, length: tl.tensor, FORM: tl.constexpr
) -> TileSpan:
    """This program's whole rows."""
    STORED: tl.constexpr = x.pointer.dtype.element_ty
    program = program_index(first_program, FORM.index)
    tiles = (row_count - 1) // FORM.rows + 1  # a count just below 2**31 arrives in 32 bits
    row = program % tiles * FORM.rows + _count_up(FORM.rows, STORED)[:, None]
    sheet, lanes = program // tiles, _count_up(FORM.columns, STORED).to(FORM.index)[None, :]
    lead, length, is_row = tl.full((), 0, FORM.index), in_units(length, FORM.unit), row < row_count
    if x.walk.vector > 1:  # the tile has one row
        lead = tl.sum(offsets(x.walk, sheet, row, 0)) % x.walk.vector
    start = tl.zeros_like(row)
    return TileSpan(sheet, row, is_row, lanes, lead, length, start, tl.where(is_row, start + length, 0))


@triton.jit
def columns_at(span: TileSpan, first: tl.tensor) -> tl.tensor:
    """Of the tile that begins `first` columns after the first tile does."""
    return first - span.lead + span.lanes


@triton.jit
def in_rows(span: TileSpan, first: tl.tensor) -> tl.tensor:
    column = columns_at(span, first)
    return span.is_row & (column >= 0) & (column < span.length)


@triton.jit
def _tile_places(rows: Rows, span: TileSpan, first: tl.tensor) -> tl.tuple:
    """And whether they can be read or written as vectors with no mask, which would split those up."""
    if rows.walk.vector == 1:
        pointers = (
            places(rows, span.sheet, span.row, first - span.lead) + span.lanes * rows.walk.column_stride
        )
        is_full = False
    else:
        offset = in_units(tl.sum(offsets(rows.walk, span.sheet, span.row, first)), rows.walk.vector)
        pointers = rows.pointer + offset + span.lanes
        is_full = (first >= span.lead) & (first - span.lead + span.lanes.shape[1] <= span.length)
    return pointers, is_full


@triton.jit
def load_tile(rows: Rows, span: TileSpan, first: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """Lanes out of bounds hold anything."""
    pointers, is_full = _tile_places(rows, span, first)
    return tl.load(pointers) if is_full else tl.load(pointers, mask=in_bounds)


@triton.jit
def store_tile(rows: Rows, span: TileSpan, first: tl.tensor, values: tl.tensor) -> None:
    pointers, is_full = _tile_places(rows, span, first)
    if is_full:
        store_float(pointers, values, None)
    else:
        store_float(pointers, values, in_rows(span, first))
