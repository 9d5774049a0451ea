"""Forward's three sweeps, with the lanes along each row."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from keepbit._cpu.logits import HIDDEN, Scores, form_logits
from keepbit._cpu.simd.lanes import align_down, align_up, clamp, max_lanes, maximum, minimum, select
from keepbit._cpu.simd.loops import Step, Variable, count_up, if_else, traced_apart, vector_steps, when
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.simd.sums import RunningSum, StoredSums
from keepbit._cpu.simd.values import FLAG, Index, Pointer, Value, as_value
from keepbit._cpu.softmax.plan import ROWS_FOR_CEILINGS, SHORT_ROW
from keepbit._cpu.softmax.rows import (
    SegmentPass,
    log_weights_of,
    results_of,
    set_normalizers,
    set_origins,
    weights_of,
)
from keepbit._cpu.softmax.tiles import Lines


@traced_apart
def sweep_along(work: SegmentPass) -> None:
    """The sweeps are traced twice, so that the usual short rows test for no option."""
    has_options = work.is_limited | work.is_log | (address(work.bias.first) != 0)
    for is_plain in if_else(~has_options & (work.tile.columns <= SHORT_ROW)):
        known = work.as_plain(is_log=False) if is_plain else work
        pipeline_sweeps(known, partial(_normalize_rows, known), sums_apart=is_plain)


def pipeline_sweeps(
    work: SegmentPass,
    third_sweep: Callable[[Index, Index], None],
    moments: StoredSums | None = None,
    sums_apart: bool = False,
) -> None:
    """A software pipeline: the three sweeps alternate, so that reading, arithmetic and writing overlap.

    Rows go in groups of at most one vector's lanes. While group g finds its maxima, g - 1 is exponentiated
    and g - 2 normalized, `turn_rows` rows at a time; two more rounds drain the pipeline. The lag leaves time
    to prepare a group's origins and normalizers together, in one vector.

    `moments` gets each row's sum of `weights * (logits - row_max) / temperature`, which entropy needs.

    `sums_apart` adds up the stored weights in a loop of their own, to the same bits. Additions that wait for
    exp fill the processor's queues, which costs more than reading a row again from L1.
    """
    work, group, turn = _with_ceilings(work), work.group_rows, work.turn_rows

    def in_tile(first: Value, count: Index) -> tuple[Value, Value]:
        return maximum(first, 0), minimum(first + count, work.tile.rows)

    for newest_group in count_up(0, work.tile.rows + 2 * group, group):
        set_normalizers(work, *in_tile(newest_group - 2 * group, group))
        all_quick = set_origins(work, *in_tile(newest_group - group, group))
        for newest in count_up(newest_group, newest_group + group, turn):
            with when(work.writes_out):
                third_sweep(*in_tile(newest - 2 * group, turn))
            with when(work.needs_weights):
                for is_quick in if_else(all_quick):
                    for row in count_up(*in_tile(newest - group, turn)):
                        _exponentiate(work, row, is_quick, moments, sums_apart)
            if sums_apart:
                with when(work.adds_to_sum):
                    for row in count_up(*in_tile(newest - group, turn)):
                        _add_up(work, row)
            for row in count_up(*in_tile(newest, turn)):
                _find_maximum(work, row)


def _find_maximum(work: SegmentPass, row: Index) -> None:
    scores = Scores(work.x.line(row), work.bias.line(row), work.where.line(row), work.ceilings, work.scale)
    lane_max = form_logits(logits_of(work, row), scores, *_visible_columns(work, row), _width(work))
    work.state.row_max[row] = maximum(work.state.row_max[row], max_lanes(lane_max))


def _exponentiate(
    work: SegmentPass, row: Index, is_quick: bool, moments: StoredSums | None, sums_apart: bool
) -> None:
    visible, logits = _visible_columns(work, row), logits_of(work, row)
    origin, row_sum = work.state.origin(Step.single(row)), RunningSum(work.compute)
    moment, row_max = RunningSum(work.compute) if moments else None, work.state.row_max[row]
    for step in vector_steps(logits, visible.aligned_start, visible.end):
        work.prefetch(row, step)
        weights = weights_of(step.load(logits), origin, work.rate, is_quick)
        if moment:
            moment.add(weights * log_weights_of(step.load(logits), row_max, work.inverse_temperature))
        with when(~work.is_log):
            step.store(logits, weights)
        row_sum.add(weights)
    if sums_apart:
        return  # and the unused additions compile away
    with when(work.adds_to_sum):
        work.state.row_sum.add(row, row_sum.total())
        if moments and moment:
            moments.add(row, moment.total())


def _add_up(work: SegmentPass, row: Index) -> None:
    visible, weights, row_sum = _visible_columns(work, row), logits_of(work, row), RunningSum(work.compute)
    for step in vector_steps(weights, visible.aligned_start, visible.end):
        row_sum.add(step.load(weights))
    work.state.row_sum.add(row, row_sum.total())


def _normalize_rows(work: SegmentPass, first_row: Index, end_row: Index) -> None:
    for is_log in if_else(work.is_log):
        for row in count_up(first_row, end_row):
            _normalize(work, row, is_log)


def _normalize(work: SegmentPass, row: Index, is_log: bool) -> None:
    visible, values, out = _visible_columns(work, row), logits_of(work, row), work.out.line(row)
    lanes, width, normalizer = work.compute.lanes, _width(work), work.state.normalizer_of(Step.single(row))
    end = Variable(width)
    with when(work.is_limited):
        # Fill the skipped columns first: the results' last vector may step back into them.
        end.value = minimum(align_up(visible.end, lanes), width)
        for skipped_start, skipped_end in (0, visible.aligned_start), (end.value, width):
            for step in vector_steps(out, skipped_start, skipped_end, limit=skipped_end):
                step.store(out, step.splat(HIDDEN if is_log else 0.0), work.streams_out)
    for step in vector_steps(out, visible.aligned_start, end.value, limit=width):
        step.store(out, results_of(work, step.load(values), normalizer, is_log), work.streams_out)


class VisibleColumns(NamedTuple):
    """The columns of a segment that one row can see. The sweeps skip the vectors outside."""

    aligned_start: Value  # where the first vector starts
    start: Value
    end: Value


def _visible_columns(work: SegmentPass, row: Index) -> VisibleColumns:
    tile, lanes, zero = work.tile, work.compute.lanes, as_value(0)
    aligned_start, start, end = Variable(zero), Variable(zero), Variable(as_value(tile.columns))
    with when(work.is_limited):
        low = clamp(work.state.start[row] - tile.first_column, 0, tile.columns)
        high = clamp(work.state.end[row] - tile.first_column, 0, tile.columns)
        start.value, end.value = select(low < high, low, 0), select(low < high, high, 0)
        aligned_start.value = align_down(maximum(minimum(start.value, tile.columns - lanes), 0), lanes)
    return VisibleColumns(aligned_start.value, start.value, end.value)


def _width(work: SegmentPass) -> Value:
    """The elements of a line that vectors may touch. A segment shorter than a vector is staged."""
    return maximum(work.tile.columns, work.compute.lanes)


def logits_of(work: SegmentPass, row: Index) -> Pointer:
    """Two groups of rows are under way at once, so a new row takes the line that the oldest has just left."""
    return work.logits.line(row & (2 * work.group_rows - 1))


def _with_ceilings(work: SegmentPass) -> SegmentPass:
    """Turn a `where` that all rows share into +inf if visible, else -inf. Masking is then a minimum."""
    where, width = work.where.first, _width(work)
    is_shared = (address(where) != 0) & (work.where.stride == 0) & (work.tile.rows >= ROWS_FOR_CEILINGS)
    with when(is_shared):
        for step in vector_steps(work.ceilings, 0, width, registers=1, limit=width):
            step.store(work.ceilings, select(step.load(where) != 0, step.splat(-HIDDEN), HIDDEN))
    return work._replace(
        ceilings=pointer(work.ceilings, select(is_shared, address(work.ceilings), 0)),
        where=Lines(pointer(FLAG, select(is_shared, 0, address(where))), work.where.stride),
    )
