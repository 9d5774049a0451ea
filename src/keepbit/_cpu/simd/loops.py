"""Loops and branches for traced functions. Their bodies are traced once for each shape that they take."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from keepbit._cpu.simd.bridge import hot_routine, traced
from keepbit._cpu.simd.lanes import align_down, lanes_within, minimum, select, splat
from keepbit._cpu.simd.memory import load_like, prefetch_like, put, store
from keepbit._cpu.simd.values import I64, Element, Index, Pointer, Scalar, Value, as_value, builder, spread

_Work = TypeVar("_Work")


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
def when(condition: Value | int) -> Iterator[None]:
    """`if`, on a condition that is known only when the kernel runs."""
    with builder().if_then(as_value(condition).registers[0]):
        yield


def if_else(condition: Value | bool) -> Iterator[bool]:
    """`for flag in if_else(condition)` is a branch, and no loop: the kernel runs the body once.

    Python traces the body twice, with `flag` as `True` and as `False`, and `condition` picks between them.
    """
    with builder().if_else(as_value(condition).registers[0]) as branches:
        for known, branch in zip((True, False), branches, strict=True):
            with branch:
                yield known


def traced_apart(function: Callable[[_Work], None]) -> Callable[[_Work], None]:
    """`@traced`, but never inlined, so that its loops have the registers to themselves."""
    traced(function)

    def call(work: _Work) -> None:
        function(work)

    call.__qualname__ = function.__qualname__
    return hot_routine(call)


class Step(NamedTuple):
    """The elements from `at` that one turn of a loop works on."""

    at: Value
    like: Value  # a vector of as many lanes

    @classmethod
    def single(cls, at: Index) -> "Step":
        """One element, which loads as a number."""
        return cls(as_value(at), as_value(0.0))

    def splat(self, number: Scalar) -> Value:
        return splat(number, self.like)

    def load(self, source: Pointer) -> Value:
        return load_like(source + self.at, self.like)

    def store(self, destination: Pointer, value: Value, streams: Value | bool | None = None) -> None:
        """Past the caches if it `streams`. That needs an aligned destination, and `fence` afterwards."""
        if streams is None:
            store(destination + self.at, value)
        else:
            put(destination + self.at, value, streams)

    def within(self, start: Index, end: Index) -> Value:
        """A mask of the lanes whose elements lie from `start` up to `end`."""
        return lanes_within(self.like, start - self.at, end - self.at)

    def prefetch(self, *sources: Pointer) -> None:
        for source in sources:
            prefetch_like(source + self.at, self.like)


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """`while`, on a condition that is known only when the kernel runs."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().registers[0], body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def _count_up(at: Variable, end: Value, stride: Index) -> Iterator[Value]:
    """Trace the caller's body once, as a loop that runs while `at` is below `end`."""
    with as_long_as(lambda: at.value < end):
        yield (position := at.value)
        at.value = position + stride


def count_up(start: Index, end: Index, stride: Index = 1) -> Iterator[Value]:
    """`range`, with bounds that are known only when the kernel runs."""
    return _count_up(Variable(as_value(start).to(I64)), as_value(end).to(I64), stride)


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


def exact_runs(
    kind: Element | Pointer,
    count: Index,
    narrower: tuple[int, ...] = (8, 4, 1),
    wider: tuple[int, ...] = (),
    is_dense: Value | bool | None = None,
) -> Iterator[tuple[Value, Value, Value]]:
    """Cut `count` elements into runs of ever narrower vectors: `wider` registers, one, and `narrower` lanes.

    The caller's body gets zeros of that width, and the run's start and end. It is skipped for an empty run.
    Where `is_dense` is given and false, the elements lie apart, and all go one by one.
    """
    register, start = splat(0.0, kind), as_value(0)
    whole = [splat(0.0, kind, registers) for registers in (*wider, 1)]
    parts = [spread(0.0, register.element, lanes) for lanes in narrower if lanes < register.lanes]
    for zeros in whole + parts:
        end = align_down(count, zeros.lanes)
        if is_dense is not None and zeros.lanes > 1:
            end = select(is_dense, end, 0)
        with when(start < end):
            yield zeros, start, end
        start = end


def exact_steps(kind: Element | Pointer, count: Index) -> Iterator[Step]:
    """Cover `count` elements once each, and no others: by registers, and the rest one by one."""
    for zeros, start, end in exact_runs(kind, count, (1,)):
        for at in count_up(start, end, zeros.lanes):
            yield Step(at, zeros)
