"""The mask stream's number at each row's index, as a fraction of 2**64."""

from keepbit._contract.dropout import PART_BITS
from keepbit._cpu.choice.launch import UNIFORM_CHUNK, UniformCall, UniformPlan
from keepbit._cpu.philox import planes_of_word
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import add_lanes, minimum, positions
from keepbit._cpu.simd.loops import count_up
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F32, U64, Element, Pointer, Value, as_value
from keepbit._cpu.threads.records import Scratch


@traced
def _draw(u: Pointer, first: int, end: int, seed: Value) -> None:
    for word_start in count_up(first, end, 32):
        planes = planes_of_word(word_start >> 5, as_value(seed))
        places = (60 - 4 * positions(planes[0])).to(U64)  # of each group's four bits
        for row in count_up(word_start, minimum(word_start + 32, end)):
            first_bit, *other_bits = (
                (plane >> row - word_start & 1) << 3 - n for n, plane in enumerate(planes)
            )
            number = add_lanes(sum(other_bits, first_bit).to(U64) << places)
            for part in (1, 2):
                digits = number >> 64 - part * PART_BITS & 2**PART_BITS - 1
                u[2 * row + (part - 1)] = digits.to(F32) * 2.0 ** (-part * PART_BITS)


@routine
def uniform(plan: UniformPlan, call: UniformCall, chunk: int, scratch: Scratch, element: Element) -> None:
    first = chunk * UNIFORM_CHUNK
    _draw(pointer(F32, call.u), first, minimum(first + UNIFORM_CHUNK, plan.rows), call.seed)
