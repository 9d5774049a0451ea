"""Masked softmax's gradient in two sweeps over a tile: one sum for each row, and then each element.

    softmax:   dx = factor * y * (dy - sum(dy * y))
    log form:  dx = factor * (dy - exp(y) * sum(dy))

`factor` is `scale / temperature`. A hidden element adds nothing to the sum, and its gradient is 0.
"""

from typing import NamedTuple

from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.schedule import BYTES_AHEAD
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import Factor, exp_below, factor_in
from keepbit._cpu.simd.lanes import convert, maximum, minimum, select, splat
from keepbit._cpu.simd.loops import Step, Variable, count_up, if_else, traced_apart, vector_steps, when
from keepbit._cpu.simd.memory import fence, pointer
from keepbit._cpu.simd.sums import RunningSum, StoredSums
from keepbit._cpu.simd.values import Element, Index, Value, Vector
from keepbit._cpu.softmax.launch import SoftmaxBackwardCall
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.tiles import (
    LINES_AHEAD,
    Lines,
    Tile,
    can_stream,
    destination,
    fetch,
    flush,
    row_sums_in,
    tile_at,
    tiles_of,
)
from keepbit._cpu.stages import gather_alike
from keepbit._cpu.threads.records import Scratch


class GradientSegment(NamedTuple):
    """One segment of one tile."""

    tile: Tile
    y: Lines
    dy: Lines
    dx: Lines
    row_sum: StoredSums
    factor: Factor
    is_log: bool
    accumulates: bool
    streams: bool


def _terms(work: GradientSegment, line: Index, step: Step) -> Vector:
    y, dy = step.load(work.y.line(line)), step.load(work.dy.line(line))
    terms = Variable(y)
    for is_log in if_else(work.is_log):
        terms.value = select(y == HIDDEN, 0.0, dy) if is_log else select(y == 0, 0.0, dy * y)
    return terms.value


def _gradients(work: GradientSegment, line: Index, step: Step, row_sum: Value) -> Vector:
    y, dy = step.load(work.y.line(line)), step.load(work.dy.line(line))
    dx = Variable(y)
    for is_log in if_else(work.is_log):
        if is_log:
            # No log-probability is above 0; the cap only keeps other input from wrapping the exponent.
            probabilities = exp_below(minimum(88.0, y), 0.0)
            dx.value = select(y == HIDDEN, 0.0, (dy - probabilities * row_sum) * work.factor.rest)
        else:
            dx.value = select(y == 0, 0.0, (dy - row_sum) * y * work.factor.rest)
    with when(work.accumulates | (work.factor.step != 1)):  # one test for both, as both are rare
        dx.value = dx.value * work.factor.step * work.factor.step
        with when(work.accumulates):
            dx.value += step.load(work.dx.line(line))
    return dx.value


def _last_step(work: GradientSegment) -> tuple[Value, Step]:
    """Where a row's whole vectors end, and a step that ends with the row, over some of them."""
    like, columns = splat(0.0, work.y.first), work.tile.columns
    return columns & -like.lanes, Step(maximum(columns - like.lanes, 0), like)


@traced_apart
def _sum_along(work: GradientSegment) -> None:
    whole_end, last = _last_step(work)
    for row in count_up(0, work.tile.rows):
        y, dy = work.y.line(row), work.dy.line(row)
        row_sum = RunningSum(y.element)
        for step in vector_steps(y, 0, whole_end):
            step.prefetch(y.shifted(BYTES_AHEAD), dy.shifted(BYTES_AHEAD))
            row_sum.add(_terms(work, row, step))
        with when(whole_end < work.tile.columns):
            row_sum.add(select(last.within(whole_end, work.tile.columns), _terms(work, row, last), 0.0))
        work.row_sum.add(row, row_sum.total())


