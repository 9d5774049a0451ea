"""Attention's forward pass. Where the keys are cut into parts, a second pass joins the parts."""

from typing import Any

from keepbit._cpu.attention.blocks import clear_outside, draw_block, find_reach, form_block, row_span
from keepbit._cpu.attention.keys import pack_keys
from keepbit._cpu.attention.scratch import (
    block_in,
    clear,
    describe_rows,
    keys_in,
    locate,
    rescale,
    rows_in,
    scatter_rows,
)
from keepbit._cpu.bits import kept, word_of
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.products import AS_IS, multiply
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import (
    add_lanes,
    add_registers,
    convert,
    divide,
    item_size,
    lanes,
    lanes_within,
    maximum,
    minimum,
    select,
    splat,
)
from keepbit._cpu.simd.memory import copy_bytes, load, load_like, pointer, store


@routine
def _origin(top: Any) -> Any:
    return select(top == HIDDEN, 0.0, top)


@hot_routine
def _raise_tops(rows: Any, first: int, count: int, new_top: Any) -> None:
    """Take in new maxima, and leave in `new_top` the factor by which each row's sums shrink."""
    for at in range(0, count, lanes(new_top)):
        old = load(rows.top + (first + at))
        top = select(lanes_within(old, 0, count - at), maximum(load(new_top + at), old), old)
        store(rows.top + (first + at), top)
        store(new_top + at, select(top == old, 1.0, exp_below(old, _origin(top))))


@routine
def _weigh(line: Any, at: int, origin: float, mask: Any, model: Any) -> Any:
    """Replace logits by weights after dropout, and return the sum of those before it."""
    weights = exp_below(load_like(line + at, model), origin)
    store(line + at, kept(weights, mask[0], mask[1] + at))
    return add_registers(weights)


@hot_routine
def _add_block(plan: Any, call: Any, scratch: int, element: Any, block: Any, reach: Any) -> None:
    rows, own = rows_in(plan.buffers, scratch, element), block_in(plan.buffers, scratch, element)
    (first, count, _, _), (low, high), pitch = block, reach, plan.width_pitch
    words = draw_block(plan, call, scratch, element, block, reach)
    form_block(plan, call, scratch, element, block, reach)
    _raise_tops(rows, first, count, own.new_top)
    narrow, wide = splat(0.0, element), word_of(element)
    for row in range(count):
        at, _, end = row_span(rows, block, row, reach)
        line, mask = own.scores + row * plan.key_pitch, (words, own.first_bit[row])
        origin, shrink, total = _origin(rows.top[first + row]), own.new_top[row], narrow
        clear_outside(line, at, end, reach)
        while at + lanes(wide) - lanes(narrow) < end:
            total += _weigh(line, at, origin, mask, wide)
            at += lanes(wide)
        while at < end:
            total += _weigh(line, at, origin, mask, narrow)
            at += lanes(narrow)
        if shrink != 1 and rows.total[first + row] != 0:
            rescale(rows.result + (first + row) * pitch, plan.width, shrink)
        rows.total[first + row] = rows.total[first + row] * shrink + add_lanes(total)
    weights, values = (
        (own.scores + low, plan.key_pitch),
        keys_in(plan.buffers, scratch, element).v + low * pitch,
    )
    multiply(
        (rows.result + first * pitch, pitch),
        weights,
        (values, pitch),
        count,
        (plan.width, high - low, True),
        AS_IS,
    )


@routine
def _attend(plan: Any, call: Any, scratch: int, element: Any, span: Any, part: int) -> None:
    group, _, count = span
    describe_rows(plan, call, scratch, element, 0, span)
    for first_key in range(part * plan.key_tile, plan.keys, plan.parts * plan.key_tile):
        keys, packed = minimum(plan.key_tile, plan.keys - first_key), False
        for first in range(0, count, plan.block_rows):
            block = first, minimum(plan.block_rows, count - first), first_key, keys
            reach = find_reach(plan, call, scratch, element, block)
            if reach[0] < reach[1]:
                if not packed:
                    pack_keys(plan, call, scratch, element, (group, first_key, keys), False)
                    packed = True
                _add_block(plan, call, scratch, element, block, reach)


@routine
def _partial_sums(plan: Any, shared: Any, number: int) -> Any:
    """Where one part leaves its maxima, totals and results."""
    top = shared + number * plan.chunk_rows * (plan.width_pitch + 2)
    return top, top + plan.chunk_rows, top + 2 * plan.chunk_rows


@routine
def _join_part(plan: Any, rows: Any, count: int, partial: Any) -> None:
    tops, totals, results = partial
    for row in range(count):
        top, offset = maximum(tops[row], rows.top[row]), row * plan.width_pitch
        shrink, other_shrink = exp_below(rows.top[row], _origin(top)), exp_below(tops[row], _origin(top))
        rows.top[row], rows.total[row] = top, rows.total[row] * shrink + totals[row] * other_shrink
        for at in range(offset, offset + plan.width, lanes(tops)):
            store(rows.result + at, load(rows.result + at) * shrink + load(results + at) * other_shrink)


@routine
def _finish(plan: Any, call: Any, rows: Any, element: Any, span: Any) -> None:
    locate(rows.place_at, plan.stats, call.stats, span)
    keep_scale = convert(call.keep_scale, element)
    for row in range(span[2]):
        stats = pointer(rows.top, rows.place_at[row])
        stats[0], stats[1] = rows.top[row], rows.total[row]
        # With no maximum, the row is empty or every logit is NaN, and its sums are the answer as they stand.
        if rows.top[row] != HIDDEN:
            rescale(rows.result + row * plan.width_pitch, plan.width, keep_scale / rows.total[row])
    scatter_rows(
        (rows.result, plan.width_pitch), rows.place_at, plan.out, call.out, span, plan.width, element
    )


@routine
def attention(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    rows, joining = rows_in(plan.buffers, scratch.own, element), chunk >= plan.schedule.pass_ends[0]
    unit, part = (chunk - plan.schedule.pass_ends[0], 0) if joining else divide(chunk, plan.parts)
    group, own_slice = divide(unit, plan.slices)
    first = (
        plan.slices - 1 - own_slice
    ) * plan.chunk_rows  # the last rows first: under `causal` they take longest
    count, shared = minimum(plan.chunk_rows, plan.rows - first), pointer(rows.top, scratch.shared)
    clear((rows.result, plan.width_pitch), count + 1)
    for row in range(count):
        rows.top[row], rows.total[row] = HIDDEN, 0.0
    if joining:
        for number in range(unit * plan.parts, (unit + 1) * plan.parts):
            _join_part(plan, rows, count, _partial_sums(plan, shared, number))
    else:
        _attend(plan, call, scratch.own, element, (group, first, count), part)
    if joining or plan.parts == 1:
        _finish(plan, call, rows, element, (group, first, count))
    else:
        (tops, totals, results), size = _partial_sums(plan, shared, chunk), count * item_size(shared)
        copy_bytes(tops, rows.top, size)
        copy_bytes(totals, rows.total, size)
        copy_bytes(results, rows.result, size * plan.width_pitch)
