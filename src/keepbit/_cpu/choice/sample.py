"""Sampling: the first position at which a row's running sum of weights passes `u * row_sum`."""

from keepbit._cpu.choice.launch import ChoiceCall
from keepbit._cpu.choice.rows import Choosing, choices_in, row_numbers
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.lanes import add_lanes, add_registers, convert, maximum, select, splat
from keepbit._cpu.simd.loops import Step, Variable, as_long_as, count_up, if_else, traced_apart, when
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F32, F64, I32, I64, Element, Index, Pointer, Value, as_value
from keepbit._cpu.softmax.along import logits_of, pipeline_sweeps
from keepbit._cpu.softmax.forward import run_passes
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.rows import SegmentPass, reset, row_state
from keepbit._cpu.softmax.tiles import tile_at, tiles_of
from keepbit._cpu.threads.records import Scratch

_FOUND = -1.0  # as the weight yet to pass


def _skip(weights: Pointer, columns: int, at: Variable, remaining: Variable, like: Value) -> None:
    """Step over the weights, as many at a time as `like` has lanes, while they stay within `remaining`."""

    def total() -> Value:
        terms = Step(at.value, like).load(weights)  # scratch is padded
        return add_lanes(add_registers(terms).to(F64)) if like.lanes > 1 else terms.to(F64)

    with as_long_as(lambda: (at.value + like.lanes <= columns) & (total() <= remaining.value)):
        remaining.value -= total()
        at.value += like.lanes


def _search(choosing: Choosing, row: Index) -> None:
    """Only a weight above 0 can be passed, so a hidden position is never chosen."""
    work, choices = choosing
    weights, tile, one = logits_of(work, row), work.tile, Step.single(row).like
    share = select(tile.first_column == 0, work.state.row_sum.total(row, one), 1.0)
    remaining, at = Variable(choices.picked[row] * share), Variable(as_value(0))
    with when(remaining.value >= 0):  # in a row with a NaN it is not
        for like in (splat(0.0, weights, 4), splat(0.0, weights), one):
            _skip(weights, tile.columns, at, remaining, like)
        for is_found in if_else(at.value < tile.columns):
            if is_found:
                remaining.value = as_value(_FOUND)
            else:  # Rounding may leave `u` past the whole row. Its last weight above 0 then stands.
                at.value -= 1
                with as_long_as(lambda: (at.value >= 0) & (weights[maximum(at.value, 0)] == 0)):
                    at.value -= 1
        choices.position[row] = select(at.value >= 0, tile.first_column + at.value, choices.position[row])
    choices.picked[row] = remaining.value


@traced_apart
def _sweep_and_search(choosing: Choosing) -> None:
    def search(first_row: Index, end_row: Index) -> None:
        for row in count_up(first_row, end_row):
            _search(choosing, row)

    pipeline_sweeps(choosing.work.as_plain(is_log=False), search)


@routine
def _sweep(plan: SoftmaxPlan, call: ChoiceCall, scratch: int, element: Element, work: SegmentPass) -> None:
    _sweep_and_search(Choosing(work, choices_in(plan, scratch, element)))


@routine
def sample(plan: SoftmaxPlan, call: ChoiceCall, chunk: int, scratch: Scratch, element: Element) -> None:
    state, choices = row_state(plan, scratch.own, element), choices_in(plan, scratch.own, element)
    first, end = tiles_of(plan, chunk)
    for number in range(first, end):
        tile = tile_at(plan, number, 0)
        first_row, stride = row_numbers(plan, tile)
        reset(state, tile.rows)
        for row in range(tile.rows):
            u = pointer(F32, call.u) + 2 * (first_row + row * stride)
            choices.position[row], choices.picked[row] = -1, convert(u[0], F64) + u[1]
        run_passes(plan, call, scratch.own, element, number, _sweep)
        for row in range(tile.rows):
            if call.index_type >> 4 == 8:
                pointer(I64, call.index)[first_row + row * stride] = choices.position[row]
            else:
                pointer(I32, call.index)[first_row + row * stride] = choices.position[row]