@traced_apart
def _write_along(work: GradientSegment) -> None:
    (whole_end, last), rows = _last_step(work), work.tile.rows
    for row in count_up(0, rows):
        dx = work.dx.line(row)
        row_sum = convert(work.row_sum.total(row, Step.single(row).like), dx)
        ending = _gradients(work, row, last, row_sum)  # before `dx` can replace the input that it overlaps
        for step in vector_steps(dx, 0, whole_end):
            step.prefetch(work.y.line(row + rows), work.dy.line(row + rows))
            with when(~work.streams):
                step.prefetch(dx.shifted(BYTES_AHEAD))
            step.store(dx, _gradients(work, row, step, row_sum), work.streams)
        with when(whole_end < work.tile.columns):
            last.store(dx, ending)


@traced_apart
def _sum_across(work: GradientSegment) -> None:
    for column in count_up(0, work.tile.columns):
        for rows in vector_steps(work.y.first, 0, work.tile.rows, registers=1):
            rows.prefetch(work.y.line(column + LINES_AHEAD), work.dy.line(column + LINES_AHEAD))
            work.row_sum.add(rows.at, _terms(work, column, rows))


@traced_apart
def _write_across(work: GradientSegment) -> None:
    for column in count_up(0, work.tile.columns):
        for rows in vector_steps(work.y.first, 0, work.tile.rows, registers=1):
            rows.prefetch(work.dx.line(column + LINES_AHEAD))
            row_sum = convert(work.row_sum.total(rows.at, rows.like), rows.like)
            rows.store(work.dx.line(column), _gradients(work, column, rows, row_sum))


@traced
def _clear(row_sum: StoredSums, count: Index, element: Element) -> None:
    for rows in vector_steps(element, 0, count, registers=1):
        row_sum.clear(rows.at, rows.like)


@routine
def _fetch_work(
    plan: SoftmaxPlan, call: SoftmaxBackwardCall, scratch: int, element: Element, tile: Tile
) -> GradientSegment:
    buffers = plan.buffers
    y_stage, dy_stage = pointer(element, scratch + buffers.x), pointer(element, scratch + buffers.bias)
    dx = destination(plan, call.out, tile, pointer(element, scratch + buffers.out), element)
    reads_dx = call.accumulate | (call.out == call.y) | (call.out == call.dy)
    return GradientSegment(
        tile=tile,
        y=fetch(plan, plan.x, call.y, tile, element, y_stage, gather_alike),
        dy=fetch(plan, plan.bias, call.dy, tile, element, dy_stage, gather_alike),
        dx=dx,
        row_sum=row_sums_in(plan, scratch, element),
        factor=factor_in(call.scale / call.temperature, call.step, element),
        is_log=call.log,
        accumulates=call.accumulate,
        streams=can_stream(plan, dx, tile) & ~reads_dx,
    )


@routine
def _write(plan: SoftmaxPlan, call: SoftmaxBackwardCall, element: Element, work: GradientSegment) -> None:
    if call.accumulate:
        fetch(plan, plan.out, call.out, work.tile, element, work.dx.first, gather_alike)
    if plan.across:
        _write_across(work)
    else:
        _write_along(work)
    flush(plan, call.out, work.tile, work.dx.first, element)


@routine
def softmax_backward(
    plan: SoftmaxPlan, call: SoftmaxBackwardCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    """Rows that come in segments take two passes, and only the second `writes`."""
    (first, end), is_whole = tiles_of(plan, chunk), plan.tiling.segment == plan.length
    for number in range(first, end):
        _clear(row_sums_in(plan, scratch.own, element), tile_at(plan, number, 0).rows, element)
        for writes in range(1 if is_whole else 0, 2):
            for first_column in range(0, plan.length, plan.tiling.segment):
                work = _fetch_work(plan, call, scratch.own, element, tile_at(plan, number, first_column))
                if is_whole or not writes:
                    if plan.across:
                        _sum_across(work)
                    else:
                        _sum_along(work)
                if writes:
                    _write(plan, call, element, work)
    fence()
