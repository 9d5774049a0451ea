"""The plan for masked softmax on the CPU, forward and backward.

A row is one softmax. A tile is a run of rows, cut into segments if they are very long. In a segment, the
vector lanes run either along each row or across the rows; a line is what the lanes run through.
"""

import math
from typing import NamedTuple

from keepbit._cpu.schedule import STREAMING_BYTES, WIDEST_STEP, Schedule, carve, schedule
from keepbit._strides.axes import (
    ITEM_SIZES,
    Strided,
    Walk,
    ceil_div,
    memory_order,
    merge_axes,
    pick,
    round_up,
    strides_of,
    type_code,
    walk,
)

_SHORT_ROW = 16  # below this, lanes along a row would mostly idle
_FEW_ROWS = 16  # and below this, lanes across rows
_TILE = 4096  # elements, so that a tile stays in L1
_TILE_LIMIT = 2**18  # elements of scratch; longer rows are read three times instead
_CHUNK = 2**15


class Operand(NamedTuple):
    type_code: int
    direct: bool  # its lines are contiguous and of the type that the kernel reads
    interleaved: bool  # short rows of that type lie end to end, so squares of them can be transposed
    walk: Walk  # over the axes outside the tile
    row_stride: int
    element_stride: int
    line_stride: int
    lane_stride: int


class Buffers(NamedTuple):
    """Five tiles, one line, and then numbers for each row."""

    logits: int
    x: int
    second: int
    where: int
    out: int
    caps: int
    start: int
    end: int
    top: int
    shift: int
    bias: int
    floor: int
    factor: int
    factor_low: int
    total: int
    total_low: int


class SoftmaxPlan(NamedTuple):
    schedule: Schedule
    buffers: Buffers
    across: bool
    length: int
    segment: int
    rows: int  # along the axis that tiles cut
    tile_rows: int
    tiles: int
    tiles_in_chunk: int
    pitch: int  # elements from one line of scratch to the next
    limited: bool  # by lengths, causal or window
    streams_out: bool
    x: Operand  # backward: y
    second: Operand  # bias; backward: dy
    where: Operand
    lengths: Operand
    query: Operand  # its offset is the row's position on the axis before the last
    out: Operand


def _choose_tiling(
    sizes: tuple[int, ...], strides: tuple[int, ...], length: int, step: int
) -> tuple[bool, int]:
    """Whether lanes run across the rows, and the axis that tiles cut. Axes are in memory order."""
    inner = len(sizes) - 1
    if sizes[inner] >= _FEW_ROWS and abs(strides[inner]) < abs(step):
        return True, inner
    longest = max(range(len(sizes)), key=lambda axis: (min(sizes[axis], WIDEST_STEP), axis))
    if length < _SHORT_ROW:
        return True, longest
    return False, inner if sizes[inner] * length >= _TILE // 8 else longest


def plan_softmax(
    x: Strided,
    out: Strided,
    second: Strided | None,
    where: Strided | None,
    lengths: Strided | None,
    axis: int,
    banded: bool,
    backward: bool,
) -> SoftmaxPlan:
    rank, length = len(x.shape), x.shape[axis]
    query = tuple(int(banded and other == rank - 2) for other in range(rank))
    arrays = (x, second, where, lengths, None, out)
    strides = [*(strides_of(array, rank) for array in arrays[:4]), query, strides_of(out, rank)]
    others = [other for other in memory_order(out.strides) if other != axis]
    sizes, steps = merge_axes(pick(x.shape, others), *(pick(own, others) for own in strides))
    if not sizes:
        sizes, steps = (1,), [(0,)] * len(strides)
    across, cut = _choose_tiling(sizes, steps[-1], length, out.strides[axis])
    outside = [other for other in range(len(sizes)) if other != cut]

    if across:
        wanted = min(max(2 * _TILE // max(length, 1), 2 * WIDEST_STEP), 512)
        tile_rows = round_up(min(max(sizes[cut], 1), wanted), WIDEST_STEP)
        segment = min(length, _TILE_LIMIT // tile_rows)
        # An odd number of cache lines spreads a column over the cache.
        lines, pitch = round_up(segment, 16), tile_rows + 16
    else:
        tile_rows, segment = max(_TILE // length, 1), min(length, _TILE_LIMIT)
        lines, pitch = tile_rows, round_up(segment, 16) + 16
    tiles = math.prod(pick(sizes, outside)) * ceil_div(sizes[cut], tile_rows) if length else 0
    tile_size = max(min(tile_rows, sizes[cut]) * length, 1)
    tiles_in_chunk = max(_CHUNK // tile_size, min(tiles // 64, 8 * _CHUNK // tile_size), 1)

    compute = "float64" if x.dtype == "float64" else "float32"
    # `where` is read as bytes, whatever they are called.
    readable = [
        (x.dtype,),
        (x.dtype if backward else compute,),
        ("bool", "int8", "uint8"),
        (),
        (),
        (x.dtype,),
    ]
    operands = []
    for array, dtypes, own, merged in zip(arrays, readable, strides, steps, strict=True):
        row, element = merged[cut], own[axis]
        line, lane = (element, row) if across else (row, element)
        size = ITEM_SIZES[array.dtype] if array is not None and array.dtype in dtypes else None
        direct, interleaved = (
            lane == size,
            across and segment == length and line == size and lane == length * line,
        )
        operands.append(
            Operand(
                type_code(array), direct, interleaved, walk(sizes, merged, outside), row, element, line, lane
            )
        )

    tile, row_numbers = (lines * pitch + WIDEST_STEP) * ITEM_SIZES[compute], 8 * (tile_rows + WIDEST_STEP)
    tile_sizes = dict.fromkeys(("logits", "x", "second", "out"), tile) | {
        "where": tile // ITEM_SIZES[compute]
    }
    tile_sizes["caps"] = (pitch + WIDEST_STEP) * ITEM_SIZES[compute]
    buffers, own_bytes = carve(Buffers, **dict.fromkeys(Buffers._fields, row_numbers) | tile_sizes)
    return SoftmaxPlan(
        schedule([ceil_div(tiles, tiles_in_chunk)], own_bytes),
        buffers,
        across,
        length,
        segment,
        sizes[cut],
        tile_rows,
        tiles,
        tiles_in_chunk,
        pitch,
        banded or lengths is not None,
        math.prod(x.shape) * ITEM_SIZES[x.dtype] >= STREAMING_BYTES,
        *operands,
    )
