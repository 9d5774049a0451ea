"""Attention's backward pass. It makes each block's weights and dropout mask again, and sums in a fixed order.

delta    = (dy * out).sum()
weights  = exp(logits - row_max) / row_sum
dropped  = weights * keep * keep_scale
ddropped = dy @ v.T
dscores  = weights * (ddropped * keep * keep_scale - delta)
dv      += dropped.T @ dy
dk      += dscores.T @ q * scale
dq      += dscores @ k * scale
dbias   += dscores
"""

import math

from keepbit._cpu.attention.blocks import Keep, clear_skipped, compute_logits, draw_mask, drop
from keepbit._cpu.attention.deltas import (
    add_to_deltas,
    delta_from_output,
    delta_shares,
    takes_deltas_from_scores,
)
from keepbit._cpu.attention.gradients import add_to_dbias, clear_dbias, sum_copies, target_of
from keepbit._cpu.attention.masks import Visible, visible_block, visible_keys
from keepbit._cpu.attention.records import AttentionCall, AttentionPlan, Splits
from keepbit._cpu.attention.rows import load_queries, load_rows, locate, store_rows
from keepbit._cpu.attention.scratch import (
    Block,
    BlockScratch,
    Range,
    RowScratch,
    Span,
    Work,
    address_list,
    block_scratch,
    key_scratch,
    row_scratch,
)
from keepbit._cpu.attention.tiles import pack_tile
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.matrices import Matrix, clear, row_of, rows_of, scale_row
from keepbit._cpu.products import ADD, SET, Transposed, matmul
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below, positive_in
from keepbit._cpu.simd.lanes import convert, divide, is_finite, item_size, minimum, select
from keepbit._cpu.simd.loops import vector_steps
from keepbit._cpu.simd.memory import copy_bytes, pointer
from keepbit._cpu.simd.values import Element, Scalar
from keepbit._cpu.threads.records import Scratch


@traced
def _differentiate(
    rows: RowScratch, own: BlockScratch, row: int, visible: Visible, keep: Keep, keep_scale: Scalar
) -> None:
    """Turn a row of `scores` from logits into `dropped`, and of `dscores` from `ddropped` into dscores."""
    scores, dscores = row_of(own.scores, row), row_of(own.dscores, row)
    row_max, inverse_sum, delta = rows.row_max[row], 1.0 / rows.row_sum[row], rows.delta[row]
    for step in vector_steps(scores, visible.first_vector, visible.end, registers=2):
        logits, ddropped = step.load(scores), step.load(dscores)
        weights = exp_below(logits, row_max) * inverse_sum
        scaled_keep = drop(step.splat(keep_scale), keep, step)
        # Hidden keys get 0 even in a row that has a NaN.
        step.store(scores, select(logits == HIDDEN, 0.0, weights * scaled_keep))
        step.store(dscores, select(logits == HIDDEN, 0.0, weights * (ddropped * scaled_keep - delta)))


@hot_routine
def _add_block(work: Work, block: Block, deltas_only: bool) -> None:
    plan, call = work.plan, work.call
    rows, keys, own = row_scratch(work, block.rows), key_scratch(work, block.keys), block_scratch(work, block)
    words = draw_mask(work, block)
    compute_logits(work, block)
    matmul(own.dscores, rows.dy, keys.v_transposed, SET)
    # Half types sum delta from the scores: here if one tile holds every key, or else in the delta pass.
    # Other types have it from `_start_rows`.
    if takes_deltas_from_scores(work) and (deltas_only or not plan.has_delta_pass):
        add_to_deltas(work, block, words)
    if deltas_only:
        return
    keep_scale = convert(call.keep_scale, work.element)
    # A bias that is constant along the keys changes nothing, so its gradient stays 0.
    wants_dbias = call.dbias != 0 and plan.dbias.target.column_stride != 0
    for row in range(block.rows.size):
        visible = visible_keys(rows, block, row)
        clear_skipped(own.scores, row, visible)
        clear_skipped(own.dscores, row, visible)
        _differentiate(rows, own, row, visible, Keep(words, own.first_bit[row]), keep_scale)
        if wants_dbias:
            dbias = pointer(own.dscores.start, rows.dbias_address[row]) + block.first_key
            add_to_dbias(dbias, row_of(own.dscores, row), visible.start, visible.end)
    matmul(keys.dv, Transposed(own.scores), rows.dy, ADD)
    matmul(keys.dk, Transposed(own.dscores), rows.q, ADD)
    matmul(rows.dq, own.dscores, keys.k, ADD)


