"""The plan for masked softmax on the CPU, forward and backward.

A row is one softmax, and its elements are its columns. A tile is a run of rows, cut into segments if they are
very long. The vector lanes run either along each row or across the rows; a line is what they run through.
An array whose lines are not contiguous, or not of the kernel's type, goes through a stage in scratch.
"""

import math
from typing import NamedTuple

from keepbit._contract.arrays import compute_type
from keepbit._cpu.schedule import STREAMING_BYTES, WIDEST_STEP, WIDEST_VECTOR, Schedule, carve, schedule
from keepbit._strides.axes import (
    ITEM_SIZES,
    Strided,
    Walk,
    broadcast_strides,
    ceil_div,
    memory_order,
    merge_axes,
    pick,
    round_up,
    row_major_strides,
    strides_of,
    type_code,
    walk,
)
from keepbit._strides.tracing import maximum, minimum

ROWS_FOR_CEILINGS = 3  # this many rows that share a `where` repay turning it into ceilings
SHORT_ROW = 2048  # the most columns with which two rows of logits stay in L1

_ROWS_ACROSS = 2 * WIDEST_STEP  # in a tile; with more, the lines that are prefetched would not fit L1
_MOST_ROWS_ALONG = 256  # so that the numbers for each row stay small beside the logits
_TURN_BYTES = 2048  # if streamed: enough to repay starting a sweep, and few enough for the store buffer
# These count elements.
_TILE = 4096  # stays in L1
_GROUP = _TILE // 4  # two groups of rows are in scratch at once, and share L1 with what is prefetched
_TILE_LIMIT = 2**18  # of scratch; longer rows come in segments
_PREFETCH = 1024
_CHUNK = 2**15


class TileAccess(NamedTuple):
    """How to find a tile in one array. Strides are in bytes."""

    type_code: int
    direct: bool  # its lines are contiguous and of the type that the kernel reads
    interleaved: bool  # short rows of that type lie end to end, so squares of them can be transposed
    walk: Walk  # over the axes outside the tile
    row_stride: int
    column_stride: int
    line_stride: int  # the same two again, in the order that the lanes give them
    lane_stride: int


class Tiling(NamedTuple):
    tile_rows: int
    segment: int  # the columns of a tile
    pitch: int  # elements from one line of scratch to the next
    stage_lines: int
    logit_lines: int
    rows_ahead: int  # how far prefetching runs ahead of the exponentials
    # Powers of 2, for `pipeline_sweeps`.
    group_rows: int = 0
    turn_rows: int = 0


class Buffers(NamedTuple):
    """Offsets into a thread's scratch."""

    logits: int
    ceilings: int
    # Stages.
    x: int
    bias: int
    where: int
    out: int
    # A number for each row.
    start: int
    end: int
    row_max: int
    row_sum: int
    row_sum_errors: int
    shift: int
    exponent_bias: int
    floor: int
    normalizer_high: int
    normalizer_low: int
    # And for `_cpu/choice`.
    position: int
    picked: int
    moment: int
    moment_errors: int


class SoftmaxPlan(NamedTuple):
    """Backward finds `y` in the place of `x`, and `dy` in that of `bias`."""

    schedule: Schedule
    buffers: Buffers
    tiling: Tiling
    across: bool
    length: int  # the columns of a row
    rows: int  # along the axis that tiles cut
    tiles: int
    tiles_in_axis: int
    tiles_in_chunk: int
    limited: bool  # by lengths, starts, causal or window
    streams_out: bool
    x: TileAccess
    bias: TileAccess
    where: TileAccess
    out: TileAccess
    lengths: TileAccess
    starts: TileAccess
    query: TileAccess  # its offset is the row's position on the axis before the last
    row_number: TileAccess  # and this one's is its place among all rows, if the plan is for choosing


