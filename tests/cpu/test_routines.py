"""A compiled routine does what Python does with the same source, and refuses what it cannot do."""

import ctypes
import itertools
from typing import NamedTuple

import pytest

from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import convert
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F32, I64
from tests.cpu.native import as_function


class Span(NamedTuple):
    start: int
    stop: int = 9

    @property
    def size(self):
        return self.stop - self.start


@routine
def ranges(a, b):
    total = 0
    for i in range(a):
        for j in range(i, b, a):
            total = total * 3 + j & 0xFFFF
        i += 5  # which does not move the loop on
        total += i
    for k in range(b, a, -2):
        total = total * 5 + k & 0xFFFF
    return total


@routine
def swaps(a, b):
    x, y, z = 0, 1, 2
    while a < b:
        x, y, z, a = y, z, x + y, a + 1
    return x + 100 * y + 10_000 * z


@routine
def exits(a, b):
    for i in range(10):
        if i == a:
            continue
        if i > b > 2:
            break
        if i * a == 12:
            return -i
    else:
        return 77
    return i


@routine
def conditions(a, b):
    flag = a > 1 and not b or a == b  # noqa: RUF021
    if a > 3:
        late = b * 2
    either = (a or b) + (a < b if b & 1 else 5)
    return either + (20 if flag else 0) + (100 * late if a > 3 else 0)


@hot_routine
def _halves(span):
    if span.size < 2:
        return span, Span(span.stop, span.stop)
    return Span(span.start, stop=span.start + 1), Span(span.start + 1)


@routine
def tuples(a, b):
    span, total = Span(a, b), 0
    while span.size > 0:
        first, span = _halves(span)
        total = 2 * total + first[0]
    return total


@pytest.mark.parametrize("function", [ranges, swaps, exits, conditions, tuples])
def test_a_routine_agrees_with_python(function):
    compiled = as_function(function, [int, int])
    for a, b in itertools.product(range(-1, 8), repeat=2):
        assert compiled(a, b) == function(a, b), (a, b)


def test_a_loop_widens_a_variable_from_its_first_turn():
    @routine
    def halved(place, turns):
        total = 3  # an integer, until the loop has been traced
        for _ in range(turns):
            total = total * 0.5 + pointer(F32, place)[0]
        return convert(total * 16, I64)

    place = ctypes.c_float(0.25)
    compiled = as_function(halved, [int, int])
    assert [compiled(ctypes.addressof(place), turns) for turns in range(3)] == [48, 28, 18]


def test_a_traced_function_is_traced_once_for_each_call():
    seen = []

    @traced
    def note(number):
        seen.append(number)

    @routine
    def entry(count):
        for _ in range(count):
            note(4)

    as_function(entry, [int])
    assert seen == [4]


@routine
def calls_python(a):
    return min(a, 1)


@routine
def mixes_kinds(a):
    return pointer(F32, a) if a else a


@routine
def loops_over_a_tuple(a):
    for each in (a, a):
        a += each


@routine
def builds_a_list(a):
    return [a][0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (calls_python, "cannot call <built-in function min>"),
        (mixes_kinds, "on one path"),
        (loops_over_a_tuple, "ranges only"),
        (builds_a_list, "cannot work out"),
    ],
)
def test_what_a_routine_cannot_do_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        as_function(function, [int])
