"""Forward's three sweeps over a segment, with the lanes along each row."""

from typing import Any

from keepbit._cpu.logits import HIDDEN, form_logits
from keepbit._cpu.simd.bridge import YES, hot_routine, routine
from keepbit._cpu.simd.lanes import clamp, lanes, max_lanes, maximum, minimum, select, splat
from keepbit._cpu.simd.memory import address, load_like, pointer, prefetch, prefetch_like, put, store
from keepbit._cpu.simd.sums import add_lanes_to_stored_sum, add_to_sum, empty_sum, sum_of_lanes
from keepbit._cpu.softmax.rows import log_probabilities, probabilities, reciprocal, weights_of
from keepbit._cpu.softmax.tiles import line_of


@routine
def _span(limited: bool, rows: Any, row: int, segment: Any) -> tuple[int, int, int]:
    """The first vector to work on, and the visible start and end, all within the segment."""
    offset, count = segment
    if not limited:
        return 0, 0, count
    start, end = clamp(rows.start[row] - offset, 0, count), clamp(rows.end[row] - offset, 0, count)
    if start == end:
        return 0, 0, 0
    return maximum(minimum(start, count - lanes(rows.top)), 0) & -lanes(rows.top), start, end


@hot_routine
def form(plan: Any, rows: Any, count: int, segment: Any, sources: Any) -> None:
    x, bias, where, scale = sources
    readable = maximum(segment[1], lanes(rows.top))
    caps = pointer(rows.caps, 0)
    if address(where[0]) != 0 and where[1] == 0 and count > 2:
        for at in range(0, readable, lanes(caps)):
            inside = minimum(at, readable - lanes(caps))
            shown = load_like(where[0] + inside, splat(0.0, caps)) != 0
            store(rows.caps + inside, select(shown, splat(-HIDDEN, caps), HIDDEN))
        caps, where = rows.caps, (pointer(where[0], 0), 0)
    limited, pitch = plan.limited, plan.pitch
    for row in range(count):
        first, start, end = _span(limited, rows, row, segment)
        line = line_of(x, row), line_of(bias, row), line_of(where, row), caps, scale
        top = form_logits(rows.logits + row * pitch, line, first, start, end, readable)
        rows.top[row] = maximum(rows.top[row], max_lanes(top))


@hot_routine
def weigh(
    plan: Any, rows: Any, count: int, segment: Any, rate: Any, keeps_logits: bool, coming: Any, quick: Any
) -> None:
    """`coming` has the lines of the next tile's x and of this tile's output, to fetch meanwhile."""
    narrow, wide = splat(0.0, rows.top), splat(0.0, rows.top, 4)
    limited, pitch = plan.limited, plan.pitch
    for row in range(count):
        at, _, end = _span(limited, rows, row, segment)
        logits, origin = rows.logits + row * pitch, (rows.shift[row], rows.bias[row], rows.floor[row])
        next_x, out, total = line_of(coming[0], row), line_of(coming[1], row), empty_sum(narrow)
        while at + lanes(wide) - lanes(narrow) < end:
            prefetch_like(next_x + at, wide)
            prefetch_like(out + at, wide)
            step = weights_of(load_like(logits + at, wide), origin, rate, quick)
            if not keeps_logits:
                store(logits + at, step)
            total = add_to_sum(total, step)
            at += lanes(wide)
        while at < end:
            prefetch(next_x + at)
            prefetch(out + at)
            weights = weights_of(load_like(logits + at, narrow), origin, rate, quick)
            if not keeps_logits:
                store(logits + at, weights)
            total = add_to_sum(total, weights)
            at += lanes(narrow)
        add_lanes_to_stored_sum(rows.total + row, rows.total_low + row, total, narrow)


@routine
def _fill(out: Any, start: int, end: int, value: Any, streaming: bool) -> None:
    """The last vector steps back, over elements that are written afterwards."""
    for at in range(start, end, lanes(value)):
        put(out + minimum(at, end - lanes(value)), value, streaming)


@routine
def _result(source: Any, numbers: Any, is_log: bool, model: Any) -> Any:
    factor, factor_low, top, coldness = numbers
    if is_log:
        return log_probabilities(load_like(source, model), top, factor, coldness)
    return probabilities(load_like(source, model), factor, factor_low)


@hot_routine
def write(
    plan: Any, rows: Any, count: int, segment: Any, lines: Any, is_log: bool, coldness: float, streaming: bool
) -> None:
    hidden, wide = splat(HIDDEN if is_log else 0.0, rows.top), splat(0.0, rows.top, 4)
    writable = maximum(segment[1], lanes(hidden))
    limited, pitch = plan.limited, plan.pitch
    for row in range(count):
        at, _, end = _span(limited, rows, row, segment)
        source, out = rows.logits + row * pitch, line_of(lines, row)
        numbers = rows.factor[row], rows.factor_low[row], rows.top[row], coldness
        if limited:
            end = minimum((end + lanes(hidden) - 1) & -lanes(hidden), writable)
            _fill(out, 0, at, hidden, streaming)
            _fill(out, end, writable, hidden, streaming)
        while at + lanes(wide) <= end:
            put(out + at, _result(source + at, numbers, is_log, wide), streaming)
            at += lanes(wide)
        while at < end:
            inside = minimum(at, writable - lanes(hidden))
            put(out + inside, _result(source + inside, numbers, is_log, hidden), streaming)
            at += lanes(hidden)


@hot_routine
def weigh_and_stream(plan: Any, rows: Any, count: int, rate: Any, next_x: Any, lines: Any) -> bool:
    """`weigh` and `write` at once, for rows of whole steps that need only the quick exponential.

    Each row is streamed out while the next is weighed, so that memory and arithmetic are both busy. Return
    false if a row is spoiled, and must be written again.
    """
    length, pitch, wide, all_sound = plan.length, plan.pitch, splat(0.0, rows.top, 4), True
    factor = factor_low = rows.top[0]
    for row in range(count + 1):
        logits, coming, out = rows.logits + row * pitch, line_of(next_x, row), line_of(lines, row - 1)
        origin, total = (rows.shift[row], rows.bias[row], rows.floor[row]), empty_sum(wide)
        for at in range(0, length, lanes(wide)):
            if row > 0:
                put(out + at, probabilities(load_like(logits + (at - pitch), wide), factor, factor_low), True)
            if row < count:
                prefetch_like(coming + at, wide)
                step = weights_of(load_like(logits + at, wide), origin, rate, YES)
                store(logits + at, step)
                total = add_to_sum(total, step)
        row_total = sum_of_lanes(total, wide)
        factor, factor_low = reciprocal(row_total, wide)
        all_sound &= row_total == row_total
    return all_sound
