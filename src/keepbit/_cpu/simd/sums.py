"""Sums whose error does not grow with their length.

Float32 terms are safe in float64. For float64 terms, a second number collects the rounding errors.
"""

from typing import NamedTuple

from keepbit._cpu.simd.lanes import add_lanes, add_registers
from keepbit._cpu.simd.loops import Variable
from keepbit._cpu.simd.memory import load_like, pointer, store
from keepbit._cpu.simd.values import F64, Element, Index, Pointer, Value, Vector, spread


def _rounding_error(first: Value, second: Value, total: Value) -> Value:
    absorbed = total - first
    return (first - (total - absorbed)) + (second - absorbed)


class RunningSum:
    """One sum in registers, to which a loop adds vectors."""

    def __init__(self, element: Element) -> None:
        zero = spread(0.0, F64, element.lanes)
        self._sum = Variable(zero)
        self._error = Variable(zero) if element == F64 else None

    def add(self, terms: Vector) -> None:
        before, term = self._sum.value, add_registers(terms).to(F64)
        self._sum.value = total = before + term
        if self._error:
            self._error.value += _rounding_error(before, term, total)

    def total(self) -> Value:
        return add_lanes(self._sum.value + self._error.value if self._error else self._sum.value)


class StoredSums(NamedTuple):
    """An array of sums in memory. Each method works on one sum, or on one register of them, from `at`."""

    sums: Pointer
    errors: Pointer | None

    def clear(self, at: Index, like: Value) -> None:
        for numbers in filter(None, self):
            store(numbers + at, spread(0.0, F64, like.width))

    def add(self, at: Index, terms: Value) -> None:
        before, term = load_like(self.sums + at, terms), terms.to(F64)
        store(self.sums + at, total := before + term)
        if self.errors:
            store(self.errors + at, load_like(self.errors + at, term) + _rounding_error(before, term, total))

    def total(self, at: Index, like: Value) -> Value:
        sums = load_like(self.sums + at, like)
        return sums + load_like(self.errors + at, like) if self.errors else sums


def stored_sums(sums: Index, errors: Index, element: Element) -> StoredSums:
    """From two addresses, for terms of this type."""
    return StoredSums(pointer(F64, sums), pointer(F64, errors) if element == F64 else None)
