"""Log-probability and entropy. With `z = (logits - row_max) / temperature` and `weights = exp(z)`:

log_prob = z[index] - log(row_sum)
entropy  = log(row_sum) - sum(weights * z) / row_sum
"""

import math

from keepbit._cpu.choice.launch import ChoiceCall
from keepbit._cpu.choice.rows import Choices, Choosing, RowNumbers, choices_in, read_positions, row_numbers
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import factor_in, gap_times
from keepbit._cpu.simd.lanes import convert, select
from keepbit._cpu.simd.loops import Step, count_up, traced_apart, vector_steps, when
from keepbit._cpu.simd.memory import pointer, read_fields
from keepbit._cpu.simd.values import F64, Element, Index
from keepbit._cpu.softmax.along import logits_of, pipeline_sweeps
from keepbit._cpu.softmax.forward import run_passes
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.rows import RowState, SegmentPass, reset, row_state
from keepbit._cpu.softmax.tiles import tile_at, tiles_of
from keepbit._cpu.threads.records import Scratch
from keepbit._operators.choice import STATS


@traced_apart
def _sweep_and_pick(choosing: Choosing) -> None:
    work, choices = choosing

    def pick(first_row: Index, end_row: Index) -> None:
        for row in count_up(first_row, end_row):
            column = choices.position[row] - work.tile.first_column
            with when((column >= 0) & (column < work.tile.columns)):
                choices.picked[row] = logits_of(work, row)[column]

    pipeline_sweeps(work.as_plain(is_log=True), pick, choices.moments)


@routine
def _sweep(plan: SoftmaxPlan, call: ChoiceCall, scratch: int, element: Element, work: SegmentPass) -> None:
    _sweep_and_pick(Choosing(work, choices_in(plan, scratch, element)))


@traced
def _clear(choices: Choices, count: Index) -> None:
    for rows in vector_steps(F64, 0, count, registers=1):
        rows.store(choices.picked, rows.splat(HIDDEN))
        choices.moments.clear(rows.at, rows.like)


@traced
def _write_results(
    call: ChoiceCall, length: int, numbers: RowNumbers, rows: int, state: RowState, choices: Choices
) -> None:
    call, compute = read_fields(call), state.row_max.element
    inverse_temperature = factor_in(1.0 / call.temperature, call.step, compute)
    for row in count_up(0, rows):
        number, one = numbers.first + row * numbers.stride, Step.single(row).like
        is_empty, position, logit = state.row_max[row] == HIDDEN, choices.position[row], choices.picked[row]
        row_max = select(is_empty, 0.0, state.row_max[row])
        log_sum = select(is_empty, 0.0, state.normalizer_high[row])
        mean = choices.moments.total(row, one) / state.row_sum.total(row, one)
        entropy = select(is_empty, 0.0, log_sum - convert(mean, compute))
        log_prob = gap_times(convert(logit, compute), row_max, inverse_temperature) - log_sum
        log_prob = select(logit == HIDDEN, HIDDEN, log_prob)
        stats = row_max, log_sum, entropy, select(log_prob == HIDDEN, 0.0, 1.0)
        for place, value in enumerate(stats):
            pointer(compute, call.stats)[number * len(STATS) + place] = value
        pointer(compute, call.entropy)[number] = entropy
        with when(call.log_prob != 0):
            in_range = select(position < length, log_prob, math.nan)
            pointer(compute, call.log_prob)[number] = select(position < 0, 0.0, in_range)


@routine
def choice(plan: SoftmaxPlan, call: ChoiceCall, chunk: int, scratch: Scratch, element: Element) -> None:
    state, choices = row_state(plan, scratch.own, element), choices_in(plan, scratch.own, element)
    first, end = tiles_of(plan, chunk)
    for number in range(first, end):
        tile = tile_at(plan, number, 0)
        numbers = row_numbers(plan, tile)
        reset(state, tile.rows)
        _clear(choices, tile.rows)
        read_positions(call, numbers, tile.rows, choices)
        run_passes(plan, call, scratch.own, element, number, _sweep)
        _write_results(call, plan.length, numbers, tile.rows, state, choices)
