"""Attention's backward pass. It makes each block's weights and mask again, and sums in a fixed order."""

import math
from typing import Any

from keepbit._cpu.attention.blocks import clear_outside, draw_block, find_reach, form_block, row_span
from keepbit._cpu.attention.deltas import add_to_deltas, join_deltas, shared_deltas
from keepbit._cpu.attention.gradients import clear_dbias, sum_copies, target_of
from keepbit._cpu.attention.keys import pack_keys
from keepbit._cpu.attention.scratch import (
    block_in,
    clear,
    describe_rows,
    gather_rows,
    keys_in,
    locate,
    rescale,
    rows_in,
    scatter_rows,
)
from keepbit._cpu.bits import kept
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.products import AS_IS, TRANSPOSED, multiply
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.exp import exp_below, positive_in
from keepbit._cpu.simd.lanes import (
    add_lanes,
    compute_type,
    convert,
    divide,
    is_finite,
    item_size,
    lanes,
    minimum,
    multiply_add,
    select,
    splat,
)
from keepbit._cpu.simd.memory import copy_bytes, load, load_like, pointer, store


@hot_routine
def _load_rows(plan: Any, call: Any, scratch: int, element: Any, at: int, span: Any, dbias: int) -> None:
    """Fill in one block of the chunk's rows, from `at`."""
    rows, count, pitch = rows_in(plan.buffers, scratch, element), span[2], plan.width_pitch
    outputs = block_in(plan.buffers, scratch, element).dscores
    describe_rows(plan, call, scratch, element, at, span)
    clear((rows.result + at * plan.depth_pitch, plan.depth_pitch), count + 1)
    gather_rows((rows.dy + at * pitch, pitch), rows.place_at, plan.dy, call.dy, span, plan.width, element)
    clear((rows.dy + (at + count) * pitch, pitch), count & 1)
    gather_rows((outputs, pitch), rows.place_at, plan.out, call.out, span, plan.width, element)
    locate(rows.dbias_at + at, plan.dbias.target, dbias, span)
    locate(rows.place_at, plan.stats, call.stats, span)
    for number in range(count):
        row, stats, products = at + number, pointer(rows.top, rows.place_at[number]), splat(0.0, element)
        dy = rows.dy + row * pitch
        for column in range(0, plan.width, lanes(dy)):
            products = multiply_add(load(dy + column), load(outputs + (number * pitch + column)), products)
        delta = add_lanes(products)
        rows.top[row], rows.total[row] = stats[0], stats[1]
        rows.delta[row] = select(plan.sums_deltas, 0.0, delta)
        # What an empty or spoiled row holds must not reach, as 0 times NaN, the keys hidden from it.
        if not (stats[1] > 0 and is_finite(delta)):
            clear((rows.q + row * plan.depth_pitch, plan.depth_pitch), 1)
            clear((dy, pitch), 1)
            rows.top[row] = math.nan
        if stats[1] == 0:
            rows.start[row] = rows.end[row] = 0


@routine
def _differentiate(lines: Any, at: int, numbers: Any, mask: Any, model: Any) -> None:
    """Replace logits by weights after dropout, and those weights' gradients by the logits' gradients."""
    (scores, dscores), (top, factor, delta, keep_scale) = lines, numbers
    logits = load_like(scores + at, model)
    weights = exp_below(logits, top) * factor
    scales = kept(splat(keep_scale, model), mask[0], mask[1] + at)
    gradients = weights * (load_like(dscores + at, model) * scales - delta)
    store(scores + at, select(logits == HIDDEN, 0.0, weights * scales))
    store(dscores + at, select(logits == HIDDEN, 0.0, gradients))


@routine
def _add_line(destination: Any, source: Any, start: int, end: int) -> None:
    at = start
    while at + lanes(source) <= end:
        store(destination + at, load(destination + at) + load(source + at))
        at += lanes(source)
    while at < end:
        destination[at] += source[at]
        at += 1


@hot_routine
def _add_block(plan: Any, call: Any, scratch: int, element: Any, block: Any, reach: Any, early: bool) -> None:
    """The `early` pass adds to the deltas alone."""
    rows, own = rows_in(plan.buffers, scratch, element), block_in(plan.buffers, scratch, element)
    keys, (first, count, first_key, _), (low, high) = keys_in(plan.buffers, scratch, element), block, reach
    pitch, depth_pitch, width_pitch = plan.key_pitch, plan.depth_pitch, plan.width_pitch
    weights, dscores = (own.scores + low, pitch), (own.dscores + low, pitch)
    dy, queries = (rows.dy + first * width_pitch, width_pitch), (rows.q + first * depth_pitch, depth_pitch)
    words = draw_block(plan, call, scratch, element, block, reach)
    form_block(plan, call, scratch, element, block, reach)
    multiply(dscores, dy, (keys.v_transposed + low, pitch), count, (high - low, plan.width, False), AS_IS)
    if plan.sums_deltas and (early or plan.keys <= plan.key_tile):
        add_to_deltas(plan, call, rows, own, block, reach, words)
    if early:
        return
    narrow, wide = splat(0.0, element), splat(0.0, element, 2)
    keep_scale, one = convert(call.keep_scale, element), convert(1.0, element)
    # A bias that is constant along the keys changes nothing, so its gradient stays 0.
    adds_to_dbias = call.dbias != 0 and plan.dbias.target.stride != 0
    for row in range(count):
        at, start, end = row_span(rows, block, row, reach)
        lines, mask = (own.scores + row * pitch, own.dscores + row * pitch), (words, own.first_bit[row])
        numbers = rows.top[first + row], one / rows.total[first + row], rows.delta[first + row], keep_scale
        clear_outside(lines[0], at, end, reach)
        clear_outside(lines[1], at, end, reach)
        while at + lanes(narrow) < end:
            _differentiate(lines, at, numbers, mask, wide)
            at += lanes(wide)
        if at < end:
            _differentiate(lines, at, numbers, mask, narrow)
        if adds_to_dbias:
            _add_line(pointer(own.dscores, rows.dbias_at[first + row]) + first_key, lines[1], start, end)
    dv, dk = (keys.dv + low * width_pitch, width_pitch), (keys.dk + low * depth_pitch, depth_pitch)
    dq, k = (rows.result + first * depth_pitch, depth_pitch), (keys.k + low * depth_pitch, depth_pitch)
    multiply(dv, weights, dy, high - low, (plan.width, count, True), TRANSPOSED)
    multiply(dk, dscores, queries, high - low, (plan.depth, count, True), TRANSPOSED)
    multiply(dq, dscores, k, count, (plan.depth, high - low, True), AS_IS)


