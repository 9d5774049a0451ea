"""Finding a tile in each array: where it lies if vectors can reach it there, and otherwise in a stage."""

from collections.abc import Callable
from typing import NamedTuple

from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import divide, item_size, minimum, select
from keepbit._cpu.simd.loops import Variable, count_up, if_else
from keepbit._cpu.simd.memory import address, pointer, shifted
from keepbit._cpu.simd.sums import StoredSums, stored_sums
from keepbit._cpu.simd.values import Element, Index, Pointer, as_value
from keepbit._cpu.softmax.plan import SoftmaxPlan, TileAccess
from keepbit._cpu.stages import copy_run, transpose_square
from keepbit._cpu.walks import offset_of

LINES_AHEAD = 4  # across rows, each line starts a new stream, which the processor cannot foresee


class Tile(NamedTuple):
    """A run of rows, and the segment of them that is being worked on."""

    outer: int  # the index over all other axes
    first_row: int
    rows: int
    first_column: int
    columns: int


class Lines(NamedTuple):
    """A tile of one array. An absent array has null lines."""

    first: Pointer
    stride: Index  # in bytes

    def line(self, number: Index) -> Pointer:
        return self.first.shifted(number * self.stride)


@traced
def tiles_of(plan: SoftmaxPlan, chunk: int) -> tuple[int, int]:
    """The start and end of a chunk's tile numbers."""
    first = chunk * plan.tiles_in_chunk
    return first, minimum(first + plan.tiles_in_chunk, plan.tiles)


@traced
def tile_at(plan: SoftmaxPlan, number: int, first_column: int) -> Tile:
    outer, inner = divide(number, plan.tiles_in_axis)
    first_row = inner * plan.tiling.tile_rows
    rows = minimum(plan.tiling.tile_rows, plan.rows - first_row)
    return Tile(
        outer, first_row, rows, first_column, minimum(plan.tiling.segment, plan.length - first_column)
    )


@traced
def row_sums_in(plan: SoftmaxPlan, scratch: int, element: Element) -> StoredSums:
    return stored_sums(scratch + plan.buffers.row_sum, scratch + plan.buffers.row_sum_errors, element)


@routine
def tile_offset(access: TileAccess, tile: Tile) -> int:
    inside = tile.first_row * access.row_stride + tile.first_column * access.column_stride
    return offset_of(access.walk, tile.outer) + inside


@traced
def _extent(plan: SoftmaxPlan, tile: Tile) -> tuple[int, int]:
    """The number of lines, and the length of each."""
    return select(plan.across, tile.columns, tile.rows), select(plan.across, tile.rows, tile.columns)


@traced
def _is_direct(plan: SoftmaxPlan, access: TileAccess, tile: Tile, element: Element) -> bool:
    """Whether whole vectors stay inside a line. Along a row, the last vector can step back."""
    step = element.lanes
    return access.direct & select(plan.across, (tile.rows & (step - 1)) == 0, tile.columns >= step)


@traced
def _transpose_rows(
    plan: SoftmaxPlan, rows: Pointer, stage: Pointer, count: int, element: Element, outward: bool
) -> Index:
    """Move most of `count` interleaved rows to the stage, or `outward` from it. Return how many.

    A square runs on into the rows that follow, so the last rows are left out, and what it spills into a
    row is stored before the row itself.
    """
    length, pitch, done = plan.length, plan.tiling.pitch, Variable(as_value(0))
    half = max(element.lanes // 2, 2)
    for is_short in if_else(length <= half):
        size = half if is_short else element.lanes
        last = length - 1 & -size
        reach = size - 1 + (last + size + length - 1) // length  # the rows that one run of squares touches
        for row in count_up(0, count - reach + 1, size):
            for columns_back in count_up(0, last + 1, size):
                column = last - columns_back
                in_rows = rows + (row * length + column), length
                in_stage = stage + (column * pitch + row), pitch
                transpose_square(*((in_rows, in_stage) if outward else (in_stage, in_rows)), size)
            done.value = row + size
    return done.value


@hot_routine
def fetch(
    plan: SoftmaxPlan,
    access: TileAccess,
    array: int,
    tile: Tile,
    element: Element,
    stage: Pointer,
    gather: Callable[..., None],
) -> Lines:
    """The lines to read: in the array, or gathered into `stage`."""
    if array == 0:
        return Lines(pointer(stage, 0), 0)
    source, line_stride = array + tile_offset(access, tile), access.line_stride
    if _is_direct(plan, access, tile, element):
        return Lines(pointer(stage, source), line_stride)
    (lines, count), done = _extent(plan, tile), 0
    if access.interleaved:
        done = _transpose_rows(plan, pointer(stage, source), stage, count, element, False)
    for line in range(lines if line_stride != 0 else 1):
        rest = source + line * line_stride + done * access.lane_stride
        gather(
            stage + (line * plan.tiling.pitch + done),
            rest,
            access.type_code,
            access.lane_stride,
            count - done,
        )
    return Lines(stage, plan.tiling.pitch * item_size(stage) if line_stride != 0 else 0)


@routine
def destination(plan: SoftmaxPlan, out: int, tile: Tile, stage: Pointer, element: Element) -> Lines:
    """The lines to write. `flush` must follow."""
    if _is_direct(plan, plan.out, tile, element):
        return Lines(pointer(element, out + tile_offset(plan.out, tile)), plan.out.line_stride)
    return Lines(stage, plan.tiling.pitch * item_size(element))


@hot_routine
def flush(plan: SoftmaxPlan, out: int, tile: Tile, stage: Pointer, element: Element) -> None:
    access = plan.out
    if _is_direct(plan, access, tile, element):
        return
    first, (lines, count), done = pointer(element, out + tile_offset(access, tile)), _extent(plan, tile), 0
    if access.interleaved:
        done = _transpose_rows(plan, first, stage, count, element, True)
    for line in range(lines):
        rest = shifted(first, line * access.line_stride + done * access.lane_stride)
        copy_run(
            rest,
            access.lane_stride,
            stage + (line * plan.tiling.pitch + done),
            item_size(stage),
            count - done,
        )


@traced
def can_stream(plan: SoftmaxPlan, out: Lines, tile: Tile) -> bool:
    """Whether the output is large, and its rows are whole cache lines."""
    edges = address(out.first) | out.stride | tile.columns * item_size(out.first)
    return plan.streams_out & (edges & CACHE_LINE - 1 == 0)


@routine
def lines_ahead(access: TileAccess, array: int, tile: Tile, rows: int, stage: Pointer) -> Lines:
    """Lines to prefetch, which cover the tile `rows` further on: in the array, even if it is staged."""
    if array == 0:
        return Lines(stage, 0)  # prefetching an unmapped address is slow
    first = pointer(stage, array + tile_offset(access, tile) + rows * access.row_stride)
    return Lines(first, tile.rows * access.line_stride if access.interleaved else access.line_stride)
