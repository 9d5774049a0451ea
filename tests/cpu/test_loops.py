"""Traced loops and named records, at every short length, with sentinels round the output."""

from typing import NamedTuple

import numpy as np
import pytest

from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import add_lanes, add_registers, convert, splat
from keepbit._cpu.simd.loops import Variable, count_up, if_else, vector_steps, when
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F32, I64, Pointer, as_value
from tests.cpu.native import as_function

LANES = F32.lanes


class Row(NamedTuple):
    source: Pointer
    destination: Pointer
    length: int


@traced
def _double_and_sum(row, is_padded):
    total = Variable(splat(0.0, F32))
    with when(is_padded):
        for step in vector_steps(F32, 0, row.length):
            step.store(row.destination, 2.0 * step.load(row.source))
            total.value += add_registers(step.load(row.source))
    with when(~is_padded):
        for step in vector_steps(F32, 0, row.length, limit=row.length):
            step.store(row.destination, 2.0 * step.load(row.source))
    row.destination[-1] = row.source[0]
    return convert(add_lanes(total.value), I64)


@routine
def _entry(source, destination, length, is_padded):
    row = Row(pointer(F32, source), destination=pointer(F32, destination), length=length)
    return _double_and_sum(row, is_padded != 0) + row.length


@pytest.mark.parametrize("is_padded", [False, True])
def test_vector_steps_cover_every_length_and_no_more(is_padded):
    function = as_function(_entry, [int] * 4)
    source = np.arange(1, 12 * LANES, dtype=np.float32)
    for length in range(0 if is_padded else LANES, 10 * LANES):
        destination, covered = (
            np.full(source.size + 1, -1, np.float32),
            length + is_padded * (-length % LANES),
        )
        result = function(source.ctypes.data, destination[1:].ctypes.data, length, is_padded)
        assert destination.tolist() == [1, *2 * source[:covered], *[-1] * (source.size - covered)]
        assert result == length + is_padded * source[:covered].sum()


@traced
def _sum_with_odd_negated(start, end, stride):
    total = Variable(as_value(0))
    for number in count_up(start, end, stride):
        for is_odd in if_else(number & 1 == 1):
            total.value += -number if is_odd else number
    return total.value


@routine
def _counting_entry(start, end, stride):
    return _sum_with_odd_negated(start, end, stride)


def test_count_up_follows_range_and_either_takes_one_side():
    function = as_function(_counting_entry, [int] * 3)
    for bounds in [(0, 0, 1), (5, 2, 1), (0, 7, 1), (-4, 12, 3), (2, 11, 3)]:
        assert function(*bounds) == sum(-number if number & 1 else number for number in range(*bounds))
