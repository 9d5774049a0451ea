"""Softmax within segments, and its backward. Nothing is sorted: the rows stream past a table of the segments.

    forward    out = exp(x - max) / sum(exp(x - max))
    backward   out = y * (dy - sum(dy * y))

A maximum or a sum takes two passes. Each part of the rows scans into a table of its own, and then the tables
are joined into the first. A last pass writes the results.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.graph.nodes import index_at
from keepbit._cpu.graph.plan import SegmentCall, SegmentPlan
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import maximum, minimum, select
from keepbit._cpu.simd.loops import Step, count_up, either, exact_runs, exact_steps
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F64, Element, Index, Pointer, Value, Vector
from keepbit._cpu.threads.records import Scratch


class _Work(NamedTuple):
    plan: SegmentPlan
    call: SegmentCall
    element: Element
    shared: int


class _Row(NamedTuple):
    """One row of the data, and its segment's rows in the tables."""

    x: Pointer
    dy: Pointer
    y: Pointer
    out: Pointer
    maxima: Pointer
    sums: Pointer  # in float64, since a hub's are long


def _tables(work: _Work, part: Index) -> tuple[Pointer, Pointer]:
    plan = work.plan
    first = part * (plan.segments + 1) * plan.columns
    maxima = pointer(work.element.compute, work.shared + plan.tables.maxima)
    return maxima + first, pointer(F64, work.shared + plan.tables.sums) + first


def _steps(
    work: _Work, number: Index, size: Index, tables: tuple[Pointer, Pointer]
) -> Iterator[tuple[_Row, Step, Value]]:
    """Over the columns of each row in one run of `size` rows, with whether its index is in range."""
    plan, call = work.plan, work.call
    columns, segments, index, is_wide = plan.columns, plan.segments, call.index, plan.is_wide
    arrays = [pointer(work.element, array) for array in (call.x, call.dy, call.y, call.out)]
    first, end = number * size, minimum((number + 1) * size, plan.rows)
    for zeros, start, stop in exact_runs(work.element, columns):
        for row in count_up(first, end):
            segment = index_at(index, is_wide, row, segments)
            own = _Row(
                *(array + row * columns for array in arrays), *(table + segment * columns for table in tables)
            )
            for at in count_up(start, stop, zeros.lanes):
                yield own, Step(at, zeros), segment < segments


def _weights(row: _Row, step: Step) -> Vector:
    x = step.load(row.x)
    return select(x == HIDDEN, 0.0, exp_below(x, step.load(row.maxima)))


def _keeps_weights(work: _Work) -> bool:
    """Whether they wait in `out` for their sum. A half type would round them twice."""
    return work.element == work.element.compute


def _fill(work: _Work, table: Pointer, value: float) -> None:
    for step in exact_steps(table, (work.plan.segments + 1) * work.plan.columns):
        step.store(table, step.splat(value))


@traced
def _scan_maxima(work: _Work, part: int) -> None:
    maxima, sums = _tables(work, part)
    _fill(work, maxima, HIDDEN)
    for row, step, _ in _steps(work, part, work.plan.part_rows, (maxima, sums)):
        step.store(row.maxima, maximum(step.load(row.x), step.load(row.maxima)))


@traced
def _scan_sums(work: _Work, part: int) -> None:
    (joined_maxima, _), (_, sums) = _tables(work, 0), _tables(work, part)
    _fill(work, sums, 0.0)
    for is_forward in either(work.call.x != 0):
        for row, step, _ in _steps(work, part, work.plan.part_rows, (joined_maxima, sums)):
            if is_forward:
                terms = _weights(row, step)
                if _keeps_weights(work):
                    step.store(row.out, terms)
            else:
                terms = select(step.load(row.y) == 0, 0.0, step.load(row.dy) * step.load(row.y))
            step.store(row.sums, step.load(row.sums) + terms.to(F64))


def _join(work: _Work, chunk: Index, which: int) -> Iterator[tuple[Vector, Vector, Step, Pointer]]:
    plan = work.plan
    first = chunk * plan.chunk_rows
    count = minimum(plan.chunk_rows, plan.segments + 1 - first) * plan.columns
    joined = _tables(work, 0)[which] + first * plan.columns
    for part in count_up(1, plan.parts):
        other = _tables(work, part)[which] + first * plan.columns
        for step in exact_steps(joined, count):
            yield step.load(joined), step.load(other), step, joined


@traced
def _join_maxima(work: _Work, chunk: int) -> None:
    for so_far, other, step, joined in _join(work, chunk, 0):
        step.store(joined, maximum(so_far, other))


@traced
def _join_sums(work: _Work, chunk: int) -> None:
    for so_far, other, step, joined in _join(work, chunk, 1):
        step.store(joined, so_far + other)


@traced
def _write_results(work: _Work, chunk: int) -> None:
    for is_forward in either(work.call.x != 0):
        for row, step, is_in_range in _steps(work, chunk, work.plan.chunk_rows, _tables(work, 0)):
            total = step.load(row.sums).to(work.element.compute)
            if is_forward:
                weights = step.load(row.out) if _keeps_weights(work) else _weights(row, step)
                is_hidden, results = step.load(row.x) == HIDDEN, weights / total
            else:
                is_hidden, results = step.load(row.y) == 0, step.load(row.y) * (step.load(row.dy) - total)
            step.store(row.out, select(is_in_range, select(is_hidden, 0.0, results), 0.0))


@routine
def segment_softmax(
    plan: SegmentPlan, call: SegmentCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    work, ends = _Work(plan, call, element, scratch.shared), plan.schedule.pass_ends
    if chunk < ends[0]:
        _scan_maxima(work, chunk)
    elif chunk < ends[1]:
        _join_maxima(work, chunk - ends[0])
    elif chunk < ends[2]:
        _scan_sums(work, chunk - ends[1])
    elif chunk < ends[3]:
        _join_sums(work, chunk - ends[2])
    else:
        _write_results(work, chunk - ends[3])
