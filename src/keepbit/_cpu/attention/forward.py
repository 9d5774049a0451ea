"""Attention's forward pass, with an online softmax. For each tile of keys, and each block of rows:

    logits     = q @ k.T * scale + bias
    new_max    = max(row_max, logits.max())
    correction = exp(row_max - new_max)
    weights    = exp(logits - new_max)
    row_sum    = row_sum * correction + weights.sum()
    out        = out * correction + (weights * keep) @ v

At the end, a sink joins in as one more logit, and `out *= keep_scale / row_sum`. Where the keys are split, a
second pass joins the splits first.
"""

from typing import NamedTuple

from keepbit._cpu.attention.blocks import (
    Keep,
    clear_odd_row,
    compute_logits,
    draw_mask,
    drop,
    masked_registers,
)
from keepbit._cpu.attention.in_place import add_weighted_values
from keepbit._cpu.attention.reach import next_block, note_reach
from keepbit._cpu.attention.records import AttentionCall, AttentionPlan
from keepbit._cpu.attention.results import finish, shift_of
from keepbit._cpu.attention.rows import fetch_soon, load_queries
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    Block,
    BlockScratch,
    GroupSpan,
    Range,
    RowScratch,
    block_scratch,
    key_scratch,
    lookahead,
    row_scratch,
)
from keepbit._cpu.attention.tiles import fetch_keys_soon, pack_tile
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.lookahead import clear_lookahead
from keepbit._cpu.matrices import Matrix, clear, row_of, scale_row
from keepbit._cpu.products import ADD, matmul
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import (
    add_lanes,
    add_registers,
    divide,
    item_size,
    maximum,
    minimum,
    select,
    splat,
)
from keepbit._cpu.simd.loops import Variable, vector_steps
from keepbit._cpu.simd.memory import copy_bytes, pointer
from keepbit._cpu.simd.values import Element, Pointer, Scalar
from keepbit._cpu.threads.records import Scratch


class _Partial(NamedTuple):
    """What one split of the keys leaves in the shared scratch."""

    row_max: Pointer
    row_sum: Pointer
    out: Matrix


@traced
def _raise_row_max(rows: RowScratch, own: BlockScratch) -> None:
    """Take `block_max` into `row_max`, and work out each row's `correction`."""
    for step in vector_steps(rows.row_max, 0, own.scores.rows, registers=1):
        old_max = step.load(rows.row_max)
        new_max = select(step.within(0, own.scores.rows), maximum(step.load(own.block_max), old_max), old_max)
        step.store(rows.row_max, new_max)
        step.store(own.correction, select(new_max == old_max, 1.0, exp_below(old_max, shift_of(new_max))))


@traced
def _exponentiate(logits: Pointer, count: int, row_max: Scalar, keep: Keep) -> Scalar:
    """Replace a row's logits by its weights after dropout. Return the sum of those before dropout."""
    shift, total = shift_of(row_max), Variable(splat(0.0, logits))
    for step in vector_steps(logits, 0, count, registers=masked_registers(logits)):
        weights = exp_below(step.load(logits), shift)
        step.store(logits, drop(weights, keep, step))
        total.value += add_registers(weights)
    return add_lanes(total.value)


@hot_routine
def _add_block(work: AttentionWork, group: int, block: Block) -> None:
    rows, keys, own = row_scratch(work, block.rows), key_scratch(work, block.keys), block_scratch(work, block)
    words = draw_mask(work, block)
    compute_logits(work, group, block)
    _raise_row_max(rows, own)
    for row in range(block.rows.size):
        keep = Keep(words, own.first_bit[row])
        block_sum = _exponentiate(row_of(own.scores, row), block.keys.size, rows.row_max[row], keep)
        correction, row_sum = own.correction[row], rows.row_sum[row]
        if correction != 1 and row_sum != 0:
            scale_row(rows.out, row, correction)
        rows.row_sum[row] = row_sum * correction + block_sum
    if work.plan.reads_in_place:
        add_weighted_values(work, group, block)
    else:
        clear_odd_row(own.scores)
        matmul(rows.out, own.scores, keys.v, ADD, lookahead(work))


@routine
def _span_of(plan: AttentionPlan, number: int) -> GroupSpan:
    """Spans count through the groups, then back through the rows: under `causal` the last take longest."""
    row_split, group = divide(number, plan.group_sets)
    first_row = (plan.splits.rows - 1 - row_split) * plan.chunk_rows
    return GroupSpan(group, first_row, minimum(plan.chunk_rows, plan.rows - first_row))


