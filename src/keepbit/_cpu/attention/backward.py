"""Attention's backward pass. It makes each block's weights and dropout mask again, and sums in a fixed order.

delta    = (dy * out).sum() - dlse
weights  = exp(logits - row_max) / row_sum
dropped  = weights * keep * keep_scale
ddropped = dy @ v.T
dscores  = weights * (ddropped * keep * keep_scale - delta)
dv      += dropped.T @ dy
dk      += dscores.T @ q * scale
dq      += dscores @ k * scale
dbias   += dscores
dsinks  -= delta * exp(sink - row_max) / row_sum

Under a soft cap, dq and dk take `dscores * (1 - tanh**2)`.
"""

import math
from typing import NamedTuple

from keepbit._cpu.attention.blocks import (
    Keep,
    clear_odd_row,
    compute_logits,
    draw_mask,
    drop,
    masked_registers,
)
from keepbit._cpu.attention.deltas import (
    add_to_deltas,
    delta_shares,
    multiply_by_values,
    takes_deltas_from_scores,
)
from keepbit._cpu.attention.gradients import clear_dbias, store_row_gradients, sum_copies, target_of
from keepbit._cpu.attention.reach import next_block, note_reach
from keepbit._cpu.attention.records import AttentionCall, AttentionPlan, Splits
from keepbit._cpu.attention.rows import add_to_rows, fetch_soon, load_queries, load_rows, locate, store_rows
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    Block,
    BlockScratch,
    GroupSpan,
    Range,
    RowScratch,
    address_list,
    block_scratch,
    key_scratch,
    lookahead,
    row_scratch,
)
from keepbit._cpu.attention.stats import find_stats
from keepbit._cpu.attention.tiles import fetch_keys_soon, pack_tile
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.lookahead import clear_lookahead
from keepbit._cpu.matrices import clear, row_of, rows_of, scale_row
from keepbit._cpu.products import ADD, Transposed, matmul
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below, positive_in
from keepbit._cpu.simd.lanes import (
    clamp,
    convert,
    divide,
    is_finite,
    item_size,
    minimum,
    multiply_add,
    select,
)
from keepbit._cpu.simd.loops import vector_steps
from keepbit._cpu.simd.memory import copy_bytes, pointer
from keepbit._cpu.simd.values import Element, Pointer, Scalar
from keepbit._cpu.stages import add_run
from keepbit._cpu.threads.records import Scratch


class _Share(NamedTuple):
    """What one chunk takes."""

    first_group: int  # of a set of groups that add to the same rows of dbias. Without dbias, each is a set.
    split: Splits  # of that set's groups, of their rows, and of their keys
    turn: int  # the first turn stores dk and dv, and later ones add to them


@traced
def _differentiate(rows: RowScratch, own: BlockScratch, row: int, keep: Keep, keep_scale: Scalar) -> None:
    """Turn a row of `scores` from logits into `dropped`, and of `dscores` from `ddropped` into dscores."""
    scores, dscores = row_of(own.scores, row), row_of(own.dscores, row)
    row_max, inverse_sum, delta = rows.row_max[row], 1.0 / rows.row_sum[row], rows.delta[row]
    for step in vector_steps(scores, 0, own.scores.columns, registers=masked_registers(scores)):
        logits, ddropped = step.load(scores), step.load(dscores)
        weights = exp_below(logits, row_max) * inverse_sum
        scaled_keep = drop(step.splat(keep_scale), keep, step)
        centred = multiply_add(ddropped, scaled_keep, -delta)
        # Hidden keys get 0 even in a row that has a NaN.
        step.store(scores, select(logits == HIDDEN, 0.0, weights * scaled_keep))
        step.store(dscores, select(logits == HIDDEN, 0.0, weights * centred))


@traced
def _through_tanh(dscores: Pointer, tanh: Pointer, count: int) -> None:
    for step in vector_steps(dscores, 0, count, registers=2):
        gradients, values = step.load(dscores), step.load(tanh)  # a hidden key's may be NaN
        step.store(dscores, select(gradients == 0, 0.0, gradients * multiply_add(-values, values, 1.0)))


@traced
def _make_finite(query: Pointer, size: int) -> None:
    """A capped infinite query has finite logits, with no slope. So has the largest, and 0 times that is 0."""
    largest = positive_in(math.inf, query.element)
    for step in vector_steps(query, 0, size, registers=1):
        step.store(query, clamp(step.load(query), -largest, largest))


