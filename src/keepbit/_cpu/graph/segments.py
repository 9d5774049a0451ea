"""Softmax within segments, and its backward. Nothing is sorted: the rows stream past a table of the segments.

    forward    out = exp(x - max) / sum(exp(x - max))
    backward   out = y * (dy - sum(dy * y))

A maximum or a sum takes two passes. Each part of the rows scans into a table of its own, and then the tables
are joined into the first. A last pass writes the results.

Rows are often narrower than a vector. So a block of them gathers its segments' numbers into a buffer, and the
arithmetic runs along the whole block.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keepbit._cpu.graph.long_sums import sum_and_residue
from keepbit._cpu.graph.nodes import in_range
from keepbit._cpu.graph.plan import SegmentCall, SegmentPlan
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import any_lane, item_size, maximum, minimum, select
from keepbit._cpu.simd.loops import Step, Variable, count_up, exact_runs, exact_steps, if_else, when
from keepbit._cpu.simd.memory import fill_bytes, load_like, pointer, prefetch_like
from keepbit._cpu.simd.values import F64, I32, I64, Element, Index, Pointer, Value, Vector, as_value
from keepbit._cpu.threads.records import Scratch


class _Scanning(NamedTuple):
    """One call, and the scratch that holds its tables."""

    plan: SegmentPlan
    call: SegmentCall
    element: Element
    scratch: Scratch


class _Block(NamedTuple):
    """A run of rows, in the arrays and in scratch."""

    rows: Value
    columns: Value
    has_bad_index: Value
    x: Pointer  # backward finds `y` here
    dy: Pointer  # and forward `x` again
    out: Pointer
    places: Pointer  # where each row's segment lies in a table
    gathered: Pointer
    terms: Pointer

    @property
    def inputs(self) -> tuple[Pointer, ...]:
        return self.x, self.dy

    def steps(self) -> Iterator[Step]:
        return exact_steps(self.terms, self.rows * self.columns)

    def beside_table(self, streams: tuple[Pointer, ...] = ()) -> Iterator[tuple[Step, Step]]:
        """Each piece of a row, and the same piece of its segment's row in a table.

        The next block of each of the `streams` is prefetched meanwhile.
        """
        for zeros, start, stop in exact_runs(self.terms, self.columns):
            for at in count_up(start, stop, zeros.lanes):
                for row in count_up(0, self.rows):
                    own = Step(row * self.columns + at, zeros)
                    own.prefetch(*(array + self.rows * self.columns for array in streams))
                    yield own, Step(self.places[row] + at, zeros)

    def gather(
        self, table: Pointer, streams: tuple[Pointer, ...] = (), next_table: Pointer | None = None
    ) -> None:
        """The same rows of `next_table` are prefetched."""
        for own, segment in self.beside_table(streams):
            if next_table:
                segment.prefetch(next_table)
            own.store(self.gathered, segment.load(table))


def _tables(work: _Scanning, part: Index) -> tuple[Pointer, Pointer, Pointer]:
    """The maxima, the sums and their residues. The sums are in float64, since a hub's are long."""
    plan, shared = work.plan, work.scratch.shared
    first = part * (plan.segments + 1) * plan.columns
    maxima = pointer(work.element.compute, shared + plan.tables.maxima)
    sums, residues = (pointer(F64, shared + at) + first for at in (plan.tables.sums, plan.tables.residues))
    return maxima + first, sums, residues


def _blocks(work: _Scanning, number: Index, size: Index) -> Iterator[_Block]:
    """Those of one run of `size` rows."""
    plan, call, own = work.plan, work.call, work.scratch.own
    columns, segments, places = plan.columns, plan.segments, pointer(I64, own + plan.buffers.places)
    buffers = [pointer(work.element.compute, own + at) for at in (plan.buffers.gathered, plan.buffers.terms)]
    end = minimum((number + 1) * size, plan.rows)
    for first in count_up(number * size, end, plan.block_rows):
        rows, has_bad_index = minimum(plan.block_rows, end - first), Variable(as_value(0) != 0)
        for is_wide in if_else(plan.is_wide):
            index, stride = pointer(I64 if is_wide else I32, call.index), plan.index_stride
            for zeros, start, stop in exact_runs(places, rows, (1,), is_dense=stride == item_size(index)):
                for at in count_up(start, stop, zeros.lanes):
                    piece = index.shifted((first + at) * stride)
                    segment = in_range(load_like(piece, zeros).to(I64), segments)
                    Step(at, zeros).store(places, segment * columns)
                    prefetch_like(piece.shifted(rows * stride), zeros)
                    is_bad = segment == segments
                    has_bad_index.value |= any_lane(is_bad) if segment.lanes > 1 else is_bad
        arrays = (
            pointer(work.element, array) + first * columns
            for array in (call.x | call.y, call.x | call.dy, call.out)
        )
        yield _Block._make((rows, columns, has_bad_index.value, *arrays, places, *buffers))