@hot_routine
def _look_ahead(work: AttentionWork, span: GroupSpan, reach: Range, next_chunk: int) -> None:
    """Prefetch this span's output, and then the next one's operands. Its reach is most likely the same."""
    plan, call = work.plan, work.call
    clear_lookahead(lookahead(work))
    if next_chunk >= 0 and plan.splits.keys == 1:
        queries = _span_of(plan, next_chunk)
        fetch_keys_soon(work, GroupSpan(queries.group, reach.first, minimum(reach.size, plan.tile_keys)))
        fetch_soon(work, plan.q, call.q, queries, plan.head_dim)
    fetch_soon(work, plan.out, call.out, span, plan.value_dim)


@routine
def _attend(work: AttentionWork, span: GroupSpan, key_split: int, next_chunk: int) -> None:
    """Run the span's rows against one split's tiles. A tile that no row can see is never packed."""
    plan = work.plan
    load_queries(work, 0, span)
    reach = note_reach(work, span.size)
    _look_ahead(work, span, reach, next_chunk)
    end = reach.first + reach.size
    for first_key in range(reach.first + key_split * plan.tile_keys, end, plan.splits.keys * plan.tile_keys):
        tile = GroupSpan(span.group, first_key, minimum(plan.tile_keys, end - first_key))
        block = next_block(work, Range(0, 0), span.size, tile)
        if block.rows.size > 0 and not plan.reads_in_place:
            next_key = first_key + plan.splits.keys * plan.tile_keys
            fetch_keys_soon(work, GroupSpan(span.group, next_key, minimum(plan.tile_keys, end - next_key)))
            pack_tile(work, tile, False)
        while block.rows.size > 0:
            _add_block(work, span.group, block)
            block = next_block(work, block.rows, span.size, tile)


@traced
def _partial(work: AttentionWork, rows: RowScratch, chunk: int) -> _Partial:
    room = work.plan.chunk_rows
    start = pointer(rows.row_max, work.shared) + chunk * room * (rows.out.pitch + 2)
    return _Partial(row_max=start, row_sum=start + room, out=rows.out._replace(start=start + 2 * room))


@traced
def _save_partial(rows: RowScratch, partial: _Partial) -> None:
    size = rows.out.rows * item_size(rows.row_max)
    copy_bytes(partial.row_max, rows.row_max, size)
    copy_bytes(partial.row_sum, rows.row_sum, size)
    copy_bytes(partial.out.start, rows.out.start, size * rows.out.pitch)


@traced
def _join_partial(rows: RowScratch, partial: _Partial, row: int) -> None:
    """The online softmax again, with a whole split in place of a block."""
    new_max = maximum(partial.row_max[row], rows.row_max[row])
    correction, weight = (exp_below(old[row], shift_of(new_max)) for old in (rows.row_max, partial.row_max))
    rows.row_max[row] = new_max
    rows.row_sum[row] = rows.row_sum[row] * correction + partial.row_sum[row] * weight
    out, partial_out = row_of(rows.out, row), row_of(partial.out, row)
    for step in vector_steps(out, 0, rows.out.columns, registers=1):
        step.store(out, step.load(out) * correction + step.load(partial_out) * weight)


@routine
def attention(
    plan: AttentionPlan, call: AttentionCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    work, splits = AttentionWork(plan, call, element, scratch.own, scratch.shared), plan.splits
    first_pass_end = plan.schedule.pass_ends[0]
    is_joining = chunk >= first_pass_end
    span_number, key_split = (chunk - first_pass_end, 0) if is_joining else divide(chunk, splits.keys)
    span = _span_of(plan, span_number)

    rows = row_scratch(work, Range(0, span.size))
    clear(rows.out)
    for row in range(span.size):
        rows.row_max[row], rows.row_sum[row] = HIDDEN, 0.0
    if is_joining:
        for earlier_chunk in range(span_number * splits.keys, (span_number + 1) * splits.keys):
            partial = _partial(work, rows, earlier_chunk)
            for row in range(span.size):
                _join_partial(rows, partial, row)
    else:
        _attend(work, span, key_split, scratch.next_chunk)
    if is_joining or splits.keys == 1:
        finish(work, span)
    else:
        _save_partial(rows, _partial(work, rows, chunk))
