"""Forward's three sweeps over a segment, with a row in each lane."""

from typing import Any

from keepbit._cpu.logits import HIDDEN, logits_at
from keepbit._cpu.simd.bridge import hot_routine
from keepbit._cpu.simd.lanes import lanes, maximum, select, splat
from keepbit._cpu.simd.memory import load, load_like, pointer, prefetch, store
from keepbit._cpu.simd.sums import add_to_stored_sum
from keepbit._cpu.softmax.rows import log_probabilities, origins_at, probabilities, weights_of
from keepbit._cpu.softmax.tiles import LINES_AHEAD, line_of


@hot_routine
def form(plan: Any, rows: Any, count: int, segment: Any, sources: Any) -> None:
    x, bias, where, scale = sources
    model, limited = splat(0.0, rows.top), plan.limited
    for number in range(segment[1]):
        line = line_of(x, number), line_of(bias, number), line_of(where, number), pointer(rows.caps, 0), scale
        next_x, next_where = line_of(x, number + LINES_AHEAD), line_of(where, number + LINES_AHEAD)
        formed, position = rows.logits + number * plan.pitch, segment[0] + number
        for at in range(0, count, lanes(model)):
            prefetch(next_x + at)
            prefetch(next_where + at)
            logits = logits_at(line, at, model)
            if limited:
                start, end = load_like(rows.start + at, model), load_like(rows.end + at, model)
                logits = select((start <= position) & (end > position), logits, HIDDEN)
            store(formed + at, logits)
            store(rows.top + at, maximum(logits, load(rows.top + at)))


@hot_routine
def weigh(plan: Any, rows: Any, count: int, segment: Any, rate: Any, mode: Any) -> None:
    keeps_logits, quick = mode
    for number in range(segment[1]):
        logits = rows.logits + number * plan.pitch
        for at in range(0, count, lanes(logits)):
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
