"""Masked softmax: find each row's maximum, sum its weights, and write the result."""

from typing import Any

from keepbit._cpu.logits import visible_range
from keepbit._cpu.simd.bridge import NO, YES, hot_routine, routine
from keepbit._cpu.simd.exp import exp_rate, positive_in, rate_for_rows
from keepbit._cpu.simd.lanes import compute_type, lanes
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import FLAG
from keepbit._cpu.softmax import across, along
from keepbit._cpu.softmax.rows import reset, rows_in, set_factors, set_origins
from keepbit._cpu.softmax.tiles import (
    can_stream,
    destination,
    fetch,
    flush,
    for_each_tile,
    line_of,
    segment_at,
    tile_offset,
)
from keepbit._cpu.stages import gather_alike, gather_flags, gather_floats


@routine
def _set_ranges(plan: Any, call: Any, rows: Any, tile: Any) -> None:
    query, lengths = tile_offset(plan.query, tile), tile_offset(plan.lengths, tile)
    for row in range(tile[2]):
        own_query, own_length = query + row * plan.query.row_stride, lengths + row * plan.lengths.row_stride
        rows.start[row], rows.end[row] = visible_range(
            call, own_query, own_length, plan.lengths.type_code, plan.length
        )


@hot_routine
def _form(plan: Any, call: Any, scratch: int, rows: Any, place: Any) -> Any:
    """Form a segment's logits, and return x's lines."""
    (tile, segment, element), buffers = place, plan.buffers
    x = fetch(plan, plan.x, call.x, place, pointer(element, scratch + buffers.x), gather_alike)
    bias_stage = pointer(compute_type(element), scratch + buffers.second)
    bias = fetch(plan, plan.second, call.bias, place, bias_stage, gather_floats)
    where = fetch(plan, plan.where, call.where, place, pointer(FLAG, scratch + buffers.where), gather_flags)
    sources = x, bias, where, positive_in(call.scale, element)
    if plan.across:
        across.form(plan, rows, tile[2], segment, sources)
    else:
        along.form(plan, rows, tile[2], segment, sources)
    return x


@routine
def _weigh(plan: Any, rows: Any, place: Any, rate: Any, mode: Any, coming: Any) -> None:
    if plan.across:
        across.weigh(plan, rows, place[0][2], place[1], rate, mode, coming)
    elif mode[1]:
        along.weigh(plan, rows, place[0][2], place[1], rate, mode[0], coming, YES)
    else:
        along.weigh(plan, rows, place[0][2], place[1], rate, mode[0], coming, NO)


@routine
def _streams(plan: Any, call: Any, out: Any, place: Any) -> bool:
    return call.out != call.x and call.out != call.bias and can_stream(plan, out, place[1][1])


@routine
def _forward_tile(plan: Any, call: Any, scratch: int, element: Any, tile: Any) -> None:
    rows, count, is_log = rows_in(plan.buffers, scratch, element), tile[2], call.log
    rate, rate_is_quick = rate_for_rows(exp_rate(call.temperature, element), plan.length)
    coldness = positive_in(1.0 / call.temperature, element)
    segmented = plan.segment < plan.length
    if plan.limited:
        _set_ranges(plan, call, rows, tile)
    reset(rows, count)
    x = pointer(element, 0), 0
    for start in range(0, plan.length, plan.segment):
        x = _form(plan, call, scratch, rows, (tile, segment_at(plan, start), element))
    quick = not set_origins(rows, count, rate) and rate_is_quick
    next_x = x[0] + count if plan.across else line_of(x, count), x[1]
    place = tile, segment_at(plan, 0), element
    out, in_steps = destination(plan, call.out, place, scratch), plan.length & 4 * lanes(element) - 1 == 0
    if quick and in_steps and not (is_log or segmented or plan.limited) and _streams(plan, call, out, place):
        if along.weigh_and_stream(plan, rows, count, rate, next_x, out):
            return
        _form(plan, call, scratch, rows, place)
    for start in range(0, plan.length, plan.segment):
        place = tile, segment_at(plan, start), element
        if segmented:
            _form(plan, call, scratch, rows, place)
        out = destination(plan, call.out, place, scratch)
        _weigh(
            plan,
            rows,
            place,
            rate,
            (is_log, quick),
            (next_x, next_x if _streams(plan, call, out, place) else out),
        )
    any_spoiled = set_factors(rows, count, rate, is_log, quick)
    for start in range(0, plan.length, plan.segment):
        place = tile, segment_at(plan, start), element
        out = destination(plan, call.out, place, scratch)
        if segmented or any_spoiled:
            _form(plan, call, scratch, rows, place)
            if not is_log:
                _weigh(plan, rows, place, rate, (False, quick and not any_spoiled), (next_x, out))
        if plan.across:
            across.write(plan, rows, count, place[1], out, is_log, coldness)
        else:
            along.write(plan, rows, count, place[1], out, is_log, coldness, _streams(plan, call, out, place))
        flush(plan, call.out, place, out)


@routine
def softmax(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    for_each_tile(plan, call, chunk, scratch.own, element, _forward_tile)