@hot_routine
def _add_block(work: AttentionWork, group: int, block: Block, deltas_only: bool) -> None:
    plan, call = work.plan, work.call
    rows, keys, own = row_scratch(work, block.rows), key_scratch(work, block.keys), block_scratch(work, block)
    words = draw_mask(work, block)
    compute_logits(work, group, block)
    multiply_by_values(work, block)
    # Half types sum delta from the scores: here if one tile holds every key, or else in the delta pass.
    # Other types have it from `_start_rows`.
    if takes_deltas_from_scores(work) and (deltas_only or not plan.has_delta_pass):
        add_to_deltas(work, block, words)
    if deltas_only:
        return
    keep_scale = convert(call.keep_scale, work.element)
    # A bias that is constant along the keys gets its gradient as each row is finished.
    wants_dbias = call.dbias != 0 and plan.dbias.target.column_stride != 0
    for row in range(block.rows.size):
        _differentiate(rows, own, row, Keep(words, own.first_bit[row]), keep_scale)
        if wants_dbias:
            dbias = pointer(own.dscores.start, rows.dbias_address[row]) + block.first_key
            add_run(dbias, row_of(own.dscores, row), 0, block.keys.size)
        if call.softcap != 0:
            _through_tanh(row_of(own.dscores, row), row_of(own.products, row), block.keys.size)
    clear_odd_row(own.dscores)
    matmul(keys.dv, Transposed(own.scores), rows.dy, ADD, lookahead(work))
    matmul(keys.dk, Transposed(own.dscores), rows.q, ADD, lookahead(work))
    matmul(rows.dq, own.dscores, keys.k, ADD, lookahead(work))


@hot_routine
def _start_rows(work: AttentionWork, first_row: int, span: GroupSpan, dbias: int, deltas_only: bool) -> None:
    """Make the span, which fits one block, the chunk's rows from `first_row` on."""
    plan, call, block_rows = work.plan, work.call, Range(first_row, span.size)
    rows, addresses = row_scratch(work, block_rows), address_list(work)
    load_queries(work, first_row, span)
    load_rows(work, rows.dy, plan.dy, call.dy, span, 2)
    clear(rows.dq)
    if call.keep_scale == 0:  # the output is a constant
        clear(rows.dy)
    if call.dbias != 0:
        locate(rows.dbias_address, plan.dbias.target, dbias, span)
    find_stats(work, block_rows, span)
    has_dlse = call.dlse != 0 and not deltas_only
    if has_dlse:
        locate(addresses, plan.row_numbers, call.dlse, span)
    for row in range(span.size):
        delta = rows.delta[row]
        if rows.row_sum[row] == 0 or takes_deltas_from_scores(work):
            rows.delta[row] = 0.0
        if has_dlse:
            rows.delta[row] -= pointer(rows.delta, addresses[row])[0]
        if call.softcap != 0:
            _make_finite(row_of(rows.q, row), plan.head_dim)
        # Hidden keys have weight 0, but 0 times NaN is NaN. So an empty or non-finite row has its q and dy
        # cleared. A NaN `row_max` still passes NaN to its visible keys.
        if not (rows.row_sum[row] > 0 and is_finite(delta) and is_finite(rows.delta[row])):
            clear(rows_of(rows.q, row, 1))
            clear(rows_of(rows.dy, row, 1))
            rows.row_max[row] = math.nan
        if rows.row_sum[row] == 0:
            rows.start[row] = rows.end[row] = 0


@routine
def _add_tile(work: AttentionWork, tile: GroupSpan, row_count: int, deltas_only: bool) -> None:
    """Run all the chunk's rows against one tile. It is never packed if no row can see it."""
    block = next_block(work, Range(0, 0), row_count, tile)
    if block.rows.size > 0:
        pack_tile(work, tile, True)
    while block.rows.size > 0:
        _add_block(work, tile.group, block, deltas_only)
        block = next_block(work, block.rows, row_count, tile)


@traced
def _block_span(plan: AttentionPlan, group: int, row_split: int, first_row: int) -> GroupSpan:
    """The block at the chunk's `first_row`. Splits take blocks in turn, which is even under `causal`."""
    first = first_row * plan.splits.rows + row_split * plan.block_rows
    return GroupSpan(group, first, minimum(plan.block_rows, plan.rows - first))


@hot_routine
def _look_ahead(work: AttentionWork, tile: GroupSpan, next_group: int) -> None:
    """Prefetch what is stored after this tile and what is loaded next, if the chunk is a whole group."""
    plan, call, next_key = work.plan, work.call, tile.first + tile.size
    clear_lookahead(lookahead(work))
    if plan.splits.rows > 1 or plan.splits.keys > 1:
        return
    if next_key < plan.keys:
        fetch_keys_soon(work, GroupSpan(tile.group, next_key, minimum(plan.tile_keys, plan.keys - next_key)))
    else:
        if next_group >= 0:
            queries = GroupSpan(next_group, 0, plan.rows)
            fetch_keys_soon(work, GroupSpan(next_group, 0, minimum(plan.tile_keys, plan.keys)))
            fetch_soon(work, plan.out, call.out, queries, plan.value_dim)
            fetch_soon(work, plan.dy, call.dy, queries, plan.value_dim)
            fetch_soon(work, plan.q, call.q, queries, plan.head_dim)
        fetch_soon(work, plan.dq.target, call.dq, GroupSpan(tile.group, 0, plan.rows), plan.head_dim)
    fetch_soon(work, plan.dv.target, call.dv, tile, plan.value_dim)
    fetch_soon(work, plan.dk.target, call.dk, tile, plan.head_dim)