def _weights(block: _Block, step: Step) -> Vector:
    """The maxima have been gathered."""
    x = step.load(block.x)
    return select(x == HIDDEN, 0.0, exp_below(x, step.load(block.gathered)))


def _fill(work: _Scanning, table: Pointer, value: float) -> None:
    for step in exact_steps(table, (work.plan.segments + 1) * work.plan.columns):
        step.store(table, step.splat(value))


@traced
def _scan_maxima(work: _Scanning, part: int) -> None:
    maxima = _tables(work, part)[0]
    _fill(work, maxima, HIDDEN)
    for block in _blocks(work, part, work.plan.part_rows):
        for own, segment in block.beside_table((block.x,)):
            segment.store(maxima, maximum(own.load(block.x), segment.load(maxima)))


@traced
def _scan_sums(work: _Scanning, part: int) -> None:
    joined_maxima, (_, sums, residues) = _tables(work, 0)[0], _tables(work, part)
    has_residues = work.element == F64  # narrower data has room to spare in the sums
    for table in (sums, residues) if has_residues else (sums,):
        _fill(work, table, 0.0)
    for block in _blocks(work, part, work.plan.part_rows):
        with when(work.call.x != 0):
            block.gather(joined_maxima, next_table=sums)
            for step in block.steps():
                step.store(block.terms, _weights(block, step))
        with when(work.call.x == 0):
            for step in block.steps():
                y = step.load(block.x)
                step.store(block.terms, select(y == 0, 0.0, step.load(block.dy) * y))
        for own, segment in block.beside_table(block.inputs):
            total, term = segment.load(sums), own.load(block.terms).to(F64)
            if has_residues:
                total, residue = sum_and_residue(total, term + segment.load(residues))
                segment.store(residues, residue)
            segment.store(sums, total if has_residues else total + term)


def _join(work: _Scanning, chunk: Index, which: int) -> Iterator[tuple[Vector, Vector, Step, Pointer]]:
    plan = work.plan
    first = chunk * plan.chunk_rows
    count = minimum(plan.chunk_rows, plan.segments + 1 - first) * plan.columns
    joined = _tables(work, 0)[which] + first * plan.columns
    for part in count_up(1, plan.parts):
        other = _tables(work, part)[which] + first * plan.columns
        for step in exact_steps(joined, count):
            yield step.load(joined), step.load(other), step, joined


@traced
def _join_maxima(work: _Scanning, chunk: int) -> None:
    for so_far, other, step, joined in _join(work, chunk, 0):
        step.store(joined, maximum(so_far, other))


@traced
def _join_sums(work: _Scanning, chunk: int) -> None:
    for so_far, other, step, joined in _join(work, chunk, 1):
        step.store(joined, so_far + other)


@traced
def _write_results(work: _Scanning, chunk: int) -> None:
    maxima, sums, _ = _tables(work, 0)
    for block in _blocks(work, chunk, work.plan.chunk_rows):
        with when(work.call.x != 0):  # to keep the weights in memory would cost more
            block.gather(maxima, next_table=sums)
            for step in block.steps():
                step.store(block.terms, _weights(block, step))
        block.gather(sums, (*block.inputs, block.out))
        for is_forward in if_else(work.call.x != 0):
            for step in block.steps():
                total = step.load(block.gathered)
                if is_forward:
                    is_hidden, results = step.load(block.x) == HIDDEN, step.load(block.terms) / total
                else:
                    y = step.load(block.x)
                    is_hidden, results = y == 0, y * (step.load(block.dy) - total)
                step.store(block.out, select(is_hidden, 0.0, results))
        for row in count_up(0, select(block.has_bad_index, block.rows, 0)):
            with when(block.places[row] == work.plan.segments * block.columns):
                fill_bytes(block.out + row * block.columns, 0, block.columns * item_size(block.out))


@routine
def segment_softmax(
    plan: SegmentPlan, call: SegmentCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    work, ends = _Scanning(plan, call, element, scratch), plan.schedule.pass_ends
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
