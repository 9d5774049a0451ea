"""The gradient of log-probability and entropy, in one sweep. With `p = exp(log_p)`:

dx = (dlog_prob * (is_index - p) - dentropy * p * (log_p + entropy)) / temperature
"""

from typing import NamedTuple

from keepbit._cpu.choice.launch import ChoiceCall
from keepbit._cpu.choice.rows import RowNumbers, choices_in, read_positions, row_numbers
from keepbit._cpu.logits import HIDDEN, Scores, logits_at
from keepbit._cpu.schedule import BYTES_AHEAD
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.exp import exp_below, factor_in, times
from keepbit._cpu.simd.lanes import clamp, convert, maximum, multiply_add, positions, select
from keepbit._cpu.simd.loops import Variable, count_up, traced_apart, vector_steps, when
from keepbit._cpu.simd.memory import address, fence, pointer, read_fields
from keepbit._cpu.simd.values import FLAG, Element, Index, Pointer, Value
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.rows import log_weights_of
from keepbit._cpu.softmax.tiles import Lines, Tile, can_stream, destination, fetch, flush, tile_at, tiles_of
from keepbit._cpu.stages import flags_origin, gather_alike, gather_flags
from keepbit._cpu.threads.records import Scratch
from keepbit._operators.choice import STATS


class _ChoiceSegment(NamedTuple):
    """One segment of one tile."""

    call: ChoiceCall
    tile: Tile
    numbers: RowNumbers
    position: Pointer
    x: Lines
    where: Lines
    dx: Lines
    streams: bool


def _read_or_zero(array: int, number: Index, compute: Element) -> Value:
    value = Variable(convert(0.0, compute))
    with when(array != 0):
        value.value = pointer(compute, array)[number]
    return value.value


@traced_apart
def _write_gradients(work: _ChoiceSegment) -> None:
    call, tile, compute = read_fields(work.call), work.tile, work.x.first.element.compute
    absent, width = pointer(compute, 0), maximum(tile.columns, compute.lanes)
    inverse_temperature = factor_in(1.0 / call.temperature, call.step, compute)
    for row in count_up(0, tile.rows):
        number = work.numbers.first + row * work.numbers.stride
        stats = pointer(compute, call.stats) + number * len(STATS)
        row_max, log_sum, entropy, index_is_visible = (stats[place] for place in range(len(STATS)))
        dlog_prob = select(index_is_visible != 0, _read_or_zero(call.dlog_prob, number, compute), 0.0)
        dentropy = _read_or_zero(call.dentropy, number, compute)
        is_unused = (dlog_prob == 0) & (dentropy == 0)  # so that a row of padding may hold NaN
        column = clamp(work.position[row] - tile.first_column, -1, width)
        x, where, dx = work.x.line(row), work.where.line(row), work.dx.line(row)
        scores = Scores(x, absent, where, absent, 1.0)
        for step in vector_steps(dx, 0, width, limit=width):
            step.prefetch(x.shifted(BYTES_AHEAD))
            with when(address(where) != 0):
                step.prefetch(where.shifted(BYTES_AHEAD))
            with when(~work.streams):
                step.prefetch(dx.shifted(BYTES_AHEAD))
            logits = logits_at(scores, step)
            log_p = log_weights_of(logits, row_max, inverse_temperature) - log_sum
            of_row = exp_below(log_p, 0.0) * multiply_add(dentropy, log_p + entropy, dlog_prob)
            of_index = select(positions(logits) == column - step.at, step.splat(dlog_prob), 0.0)
            gradients = times(of_index - of_row, inverse_temperature)
            step.store(dx, select((logits == HIDDEN) | is_unused, 0.0, gradients), work.streams)


@routine
def choice_backward(
    plan: SoftmaxPlan, call: ChoiceCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    buffers, own, choices = plan.buffers, scratch.own, choices_in(plan, scratch.own, element)
    x_stage, out_stage = pointer(element, own + buffers.x), pointer(element, own + buffers.out)
    where_stage, flags = pointer(FLAG, own + buffers.where), flags_origin(call.where, plan.where.type_code)
    first, end = tiles_of(plan, chunk)
    for number in range(first, end):
        for first_column in range(0, plan.length, plan.tiling.segment):
            tile = tile_at(plan, number, first_column)
            numbers, dx = row_numbers(plan, tile), destination(plan, call.out, tile, out_stage, element)
            read_positions(call, numbers, tile.rows, choices)
            x = fetch(plan, plan.x, call.x, tile, element, x_stage, gather_alike)
            where = fetch(plan, plan.where, flags, tile, element, where_stage, gather_flags)
            streams = can_stream(plan, dx, tile)
            _write_gradients(_ChoiceSegment(call, tile, numbers, choices.position, x, where, dx, streams))
            flush(plan, call.out, tile, out_stage, element)
    fence()
