"""The numbers that a choice keeps for each row of a tile, and finding a row's entry in an array."""

from typing import NamedTuple

from keepbit._cpu.choice.launch import ChoiceCall
from keepbit._cpu.logits import read_bound
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.sums import StoredSums, stored_sums
from keepbit._cpu.simd.values import F64, I64, Element, Pointer
from keepbit._cpu.softmax.plan import SoftmaxPlan
from keepbit._cpu.softmax.rows import SegmentPass
from keepbit._cpu.softmax.tiles import Tile, tile_offset


class Choices(NamedTuple):
    """Arrays in scratch."""

    position: Pointer  # the index that was given, or the sample so far
    picked: Pointer  # the logit at that index, or the weight that a sample has yet to pass
    moments: StoredSums


class Choosing(NamedTuple):
    work: SegmentPass
    choices: Choices


class RowNumbers(NamedTuple):
    """Of a tile's rows, among all rows."""

    first: int
    stride: int


@traced
def choices_in(plan: SoftmaxPlan, scratch: int, element: Element) -> Choices:
    buffers = plan.buffers
    moments = stored_sums(scratch + buffers.moment, scratch + buffers.moment_errors, element)
    return Choices(pointer(I64, scratch + buffers.position), pointer(F64, scratch + buffers.picked), moments)


@routine
def row_numbers(plan: SoftmaxPlan, tile: Tile) -> RowNumbers:
    return RowNumbers(tile_offset(plan.row_number, tile), plan.row_number.row_stride)


@routine
def read_positions(call: ChoiceCall, numbers: RowNumbers, rows: int, choices: Choices) -> None:
    """With no index, each is -1."""
    array, type_code = call.index, call.index_type
    for row in range(rows):
        offset = (numbers.first + row * numbers.stride) * (type_code >> 4)
        choices.position[row] = read_bound(array, offset, type_code, -1)
