"""Loops and branches for traced functions. Their bodies are traced once for each shape that they take."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.simd.lanes import minimum, splat
from keepbit._cpu.simd.memory import load_like, prefetch_like, store
from keepbit._cpu.simd.values import I64, Element, Index, Pointer, Scalar, Value, as_value, builder


class Variable:
    """A value that a loop or a branch changes. A Python name would keep only what was traced last."""

    def __init__(self, first: Value) -> None:
        self._like = first
        with builder().goto_entry_block():
            builder().position_at_start(builder().block)
            self._slots = [builder().alloca(register.type) for register in first.registers]
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._like.element, self._like.width, [builder().load(slot) for slot in self._slots])

    @value.setter
    def value(self, new: Value) -> None:
        for register, slot in zip(new.registers, self._slots, strict=True):
            builder().store(register, slot)


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """`if`, on a condition that is known only when the kernel runs."""
    with builder().if_then(as_value(condition).registers[0]):
        yield


class Step(NamedTuple):
    """The elements from `at` that one turn of a loop works on."""

    at: Value
    like: Value  # a vector of as many lanes

    def splat(self, number: Scalar) -> Value:
        return splat(number, self.like)

    def load(self, source: Pointer) -> Value:
        return load_like(source + self.at, self.like)

    def store(self, destination: Pointer, value: Value) -> None:
        store(destination + self.at, value)

    def prefetch(self, source: Pointer) -> None:
        prefetch_like(source + self.at, self.like)


def _count_up(at: Variable, end: Value, stride: int) -> Iterator[Value]:
    """Trace the caller's body once, as a loop that runs while `at` is below `end`."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    position = at.value
    builder().cbranch((position < end).registers[0], body, after)
    builder().position_at_end(body)
    yield position
    at.value = position + stride
    builder().branch(test)
    builder().position_at_end(after)


def vector_steps(
    kind: Element | Pointer, start: Index, end: Index, *, registers: int = 4, limit: Index | None = None
) -> Iterator[Step]:
    """Cover `start` up to `end`: several `registers` at a time while they fit, and then one.

    The last step may run past `end`, into the padding that scratch has. An array with none gives its size as
    `limit`, at least one register: the last step then moves back to stay inside, and repeats some elements.
    """
    narrow, wide = splat(0.0, kind), splat(0.0, kind, registers)
    at, end = Variable(as_value(start).to(I64)), as_value(end).to(I64)
    if registers > 1:
        spare = wide.lanes - (narrow.lanes if limit is None else 1)
        for position in _count_up(at, end - spare, wide.lanes):
            yield Step(position, wide)
    for position in _count_up(at, end, narrow.lanes):
        yield Step(position if limit is None else minimum(position, limit - narrow.lanes), narrow)
