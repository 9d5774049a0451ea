"""Masked softmax's gradient: one sum for each row, and then a formula for each element."""

from typing import Any

from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.exp import exp_below, positive_in
from keepbit._cpu.simd.lanes import convert, lanes, lanes_within, maximum, minimum, select, splat
from keepbit._cpu.simd.memory import (
    fill_bytes,
    load_like,
    pointer,
    prefetch,
    prefetch_like,
    put,
    shifted,
    store,
)
from keepbit._cpu.simd.sums import add_lanes_to_stored_sum, add_to_stored_sum, add_to_sum, empty_sum
from keepbit._cpu.simd.values import F64
from keepbit._cpu.softmax.tiles import (
    LINES_AHEAD,
    can_stream,
    destination,
    fetch,
    flush,
    for_each_tile,
    line_of,
    segment_at,
)
from keepbit._cpu.stages import gather_alike

_BYTES_AHEAD = 2048


@routine
def _terms(y: Any, dy: Any, is_log: bool, model: Any) -> Any:
    results, gradients = load_like(y, model), load_like(dy, model)
    if is_log:
        return select(results == HIDDEN, 0.0, gradients)
    return select(results == 0, 0.0, gradients * results)


@routine
def _gradient(line: Any, at: int, total: Any, rule: Any, model: Any) -> Any:
    (y, dy, out), (is_log, accumulate, factor) = line, rule
    results, gradients = load_like(y + at, model), load_like(dy + at, model)
    if is_log:
        # No log-probability is above 0; the cap only keeps other input from wrapping the exponent.
        dx = select(
            results == HIDDEN, 0.0, (gradients - exp_below(minimum(88.0, results), 0.0) * total) * factor
        )
    else:
        dx = select(results == 0, 0.0, (gradients - total) * results * factor)
    if accumulate:
        dx += load_like(out + at, model)
    return dx


@hot_routine
def _sum_along(y: Any, dy: Any, totals: Any, rows: int, count: int, is_log: bool) -> None:
    narrow, wide = splat(0.0, y[0]), splat(0.0, y[0], 4)
    for row in range(rows):
        own_y, own_dy, total, at = line_of(y, row), line_of(dy, row), empty_sum(narrow), 0
        while at + lanes(wide) <= count:
            prefetch_like(shifted(own_y + at, _BYTES_AHEAD), wide)
            prefetch_like(shifted(own_dy + at, _BYTES_AHEAD), wide)
            total = add_to_sum(total, _terms(own_y + at, own_dy + at, is_log, wide))
            at += lanes(wide)
        while at < count:
            inside = maximum(minimum(at, count - lanes(narrow)), 0)
            terms = _terms(own_y + inside, own_dy + inside, is_log, narrow)
            total = add_to_sum(total, select(lanes_within(narrow, at - inside, count - inside), terms, 0.0))
            at += lanes(narrow)
        add_lanes_to_stored_sum(totals[0] + row, totals[1] + row, total, narrow)


@hot_routine
def _write_along(lines: Any, totals: Any, rows: int, count: int, rule: Any, streaming: bool) -> None:
    y, dy, out = lines
    narrow, wide = splat(0.0, y[0]), splat(0.0, y[0], 4)
    last = maximum(count - lanes(narrow), 0)
    for row in range(rows):
        line, at = (line_of(y, row), line_of(dy, row), line_of(out, row)), 0
        next_y, next_dy = line_of(y, row + rows), line_of(dy, row + rows)
        total = convert(totals[0][row] + totals[1][row], narrow)
        # The last vector overlaps the one before, so it is read before the output can replace an input.
        ending = _gradient(line, last, total, rule, narrow)
        while at + lanes(wide) <= count:
            prefetch_like(next_y + at, wide)
            prefetch_like(next_dy + at, wide)
            if not streaming:
                prefetch_like(shifted(line[2] + at, _BYTES_AHEAD), wide)
            put(line[2] + at, _gradient(line, at, total, rule, wide), streaming)
            at += lanes(wide)
        while at < last:
            put(line[2] + at, _gradient(line, at, total, rule, narrow), streaming)
            at += lanes(narrow)
        if at < count:
            put(line[2] + last, ending, streaming)


@hot_routine
def _sum_across(y: Any, dy: Any, totals: Any, rows: int, count: int, is_log: bool) -> None:
    model = splat(0.0, y[0])
    for number in range(count):
        own_y, own_dy = line_of(y, number), line_of(dy, number)
        for at in range(0, rows, lanes(model)):
            prefetch(line_of(y, number + LINES_AHEAD) + at)
            prefetch(line_of(dy, number + LINES_AHEAD) + at)
            add_to_stored_sum(totals[0] + at, totals[1] + at, _terms(own_y + at, own_dy + at, is_log, model))


@hot_routine
def _write_across(lines: Any, totals: Any, rows: int, count: int, rule: Any) -> None:
    y, dy, out = lines
    model = splat(0.0, y[0])
    for number in range(count):
        line = line_of(y, number), line_of(dy, number), line_of(out, number)
        for at in range(0, rows, lanes(model)):
            prefetch(line_of(out, number + LINES_AHEAD) + at)
            total = convert(load_like(totals[0] + at, model) + load_like(totals[1] + at, model), model)
            store(line[2] + at, _gradient(line, at, total, rule, model))


@routine
def _fetch_inputs(plan: Any, call: Any, scratch: int, place: Any) -> Any:
    y_stage, dy_stage = (
        pointer(place[2], scratch + plan.buffers.x),
        pointer(place[2], scratch + plan.buffers.second),
    )
    y = fetch(plan, plan.x, call.y, place, y_stage, gather_alike)
    return y, fetch(plan, plan.second, call.dy, place, dy_stage, gather_alike)


@routine
def _backward_tile(plan: Any, call: Any, scratch: int, element: Any, tile: Any) -> None:
    totals = pointer(F64, scratch + plan.buffers.total), pointer(F64, scratch + plan.buffers.total_low)
    rows, rule = tile[2], (call.log, call.accumulate, positive_in(call.scale / call.temperature, element))
    fill_bytes(totals[0], 0, 8 * (rows + lanes(element)))
    fill_bytes(totals[1], 0, 8 * (rows + lanes(element)))
    y = dy = pointer(element, 0), 0
    for start in range(0, plan.length, plan.segment):
        segment = segment_at(plan, start)
        y, dy = _fetch_inputs(plan, call, scratch, (tile, segment, element))
        if plan.across:
            _sum_across(y, dy, totals, rows, segment[1], call.log)
        else:
            _sum_along(y, dy, totals, rows, segment[1], call.log)
    for start in range(0, plan.length, plan.segment):
        segment = segment_at(plan, start)
        place = tile, segment, element
        if plan.segment < plan.length:
            y, dy = _fetch_inputs(plan, call, scratch, place)
        out = destination(plan, call.out, place, scratch)
        if call.accumulate:
            fetch(plan, plan.out, call.out, place, out[0], gather_alike)
        if plan.across:
            _write_across((y, dy, out), totals, rows, segment[1], rule)
        else:
            is_read = call.accumulate or call.out == call.y or call.out == call.dy
            _write_along(
                (y, dy, out),
                totals,
                rows,
                segment[1],
                rule,
                not is_read and can_stream(plan, out, segment[1]),
            )
        flush(plan, call.out, place, out)


@routine
def softmax_backward(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    for_each_tile(plan, call, chunk, scratch.own, element, _backward_tile)
