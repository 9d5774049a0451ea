"""Sums whose error does not grow with their length. A sum is a pair (high, low) of float64."""

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import add_lanes, add_registers
from keepbit._cpu.simd.memory import load_like, read, store
from keepbit._cpu.simd.values import F64, Pointer, Value, spread


@traced
def empty_sum(model: Value) -> tuple[Value, Value]:
    zero = spread(0.0, F64, model.width)
    return zero, zero


@traced
def add_to_sum(total: tuple[Value, Value], terms: Value) -> tuple[Value, Value]:
    """Float32 terms are safe in float64; for float64 terms, `low` collects the rounding errors."""
    (high, low), term = total, add_registers(terms).to(F64)
    result = high + term
    if terms.element == F64:
        absorbed = result - high
        low += (high - (result - absorbed)) + (term - absorbed)
    return result, low


@traced
def add_to_stored_sum(high: Pointer, low: Pointer, terms: Value) -> None:
    """As `add_to_sum`, for one sum or one register of sums in memory."""
    total = add_to_sum((load_like(high, terms), load_like(low, terms)), terms)
    store(high, total[0])
    if terms.element == F64:
        store(low, total[1])


@traced
def sum_of_lanes(total: tuple[Value, Value], model: Value) -> Value:
    """`model` has the type of the terms."""
    return add_lanes(total[0] + total[1] if model.element == F64 else total[0])


@traced
def add_lanes_to_stored_sum(high: Pointer, low: Pointer, total: tuple[Value, Value], model: Value) -> None:
    """Add all lanes of `total` to one sum in memory. `model` has the type of the terms."""
    if model.element == F64:
        add_to_stored_sum(high, low, sum_of_lanes(total, model))
    else:
        store(high, read(high, 0) + sum_of_lanes(total, model))