@routine
def _backward_group(
    work: AttentionWork, group: int, share: _Share, next_group: int, deltas_only: bool
) -> None:
    split, turn = share.split, share.turn
    plan, call, scale = work.plan, work.call, positive_in(work.call.scale, work.element)
    key_copy, _ = divide(split.rows, plan.turns)
    dq, dk = target_of(work, plan.dq, call.dq, split.keys), target_of(work, plan.dk, call.dk, key_copy)
    dv = target_of(work, plan.dv, call.dv, key_copy)
    dbias = target_of(work, plan.dbias, call.dbias, split.rows) + split.groups * plan.dbias_stride

    row_count = 0
    for first_row in range(0, plan.chunk_rows, plan.block_rows):
        span = _block_span(plan, group, split.rows, first_row)
        if span.size > 0:
            _start_rows(work, first_row, span, dbias, deltas_only)
            row_count += span.size
    rows, shares = row_scratch(work, Range(0, row_count)), delta_shares(work, group, split.rows)
    if plan.has_delta_pass and not deltas_only:
        for key_split in range(shares.rows):
            for row in range(row_count):
                rows.delta[row] += row_of(shares, key_split)[row]

    note_reach(work, row_count)
    for first_key in range(split.keys * plan.tile_keys, plan.keys, plan.splits.keys * plan.tile_keys):
        tile = GroupSpan(group, first_key, minimum(plan.tile_keys, plan.keys - first_key))
        keys = key_scratch(work, Range(0, tile.size))
        clear(keys.dk)
        clear(keys.dv)
        _look_ahead(work, tile, next_group)
        _add_tile(work, tile, row_count, deltas_only)
        if not deltas_only:
            for key in range(tile.size):
                scale_row(keys.dk, key, scale)
            if turn == 0:
                store_rows(work, keys.dk, plan.dk.target, dk, tile)
                store_rows(work, keys.dv, plan.dv.target, dv, tile)
            else:
                add_to_rows(work, keys.dk, plan.dk.target, dk, tile)
                add_to_rows(work, keys.dv, plan.dv.target, dv, tile)

    if deltas_only:
        copy_bytes(row_of(shares, split.keys), rows.delta, row_count * item_size(rows.delta))
        return
    for row in range(row_count):
        scale_row(rows.dq, row, scale)
    for first_row in range(0, row_count, plan.block_rows):
        span = _block_span(plan, group, split.rows, first_row)
        store_rows(work, rows_of(rows.dq, first_row, span.size), plan.dq.target, dq, span)
        if (call.sinks != 0 or call.dlse != 0) and split.keys == 0:
            store_row_gradients(work, first_row, span)


@routine
def _share_of(plan: AttentionPlan, chunk: int) -> _Share:
    """Chunks count through the key splits, then the row splits, the sets of groups, and the group splits."""
    rest, key_split = divide(chunk, plan.splits.keys)
    rest, row_split = divide(rest, plan.splits.rows)
    group_split, group_set = divide(rest, plan.group_sets)
    turn = 0
    if plan.turns > 1:
        # The slowest count is then the turn. Each row split starts at another group split and moves on by one
        # at each turn, so no two add to the same dk and dv at once.
        turn = group_split
        _, group_split = divide(turn + row_split, plan.splits.groups)
    return _Share(group_set * plan.groups_per_dbias, Splits(group_split, row_split, key_split), turn)


@routine
def attention_backward(
    plan: AttentionPlan, call: AttentionCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    """Its passes clear dbias, sum the deltas, make the gradients in one or more turns, and sum copies."""
    work, ends = AttentionWork(plan, call, element, scratch.own, scratch.shared), plan.schedule.pass_ends
    clearing_end, deltas_end, gradients_end = ends[0], ends[1], ends[1 + plan.turns]
    if chunk < clearing_end:
        clear_dbias(work, chunk)
    elif chunk < gradients_end:
        deltas_only = chunk < deltas_end
        first_chunk = clearing_end if deltas_only else deltas_end
        share, next_group = _share_of(plan, chunk - first_chunk), -1
        if scratch.next_chunk >= 0:
            next_group = _share_of(plan, scratch.next_chunk - first_chunk).first_group
        clear_lookahead(lookahead(work))
        for member in range(share.split.groups, plan.groups_per_dbias, plan.splits.groups):
            _backward_group(work, share.first_group + member, share, next_group, deltas_only)
    else:
        sum_copies(work, plan.dq, call.dq, chunk - gradients_end)
        sum_copies(work, plan.dk, call.dk, chunk - gradients_end)
        sum_copies(work, plan.dv, call.dv, chunk - gradients_end)
        sum_copies(work, plan.dbias, call.dbias, chunk - gradients_end)