@hot_routine
def _start_rows(work: Work, first_row: int, span: Span, dbias: int) -> None:
    """Make the span, which fits one block, the chunk's rows from `first_row` on."""
    plan, call, block_rows = work.plan, work.call, Range(first_row, span.size)
    rows, addresses = row_scratch(work, block_rows), address_list(work)
    spare = block_scratch(
        work, Block(block_rows, Range(0, 0), 0)
    ).dscores.start  # unused until the first tile
    out = Matrix(spare, plan.value_pitch, span.size, plan.value_dim)
    load_queries(work, first_row, span)
    load_rows(work, rows.dy, plan.dy, call.dy, span, 2)
    load_rows(work, out, plan.out, call.out, span, 1)
    clear(rows.dq)
    if call.dbias != 0:
        locate(rows.dbias_address, plan.dbias.target, dbias, span)
    locate(addresses, plan.stats, call.stats, span)
    for row in range(span.size):
        stats, delta = pointer(rows.row_max, addresses[row]), delta_from_output(rows.dy, out, row)
        rows.row_max[row], rows.row_sum[row] = stats[0], stats[1]
        rows.delta[row] = select(takes_deltas_from_scores(work), 0.0, delta)
        # Hidden keys have weight 0, but 0 times NaN is NaN. So an empty or non-finite row has its q and dy
        # cleared. A NaN `row_max` still passes NaN to its visible keys.
        if not (rows.row_sum[row] > 0 and is_finite(delta)):
            clear(rows_of(rows.q, row, 1))
            clear(rows_of(rows.dy, row, 1))
            rows.row_max[row] = math.nan
        if rows.row_sum[row] == 0:
            rows.start[row] = rows.end[row] = 0


@routine
def _add_tile(work: Work, tile: Span, row_count: int, deltas_only: bool) -> None:
    """Run all the chunk's rows against one tile. It is never packed if no row can see it."""
    block_rows, is_packed = work.plan.block_rows, False
    for first_row in range(0, row_count, block_rows):
        block = visible_block(work, Range(first_row, minimum(block_rows, row_count - first_row)), tile)
        if block.keys.size > 0:
            if not is_packed:
                pack_tile(work, tile, True)
                is_packed = True
            _add_block(work, block, deltas_only)


@traced
def _block_span(plan: AttentionPlan, group: int, row_split: int, first_row: int) -> Span:
    """The block at the chunk's `first_row`. Splits take blocks in turn, which is even under `causal`."""
    first = first_row * plan.splits.rows + row_split * plan.block_rows
    return Span(group, first, minimum(plan.block_rows, plan.rows - first))


@routine
def _backward_group(work: Work, group: int, split: Splits, deltas_only: bool) -> None:
    plan, call, scale = work.plan, work.call, positive_in(work.call.scale, work.element)
    dq, dk = target_of(work, plan.dq, call.dq, split.keys), target_of(work, plan.dk, call.dk, split.rows)
    dv = target_of(work, plan.dv, call.dv, split.rows)
    dbias = target_of(work, plan.dbias, call.dbias, split.rows) + split.groups * plan.dbias_stride

    row_count = 0
    for first_row in range(0, plan.chunk_rows, plan.block_rows):
        span = _block_span(plan, group, split.rows, first_row)
        if span.size > 0:
            _start_rows(work, first_row, span, dbias)
            row_count += span.size
    rows, shares = row_scratch(work, Range(0, row_count)), delta_shares(work, group, split.rows)
    if plan.has_delta_pass and not deltas_only:
        for key_split in range(shares.rows):
            for row in range(row_count):
                rows.delta[row] += row_of(shares, key_split)[row]

    for first_key in range(split.keys * plan.tile_keys, plan.keys, plan.splits.keys * plan.tile_keys):
        tile = Span(group, first_key, minimum(plan.tile_keys, plan.keys - first_key))
        keys = key_scratch(work, Range(0, tile.size))
        clear(keys.dk)
        clear(keys.dv)
        _add_tile(work, tile, row_count, deltas_only)
        if not deltas_only:
            for key in range(tile.size):
                scale_row(keys.dk, key, scale)
            store_rows(work, keys.dk, plan.dk.target, dk, tile)
            store_rows(work, keys.dv, plan.dv.target, dv, tile)

    if deltas_only:
        copy_bytes(row_of(shares, split.keys), rows.delta, row_count * item_size(rows.delta))
        return
    for row in range(row_count):
        scale_row(rows.dq, row, scale)
    for first_row in range(0, row_count, plan.block_rows):
        span = _block_span(plan, group, split.rows, first_row)
        store_rows(work, rows_of(rows.dq, first_row, span.size), plan.dq.target, dq, span)


@routine
def attention_backward(
    plan: AttentionPlan, call: AttentionCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    """Its four passes clear dbias, sum the deltas, make the gradients, and sum their copies."""
    work, ends = Work(plan, call, element, scratch.own, scratch.shared), plan.schedule.pass_ends
    clearing_end, deltas_end, gradients_end = ends[0], ends[1], ends[2]
    if chunk < clearing_end:
        clear_dbias(work, chunk)
    elif chunk < gradients_end:
        deltas_only = chunk < deltas_end
        rest, key_split = divide(chunk - (clearing_end if deltas_only else deltas_end), plan.splits.keys)
        rest, row_split = divide(rest, plan.splits.rows)
        unit, group_split = divide(rest, plan.splits.groups)
        first_group = unit * plan.groups_per_dbias
        for group in range(
            first_group + group_split, first_group + plan.groups_per_dbias, plan.splits.groups
        ):
            _backward_group(work, group, Splits(group_split, row_split, key_split), deltas_only)
    else:
        sum_copies(work, plan.dq, call.dq, chunk - gradients_end)
        sum_copies(work, plan.dk, call.dk, chunk - gradients_end)
        sum_copies(work, plan.dv, call.dv, chunk - gradients_end)
        sum_copies(work, plan.dbias, call.dbias, chunk - gradients_end)