@routine
def _own_block(plan: Any, group: int, own_slice: int, at: int) -> tuple[int, int, int]:
    """The span of the chunk's block at `at`. Slices take blocks in turn, which is even under `causal`."""
    first = at * plan.slices + own_slice * plan.block_rows
    return group, first, minimum(plan.block_rows, plan.rows - first)


@routine
def _add_tile(plan: Any, call: Any, scratch: int, element: Any, tile: Any, count: int, early: bool) -> None:
    """`tile` is (group, first key, keys), and `count` the chunk's rows."""
    packed = False
    for first in range(0, count, plan.block_rows):
        block = first, minimum(plan.block_rows, count - first), tile[1], tile[2]
        reach = find_reach(plan, call, scratch, element, block)
        if reach[0] < reach[1]:
            if not packed:
                pack_keys(plan, call, scratch, element, tile, True)
                packed = True
            _add_block(plan, call, scratch, element, block, reach, early)


@routine
def _backward_group(
    plan: Any, call: Any, scratch: Any, element: Any, group: int, split: Any, early: bool
) -> None:
    (team, own_slice, part), own, shared = split, scratch.own, scratch.shared
    rows, keys = rows_in(plan.buffers, own, element), keys_in(plan.buffers, own, element)
    scale, count = positive_in(call.scale, element), 0
    dbias = target_of(plan.dbias, call.dbias, shared, own_slice) + team * plan.team_stride
    for at in range(0, plan.chunk_rows, plan.block_rows):
        span = _own_block(plan, group, own_slice, at)
        if span[2] > 0:
            _load_rows(plan, call, own, element, at, span, dbias)
            count += span[2]
    deltas = shared_deltas(plan, rows, shared, group, own_slice)
    if plan.sums_deltas and plan.keys > plan.key_tile and not early:
        join_deltas(plan, rows, count, deltas)
    dk, dk_target = (keys.dk, plan.depth_pitch), target_of(plan.dk, call.dk, shared, own_slice)
    dv, dv_target = (keys.dv, plan.width_pitch), target_of(plan.dv, call.dv, shared, own_slice)
    for first_key in range(part * plan.key_tile, plan.keys, plan.parts * plan.key_tile):
        tile = group, first_key, minimum(plan.key_tile, plan.keys - first_key)
        clear(dk, tile[2])
        clear(dv, tile[2])
        _add_tile(plan, call, own, element, tile, count, early)
        if not early:
            for key in range(tile[2]):
                rescale(keys.dk + key * dk[1], plan.depth, scale)
            scatter_rows(dk, keys.key_at, plan.dk.target, dk_target, tile, plan.depth, element)
            scatter_rows(dv, keys.key_at, plan.dv.target, dv_target, tile, plan.width, element)
    if early:
        copy_bytes(deltas + part * plan.chunk_rows, rows.delta, count * item_size(deltas))
        return
    for row in range(count):
        rescale(rows.result + row * dk[1], plan.depth, scale)
    dq_target = target_of(plan.dq, call.dq, shared, part)
    for at in range(0, count, plan.block_rows):
        dq, span = (rows.result + at * dk[1], dk[1]), _own_block(plan, group, own_slice, at)
        scatter_rows(dq, rows.place_at, plan.dq.target, dq_target, span, plan.depth, element)


@routine
def attention_backward(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    """Its passes clear dbias, sum the deltas, do the work, and sum the copies."""
    ends, compute = plan.schedule.pass_ends, compute_type(element)
    cleared, measured, worked = ends[0], ends[1], ends[2]
    if chunk < cleared:
        clear_dbias(plan.dbias, call.dbias, scratch.shared, chunk, compute)
    elif chunk < worked:
        early = chunk < measured
        rest, part = divide(chunk - (cleared if early else measured), plan.parts)
        rest, own_slice = divide(rest, plan.slices)
        unit, team = divide(rest, plan.teams)
        for member in range(team, plan.members, plan.teams):
            group = unit * plan.members + member
            _backward_group(plan, call, scratch, element, group, (team, own_slice, part), early)
    else:
        sum_copies(plan.dq, call.dq, scratch.shared, chunk - worked, compute)
        sum_copies(plan.dk, call.dk, scratch.shared, chunk - worked, compute)
        sum_copies(plan.dv, call.dv, scratch.shared, chunk - worked, compute)
        sum_copies(plan.dbias, call.dbias, scratch.shared, chunk - worked, compute)
