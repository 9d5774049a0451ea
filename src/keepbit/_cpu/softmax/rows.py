"""The numbers that forward keeps for each row of a tile, and the formulas that use them."""

import math
from typing import Any, NamedTuple

from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import exp_from, exp_origin, log, quick_exp_from
from keepbit._cpu.simd.lanes import any_lane, convert, fma, lanes, lanes_within, select, splat
from keepbit._cpu.simd.memory import load, load_like, pointers_in, store
from keepbit._cpu.simd.values import F64, I64, Element, Pointer, Record, Value


class Rows(NamedTuple):
    logits: Pointer  # the tile; without the log form, weights replace them
    caps: Pointer  # a `where` that all rows share, as +inf and -inf
    start: Pointer
    end: Pointer
    top: Pointer
    shift: Pointer  # with the next two, the origin of the exponential
    bias: Pointer
    floor: Pointer
    factor: Pointer  # 1 / total as two numbers; the log form has log(total) in the first
    factor_low: Pointer
    total: Pointer
    total_low: Pointer


@traced
def rows_in(buffers: Record, scratch: Value, element: Element) -> Any:
    others = {"start": I64, "end": I64, "total": F64, "total_low": F64}
    return pointers_in(Rows, buffers, scratch, element.compute, others)


@routine
def reset(rows: Any, count: int) -> None:
    for at in range(0, count, lanes(rows.top)):
        store(rows.top + at, splat(HIDDEN, rows.top))
        store(rows.total + at, splat(0.0, rows.top))
        store(rows.total_low + at, splat(0.0, rows.top))


@routine
def set_origins(rows: Any, count: int, rate: Any) -> bool:
    """Return whether any row has a shift."""
    any_shifted = False
    for at in range(0, count, lanes(rows.top)):
        shift, bias, floor = exp_origin(load(rows.top + at), rate)
        store(rows.shift + at, shift)
        store(rows.bias + at, bias)
        store(rows.floor + at, floor)
        any_shifted |= any_lane((shift != 0) & lanes_within(shift, 0, count - at))
    return any_shifted


@traced
def origins_at(rows: Any, at: Any) -> tuple[Value, ...]:
    return tuple(load(numbers + at) for numbers in (rows.shift, rows.bias, rows.floor))


@routine
def weights_of(logits: Any, origin: Any, rate: Any, quick: Any) -> Any:
    if quick:
        return quick_exp_from(logits, origin, rate)
    return select(logits == HIDDEN, 0.0, exp_from(logits, origin, rate))  # in a spoiled row too


@traced
def reciprocal(total: Value, model: Value) -> tuple[Value, Value]:
    """`1 / total` in `model`'s type, or 1 for an empty or spoiled row.

    Two numbers make a quotient all but correctly rounded, so that a lone element gives 1.
    """
    total = select(total > 0, total, 1.0)
    factor = convert(convert(1.0 / total, model), F64)
    return convert(factor, model), convert(fma(-factor, total, 1.0) * factor, model)


@routine
def set_factors(rows: Any, count: int, rate: Any, is_log: bool, quick: bool) -> bool:
    """Return whether a row is spoiled by NaN or +inf. Its origin is then NaN, and so are all its weights."""
    any_spoiled = False
    for at in range(0, count, lanes(rows.top)):
        top = load(rows.top + at)
        high, low = load_like(rows.total + at, top), load_like(rows.total_low + at, top)
        total = high + low
        spoiled, sound = total != total, total > 0
        if is_log:
            logarithm = log(total / convert(weights_of(top, origins_at(rows, at), rate, quick), F64))
            store(rows.factor + at, select(sound, logarithm, total))
        else:
            factor, factor_low = reciprocal(total, top)
            store(rows.factor + at, factor)
            store(rows.factor_low + at, factor_low)
            store(rows.shift + at, select(spoiled, math.nan, load(rows.shift + at)))
            any_spoiled |= any_lane(spoiled & lanes_within(top, 0, count - at))
    return any_spoiled


@traced
def probabilities(weights: Value, factor: Value, factor_low: Value) -> Value:
    return fma(weights, factor, weights * factor_low)


@traced
def log_probabilities(logits: Value, top: Value, logarithm: Value, coldness: Value) -> Value:
    """`coldness` is `1 / temperature`."""
    return select(logits == HIDDEN, HIDDEN, (logits - top) * coldness - logarithm)
