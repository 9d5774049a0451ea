"""Which of a tile's keys a block's rows can see. Keys that none can see are skipped."""

from collections.abc import Callable
from typing import NamedTuple

from keepbit._cpu.attention.records import Layout
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    Block,
    BlockScratch,
    GroupSpan,
    Range,
    RowScratch,
    block_scratch,
    row_scratch,
)
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.matrices import Matrix, row_of
from keepbit._cpu.products import panel_width
from keepbit._cpu.schedule import WIDEST_VECTOR
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import (
    align_down,
    align_up,
    any_lane,
    clamp,
    item_size,
    lanes,
    maximum,
    minimum,
    select,
    splat,
)
from keepbit._cpu.simd.memory import address, fill_bytes, load_like, pointer
from keepbit._cpu.simd.values import Pointer
from keepbit._cpu.stages import gather_flags, gather_floats, is_flag_type, is_float_type


class Visible(NamedTuple):
    """The keys of a block that the band, `starts` and `lengths` leave to one row."""

    start: int
    end: int


class RowMasks(NamedTuple):
    """One row's masks, from the block's first key on. What is absent is a null pointer."""

    bias: Pointer
    where: Pointer


@traced
def visible_keys(rows: RowScratch, block: Block, row: int) -> Visible:
    start, end = (clamp(bound[row] - block.first_key, 0, block.keys.size) for bound in (rows.start, rows.end))
    return Visible(start, end)


@traced
def row_masks(work: AttentionWork, own: BlockScratch, block: Block, row: int) -> RowMasks:
    def mask(array: int, addresses: Pointer, like: Pointer) -> Pointer:
        return pointer(like, select(array != 0, addresses[row] + block.keys.first * item_size(like), 0))

    return RowMasks(
        bias=mask(work.call.bias, own.bias_row, own.bias.start),
        where=mask(work.call.where, own.where_row, own.where.start),
    )


@routine
def _find_mask_rows(
    found: Pointer,
    addresses: Pointer,
    layout: Layout,
    first_key: int,
    readable: bool,
    copy: Matrix,
    gather: Callable[..., None],
) -> None:
    """List where each row's piece of a mask lies: in its array if vectors can read it there, or in `copy`."""
    stride = layout.column_stride
    in_place = readable and stride == item_size(copy.start)
    last_vector = (copy.columns - 1) & -WIDEST_VECTOR
    for row in range(copy.rows):
        source = addresses[row] + first_key * stride
        if in_place:
            found[row] = source
        elif row > 0 and addresses[row] == addresses[row - 1]:
            found[row] = found[row - 1]
        else:
            # `_shows_any` reads past the last key. Leftovers there would move the block's end.
            fill_bytes(row_of(copy, row) + last_vector, 0, WIDEST_VECTOR * item_size(copy.start))
            gather(row_of(copy, row), source, layout.type_code, stride, copy.columns)
            found[row] = address(row_of(copy, row))


@routine
def _find_masks(work: AttentionWork, block: Block) -> None:
    """Fill in `where_row` and `bias_row`, for a block that is as wide as its tile."""
    plan, rows, own = work.plan, row_scratch(work, block.rows), block_scratch(work, block)
    whole_vectors, first_key = block.keys.size & (lanes(work.element) - 1) == 0, block.first_key
    if work.call.where != 0:
        readable = whole_vectors and is_flag_type(plan.where.type_code)
        _find_mask_rows(
            own.where_row, rows.where_address, plan.where, first_key, readable, own.where, gather_flags
        )
    if work.call.bias != 0:
        readable = whole_vectors and is_float_type(plan.bias.type_code, own.bias.start)
        _find_mask_rows(
            own.bias_row, rows.bias_address, plan.bias, first_key, readable, own.bias, gather_floats
        )


@routine
def _shows_any(masks: RowMasks, key: int) -> bool:
    """Whether the masks show any of one vector of keys."""
    zeros = splat(0.0, masks.bias)
    shown = zeros == 0
    if address(masks.bias) != 0:
        shown &= load_like(masks.bias + key, zeros) != HIDDEN
    if address(masks.where) != 0:
        shown &= load_like(masks.where + key, zeros) != 0
    return any_lane(shown)


@hot_routine
def visible_block(work: AttentionWork, block_rows: Range, tile: GroupSpan) -> Block:
    """The rows against those of the tile's keys that any of them may see."""
    whole = Block(block_rows, Range(0, tile.size), tile.first)
    rows, own, step = row_scratch(work, block_rows), block_scratch(work, whole), lanes(work.element)
    low, high = tile.size, 0
    for row in range(block_rows.size):
        visible = visible_keys(rows, whole, row)
        if visible.start < visible.end:
            low, high = minimum(low, visible.start), maximum(high, visible.end)
    if low < high and (work.call.where != 0 or work.call.bias != 0):
        _find_masks(work, whole)
        # Each row is searched only beyond what earlier rows reach, so a dense mask costs next to nothing.
        # `low` stays a multiple of a vector, so that no read of a mask passes the end of the tile.
        low, high = tile.size, 0
        for row in range(block_rows.size):
            visible, masks = visible_keys(rows, whole, row), row_masks(work, own, whole, row)
            left, right = align_down(visible.start, step), align_down(visible.end - 1, step)
            while left < minimum(low, visible.end) and not _shows_any(masks, left):
                left += step
            while right >= left and right + step > high and not _shows_any(masks, right):
                right -= step
            if right >= left and visible.start < visible.end:
                low, high = minimum(low, left), maximum(high, minimum(right + step, visible.end))
    if low >= high:
        return Block(block_rows, Range(0, 0), tile.first)
    panel = panel_width(own.scores.start)  # products take whole panels, which must lie within what was packed
    low = minimum(low, align_up(tile.size, panel) - align_up(high - low, panel))
    return Block(block_rows, Range(low, high - low), tile.first + low)
