"""Finding the blocks of rows that see a tile, so that time goes with what is visible and not with `Q x K`."""

from keepbit._cpu.attention.masks import visible_block
from keepbit._cpu.attention.plan import REACH_ROWS
from keepbit._cpu.attention.scratch import AttentionWork, Block, GroupSpan, Range, reach_lists, row_scratch
from keepbit._cpu.schedule import WIDEST_VECTOR
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.lanes import align_down, align_up, divide, maximum, minimum

_FEWEST_ROWS = 6  # a smaller block wastes more than it skips
# The hidden keys in a row that are worth a new block, and the rows that a diagonal takes to reach them.
_DRIFT = 24


@routine
def note_reach(work: AttentionWork, row_count: int) -> Range:
    """Note the reach of each stretch of the chunk's rows, and return that of all."""
    rows, (starts, ends) = row_scratch(work, Range(0, row_count)), reach_lists(work)
    low, high, stretch = work.plan.keys, 0, 0
    for first in range(0, row_count, REACH_ROWS):
        start, end = work.plan.keys, 0
        for row in range(first, minimum(first + REACH_ROWS, row_count)):
            if rows.start[row] < rows.end[row]:
                start, end = minimum(start, rows.start[row]), maximum(end, rows.end[row])
        starts[stretch], ends[stretch] = start, end
        low, high, stretch = minimum(low, start), maximum(high, end), stretch + 1
    # Masks are read where they lie only if a tile has whole vectors.
    low, high = align_down(low, WIDEST_VECTOR), minimum(align_up(high, WIDEST_VECTOR), work.plan.keys)
    return Range(low, maximum(high - low, 0))


@routine
def _seen_by(work: AttentionWork, row: int, tile: GroupSpan) -> tuple[int, int]:
    rows = row_scratch(work, Range(row, 1))
    return maximum(rows.start[0], tile.first), minimum(rows.end[0], tile.first + tile.size)


@routine
def _first_seeing(work: AttentionWork, row: int, row_count: int, tile: GroupSpan) -> int:
    starts, ends = reach_lists(work)
    while row < row_count:
        stretch, _ = divide(row, REACH_ROWS)
        if ends[stretch] <= tile.first or starts[stretch] >= tile.first + tile.size:
            row = (stretch + 1) * REACH_ROWS
        else:
            start, end = _seen_by(work, row, tile)
            if start < end:
                return row
            row += 1
    return row_count


@routine
def _rows_seeing_alike(work: AttentionWork, first: int, row_count: int, tile: GroupSpan) -> Range:
    """A block works on every key that any of its rows sees.

    So it ends before a row that sees none of the first row's keys, as in the next packed document, or that
    has drifted well away from them, as along a diagonal.
    """
    (low, high), last = _seen_by(work, first, tile), first
    for row in range(first + 1, minimum(first + work.plan.block_rows, row_count)):
        start, end = _seen_by(work, row, tile)
        if start != low or end != high:
            is_apart = maximum(start, low) >= minimum(end, high)
            widens_much = start < end and high - low >= _DRIFT
            if is_apart and (row - first >= _FEWEST_ROWS or widens_much):
                break
            if row - first >= _DRIFT and maximum(start - low, end - high) >= _DRIFT:
                break
        if start < end:
            last = row
    return Range(first, last + 1 - first)


@hot_routine
def next_block(work: AttentionWork, after: Range, row_count: int, tile: GroupSpan) -> Block:
    """The first block past the rows `after` that sees any of the tile. It has no rows if none is left."""
    row = _first_seeing(work, after.first + after.size, row_count, tile)
    while row < row_count:
        block = visible_block(work, _rows_seeing_alike(work, row, row_count, tile), tile)
        if block.keys.size > 0:
            return block
        row = _first_seeing(work, row + block.rows.size, row_count, tile)
    return Block(Range(0, 0), Range(0, 0), 0)
