"""Forward's three sweeps over a segment, with a row in each lane."""

from typing import Any

from keepbit._cpu.logits import HIDDEN, logits_at
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.lanes import lanes, maximum, select, splat
from keepbit._cpu.simd.memory import load, load_like, pointer, prefetch, prefetch_like, store
from keepbit._cpu.simd.sums import add_to_stored_sum
from keepbit._cpu.softmax.rows import log_probabilities, origins_at, probabilities, weights_of
from keepbit._cpu.softmax.tiles import LINES_AHEAD, line_of


@routine
def _form_step(rows: Any, formed: Any, line: Any, at: int, position: int, limited: bool, model: Any) -> None:
    logits = logits_at(line, at, model)
    if limited:
        start, end = load_like(rows.start + at, model), load_like(rows.end + at, model)
        logits = select((start <= position) & (end > position), logits, HIDDEN)
    store(formed + at, logits)
    store(rows.top + at, maximum(logits, load_like(rows.top + at, model)))


@hot_routine
def form(plan: Any, rows: Any, count: int, segment: Any, sources: Any) -> None:
    x, bias, where, scale = sources
    narrow, wide, limited = splat(0.0, rows.top), splat(0.0, rows.top, 4), plan.limited
    for number in range(segment[1]):
        line = line_of(x, number), line_of(bias, number), line_of(where, number), pointer(rows.caps, 0), scale
        next_x, next_where = line_of(x, number + LINES_AHEAD), line_of(where, number + LINES_AHEAD)
        formed, position, at = rows.logits + number * plan.pitch, segment[0] + number, 0
        while at + lanes(wide) <= count:
            prefetch_like(next_x + at, wide)
            prefetch_like(next_where + at, wide)
            _form_step(rows, formed, line, at, position, limited, wide)
            at += lanes(wide)
        while at < count:
            _form_step(rows, formed, line, at, position, limited, narrow)
            at += lanes(narrow)


@hot_routine
def weigh(plan: Any, rows: Any, count: int, segment: Any, rate: Any, mode: Any, coming: Any) -> None:
    """`coming` has the lines of the next tile's x and of this tile's output, to fetch meanwhile."""
    keeps_logits, quick = mode
    for number in range(segment[1]):
        logits = rows.logits + number * plan.pitch
        next_x, out = line_of(coming[0], number), line_of(coming[1], number)
        for at in range(0, count, lanes(logits)):
            prefetch(next_x + at)
            prefetch(out + at)
            weights = weights_of(load(logits + at), origins_at(rows, at), rate, quick)
            if not keeps_logits:
                store(logits + at, weights)
            add_to_stored_sum(rows.total + at, rows.total_low + at, weights)


@hot_routine
def write(plan: Any, rows: Any, count: int, segment: Any, lines: Any, is_log: bool, coldness: float) -> None:
    for number in range(segment[1]):
        source, out = rows.logits + number * plan.pitch, line_of(lines, number)
        next_out = line_of(lines, number + LINES_AHEAD)
        for at in range(0, count, lanes(source)):
            prefetch(next_out + at)
            values, factor = load(source + at), load(rows.factor + at)
            if is_log:
                store(out + at, log_probabilities(values, load(rows.top + at), factor, coldness))
            else:
                store(out + at, probabilities(values, factor, load(rows.factor_low + at)))