def _choose_direction(
    sizes: tuple[int, ...], strides: tuple[int, ...], length: int, column_stride: int, may_cross: bool
) -> tuple[bool, int]:
    """Whether lanes run across the rows, and the axis that tiles cut. Axes are in memory order.

    With fewer columns than a vector has, or fewer rows across, lanes would idle.
    """
    inner = len(sizes) - 1
    if may_cross and sizes[inner] >= WIDEST_VECTOR and abs(strides[inner]) < abs(column_stride):
        return True, inner
    longest = max(range(len(sizes)), key=lambda axis: (minimum(sizes[axis], WIDEST_STEP), axis))
    if may_cross and length < WIDEST_VECTOR:
        return True, longest
    return False, inner if sizes[inner] * length >= _TILE // 8 else longest


def _tile_across(rows: int, length: int) -> Tiling:
    tile_rows = round_up(minimum(maximum(rows, 1), _ROWS_ACROSS), WIDEST_STEP)
    segment = minimum(length, _TILE_LIMIT // tile_rows)
    pitch = tile_rows + WIDEST_VECTOR  # the padding spreads a row over the cache's sets
    return Tiling(tile_rows, segment, pitch, round_up(segment, WIDEST_VECTOR), segment, rows_ahead=tile_rows)


def _tile_along(rows: int, length: int, group: int, turn: int, must_fit_cache: bool) -> Tiling:
    """Where only two groups of logits are kept, a tile can be as large as a chunk. Sizes count elements."""
    size = _TILE if must_fit_cache or length > SHORT_ROW else _CHUNK
    tile_rows, segment = (
        maximum(minimum(size // length, rows, _MOST_ROWS_ALONG), 1),
        minimum(length, _TILE_LIMIT),
    )

    def rows_within(elements: int) -> int:
        return 1 << maximum(minimum(elements // length, WIDEST_VECTOR, tile_rows), 1).bit_length() - 1

    group_rows = rows_within(group)
    return Tiling(
        tile_rows,
        segment,
        pitch=round_up(segment, WIDEST_VECTOR) + WIDEST_VECTOR,
        stage_lines=tile_rows,
        logit_lines=minimum(2 * group_rows, tile_rows),
        rows_ahead=minimum(group_rows + _PREFETCH // length, tile_rows),
        group_rows=group_rows,
        turn_rows=rows_within(minimum(turn, group)),
    )


def _carve_scratch(
    tiling: Tiling, stages: dict[str, str], logit_type: str | None, choosing: bool
) -> tuple[Buffers, int]:
    """`stages` has the type of each array that needs one. Backward has no logits, and keeps only sums."""

    def size_of(lines: int, dtype: str) -> int:
        return (lines * tiling.pitch + WIDEST_STEP) * ITEM_SIZES[dtype]

    sizes, entries = dict.fromkeys(Buffers._fields, 0), tiling.tile_rows + WIDEST_VECTOR
    sizes |= {name: size_of(tiling.stage_lines, dtype) for name, dtype in stages.items()}
    sizes |= dict.fromkeys(("row_sum", "row_sum_errors"), 8 * entries)
    if logit_type:
        numbers = "row_max", "shift", "exponent_bias", "floor", "normalizer_high", "normalizer_low"
        sizes |= dict.fromkeys(numbers, ITEM_SIZES[logit_type] * entries)
        sizes |= dict.fromkeys(("start", "end"), 8 * entries)
        sizes["logits"] = size_of(tiling.logit_lines, logit_type)
        sizes["ceilings"] = size_of(1, logit_type) if tiling.tile_rows >= ROWS_FOR_CEILINGS else 0
    if choosing:
        sizes |= dict.fromkeys(("position", "picked", "moment", "moment_errors"), 8 * entries)
    return carve(Buffers, **sizes)


def plan_softmax(
    x: Strided,
    out: Strided,
    bias: Strided | None,
    where: Strided | None,
    lengths: Strided | None,
    starts: Strided | None,
    axis: int,
    banded: bool,
    backward: bool,
    choosing: bool = False,
    log: bool = False,
) -> SoftmaxPlan:
    """A plan for `choosing` among the last axis runs along the rows, and visits empty ones too."""
    rank, length = len(x.shape), x.shape[axis]
    compute = compute_type(x.dtype)
    if where and ITEM_SIZES[where.dtype] == 1:
        where = where._replace(dtype="bool")  # bytes are read alike, whatever they are called
    arrays = {"x": x, "bias": bias, "where": where, "out": out, "lengths": lengths, "starts": starts}
    kernel_types = {"x": x.dtype, "bias": x.dtype if backward else compute, "where": "bool", "out": x.dtype}

    strides = {name: strides_of(array, rank) for name, array in arrays.items()}
    strides["query"] = tuple(int(banded and other == rank - 2) for other in range(rank))
    numbering = broadcast_strides(x.shape, (*row_major_strides(x.shape[:-1]), 0), rank)
    strides["row_number"] = numbering if choosing else (0,) * rank
    others = [other for other in memory_order(out.strides) if other != axis]
    sizes, merged = merge_axes(pick(x.shape, others), *(pick(own, others) for own in strides.values()))
    sizes, row_strides = sizes or (1,), {name: own or (0,) for name, own in zip(strides, merged, strict=True)}
    across, cut = _choose_direction(sizes, row_strides["out"], length, out.strides[axis], not choosing)
    rows, outside = sizes[cut], [other for other in range(len(sizes)) if other != cut]

    def access(name: str) -> TileAccess:
        array, row, column = arrays.get(name), row_strides[name][cut], strides[name][axis]
        line, lane = (column, row) if across else (row, column)
        size = ITEM_SIZES[array.dtype] if array and array.dtype == kernel_types.get(name) else None
        interleaved = (
            across and length * _ROWS_ACROSS <= _TILE_LIMIT and line == size and lane == length * line
        )
        outer = walk(sizes, row_strides[name], outside)
        return TileAccess(type_code(array), lane == size, interleaved, outer, row, column, line, lane)

    accesses = {name: access(name) for name in strides}
    fills_vectors = rows % WIDEST_VECTOR == 0 if across else not 0 < length % _TILE_LIMIT < WIDEST_VECTOR
    stages = {
        name: dtype
        for name, dtype in kernel_types.items()
        if arrays[name] and not (accesses[name].direct and fills_vectors)
    }
    item_size, limited = ITEM_SIZES[x.dtype], banded or lengths is not None or starts is not None
    streams_out = math.prod(x.shape) * item_size >= STREAMING_BYTES and accesses["out"].direct and not across
    if across:
        tiling = _tile_across(rows, length)
    else:
        # Skipped columns leave room in L1, and logarithms make a group dearer to prepare.
        group = 2 * _GROUP if limited or log or choosing else _GROUP
        turn = _TURN_BYTES // item_size if streams_out else _GROUP
        tiling = _tile_along(rows, maximum(length, 1), group, turn, must_fit_cache=backward or bool(stages))
    buffers, own_bytes = _carve_scratch(tiling, stages, None if backward else compute, choosing)

    tiles_in_axis = ceil_div(rows, tiling.tile_rows)
    tiles = math.prod(pick(sizes, outside)) * tiles_in_axis if length or choosing else 0
    tile_size = maximum(minimum(tiling.tile_rows, rows) * length, 1)
    tiles_in_chunk = maximum(_CHUNK // tile_size, minimum(tiles // 64, 8 * _CHUNK // tile_size), 1)
    return SoftmaxPlan(
        schedule=schedule([ceil_div(tiles, tiles_in_chunk)], own_bytes),
        buffers=buffers,
        tiling=tiling,
        across=across,
        length=length,
        rows=rows,
        tiles=tiles,
        tiles_in_axis=tiles_in_axis,
        tiles_in_chunk=tiles_in_chunk,
        limited=limited,
        streams_out=streams_out,
        **accesses,
    )
