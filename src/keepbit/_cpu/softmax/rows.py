"""What forward's sweeps work on, the numbers that they keep for each row, and the formulas that use them."""

import math
from typing import NamedTuple

from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.exp import Factor, Origin, Rate, exp_from, exp_origin, gap_times, log, quick_exp_from
from keepbit._cpu.simd.lanes import any_lane, fma, maximum, select
from keepbit._cpu.simd.loops import Step, Variable, if_else, vector_steps, when
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.sums import StoredSums
from keepbit._cpu.simd.values import F64, I64, Element, Index, Pointer, Value, Vector, as_value
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.tiles import Lines, Tile, row_sums_in
from keepbit._operators.choice import LOWEST_LOG


class Normalizer(NamedTuple):
    """`1 / row_sum` as `high + low`. The log form has `log(row_sum)` in `high`, and needs the maximum too."""

    high: Value
    low: Value
    row_max: Value


class RowState(NamedTuple):
    """Arrays in scratch, with an entry for each row of the tile."""

    start: Pointer  # `start` up to `end` is what lengths, starts and the band leave visible
    end: Pointer
    row_max: Pointer  # +inf if the row has a NaN
    row_sum: StoredSums
    # The row's `Origin`: `row_max` as exp subtracts it, from the exponent if it is moderate, else as `shift`.
    shift: Pointer
    exponent_bias: Pointer
    floor: Pointer
    normalizer_high: Pointer
    normalizer_low: Pointer

    def origin(self, rows: Step) -> Origin:
        return Origin(*map(rows.load, (self.shift, self.exponent_bias, self.floor)))

    def normalizer_of(self, rows: Step) -> Normalizer:
        return Normalizer(*map(rows.load, (self.normalizer_high, self.normalizer_low, self.row_max)))


class SegmentPass(NamedTuple):
    """One pass over one segment of a tile."""

    tile: Tile
    x: Lines
    bias: Lines
    where: Lines
    out: Lines
    # To prefetch: the input of later rows, and where these rows will be written.
    next_x: Lines
    next_where: Lines
    next_out: Lines
    # Scratch.
    logits: Lines  # weights then replace them, except in the log form
    ceilings: Pointer
    state: RowState
    # Settings.
    scale: Value
    rate: Rate
    inverse_temperature: Factor
    group_rows: int  # see `pipeline_sweeps`
    turn_rows: int
    is_log: Value | bool
    is_limited: Value | bool  # by the state's `start` and `end`
    adds_to_sum: bool  # in this pass
    writes_out: bool
    streams_out: bool  # with non-temporal stores

    @property
    def compute(self) -> Element:
        return self.logits.first.element

    @property
    def needs_weights(self) -> Index:
        return self.adds_to_sum | (self.writes_out & ~self.is_log)

    def as_plain(self, is_log: bool) -> "SegmentPass":
        """For a call that is known to have no bias and no limits. The sweeps' tests then compile away."""
        no_bias = Lines(pointer(self.bias.first, 0), 0)
        return self._replace(bias=no_bias, is_limited=as_value(False), is_log=as_value(is_log))

    def prefetch(self, line: Index, step: Step) -> None:
        """For the loop of exponentials, which leaves memory idle."""
        step.prefetch(self.next_x.line(line), self.next_where.line(line))
        with when(~self.streams_out):
            step.prefetch(self.next_out.line(line))


@traced
def row_state(plan: SoftmaxPlan, scratch: int, element: Element) -> RowState:
    def buffer(name: str) -> Pointer:
        kind = I64 if name in ("start", "end") else element.compute
        return pointer(kind, scratch + getattr(plan.buffers, name))

    row_sum = row_sums_in(plan, scratch, element)
    return RowState._make(row_sum if name == "row_sum" else buffer(name) for name in RowState._fields)


@traced
def reset(state: RowState, count: Index) -> None:
    for rows in vector_steps(state.row_max, 0, count, registers=1):
        rows.store(state.row_max, rows.splat(HIDDEN))
        state.row_sum.clear(rows.at, rows.like)


def set_origins(work: SegmentPass, first_row: Index, end_row: Index) -> Value:
    """Prepare each row's exponential from its maximum. Return whether all may take the quick form.

    That needs a `shift` of 0 and a `step` of 1, and gives the same bits.
    """
    state, all_quick = work.state, Variable(work.rate.step == 1)
    for rows in vector_steps(work.compute, first_row, end_row, registers=1):
        row_max = rows.load(state.row_max)
        origin = exp_origin(row_max, work.rate)
        has_nan = row_max == math.inf  # then every visible weight is to be NaN
        rows.store(state.shift, select(has_nan, math.nan, origin.shift))
        rows.store(state.exponent_bias, origin.exponent_bias)
        rows.store(state.floor, origin.floor)
        all_quick.value &= ~any_lane((origin.shift != 0) & rows.within(first_row, end_row))
    return all_quick.value


def weights_of(logits: Vector, origin: Origin, rate: Rate, is_quick: bool) -> Vector:
    """`exp((logits - row_max) / temperature)`, times a factor near 1 that normalizing cancels."""
    if is_quick:
        return quick_exp_from(logits, origin, rate)
    return select(logits == HIDDEN, 0.0, exp_from(logits, origin, rate))  # in a row with a NaN too


def log_weights_of(logits: Vector, row_max: Value, inverse_temperature: Factor) -> Vector:
    """Always finite, so that a weight of 0 times this is 0."""
    return maximum(gap_times(logits, row_max, inverse_temperature), LOWEST_LOG)


def set_normalizers(work: SegmentPass, first_row: Index, end_row: Index) -> None:
    state = work.state
    for rows in vector_steps(work.compute, first_row, end_row, registers=1):
        row_sum = state.row_sum.total(rows.at, rows.like)
        for is_log in if_else(work.is_log):
            if is_log:
                # The maximum's weight is not exactly 1, so it is divided out before the logarithm.
                factor = exp_from(rows.load(state.row_max), state.origin(rows), work.rate).to(F64)
                rows.store(state.normalizer_high, select(row_sum > 0, log(row_sum / factor), row_sum))
            else:
                # Two numbers make the quotient all but correctly rounded, so that a lone element gives 1.
                divisor = select(row_sum > 0, row_sum, 1.0)  # an empty row, or one with a NaN, stays as it is
                high = 1.0 / divisor.to(work.compute)
                rows.store(state.normalizer_high, high)
                rows.store(state.normalizer_low, fma(-high.to(F64), divisor, 1.0).to(work.compute) * high)


def results_of(work: SegmentPass, values: Vector, normalizer: Normalizer, is_log: bool) -> Vector:
    """Probabilities from weights, or their logarithms from logits."""
    if is_log:
        logs = gap_times(values, normalizer.row_max, work.inverse_temperature) - normalizer.high
        return select(values == HIDDEN, HIDDEN, logs)
    if work.out.first.element.bits == 16:
        return values * normalizer.high  # the low part lies far below the last place
    return fma(values, normalizer.high, values * normalizer.low)
