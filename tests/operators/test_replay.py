"""A replay gives what the function would have, at any sizes."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keepbit
import keepbit.torch
from keepbit._numpy.arrays import address
from keepbit._strides import replay
from keepbit._strides.axes import ceil_div, walk
from keepbit._strides.tracing import MISS, Tape, gcd, maximum, minimum


class Pair(NamedTuple):
    first: object
    second: object


def arithmetic(sizes):
    a, b, c = sizes
    return Pair(
        ceil_div(a, maximum(b, 1)) * c - a % 3, (minimum(a, b, 4) | 1, gcd(a, c), -a, abs(a - b), 1 << c)
    )


def branches(sizes):
    a, b, c = sizes
    chosen = a + c if a == b else b - c if a < b else 7
    return chosen, a * (b >= c), bool(c), a != 2 and min(b, c), (a,) == (None,)


def other_uses(sizes):
    a, b, c = sizes
    return tuple(range(a)), (0,) * b, c.bit_length(), (c + 1) ** -0.5, b * 0.5, math.lcm(a, b)


def walks(sizes):
    return walk(sizes, (sizes[1] * sizes[2], sizes[2], 1), sorted(range(3), key=sizes.__getitem__))


@pytest.mark.parametrize("function", [arithmetic, branches, other_uses, walks])
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=2, max_size=12))
def test_a_trace_gives_the_functions_result_or_none(function, calls):
    tape = Tape((calls[0],))
    trace = tape.finish(function(*tape.arguments))
    assert trace((calls[0],)) == function(calls[0])
    for sizes in calls:
        assert trace((sizes,)) in (MISS, function(sizes))


def test_one_trace_serves_every_size_that_takes_its_branches():
    calls = []

    def function(scale, sizes):
        calls.append(scale)
        return partial(divmod, sizes[0] * scale, sizes[1] if sizes[1] else 1)

    for size in range(1, 50):
        assert replay.prepared(function, 3, (size, size + 1))() == divmod(3 * size, size + 1)
    assert len(calls) == 3  # plainly twice, and once on the tape
    assert replay.prepared(function, 3, (5, 0))() == (15, 0)


@pytest.mark.parametrize("other", [(1, 2.0), (1, None), (1, "a"), (1,), (1, 2, 3), (1, (2,)), (True, 5)])
def test_a_trace_passes_over_another_kind(other):
    tape = Tape(((1, 2),))
    assert tape.finish(tape.arguments)((other,)) is MISS


def test_a_size_that_is_left_in_a_closure_cannot_be_used():
    tape = Tape(((3,),))
    ((size,),) = tape.arguments
    closure = tape.finish(lambda: range(size))(((4,),))
    with pytest.raises(RuntimeError, match="outlived"):
        closure()


def test_the_cache_is_bounded():
    for count in range(2, 1100):
        keepbit.keep_mask(count, 1 / count, seed=0)
    assert replay.prepared.cache_info().currsize == 1024


def test_an_arrays_address_is_where_numpy_says():
    whole = np.ones((4, 6))
    for array in (whole, whole[::-1, 2:], whole[:0], np.broadcast_to(whole[1], (3, 6)), np.array(1.0)):
        assert address(array) == array.ctypes.data


@pytest.mark.parametrize("window", [frozenset((1, 2)), range(1, 3)])
def test_earlier_calls_do_not_make_a_wrong_type_pass(window):
    for size in (5, 6, 7):
        keepbit.torch.masked_softmax(torch.ones(size, size), window=(1, 2))
    with pytest.raises(TypeError, match="window is"):
        keepbit.torch.masked_softmax(torch.ones(9, 9), window=window)


@pytest.mark.parametrize("operator", [partial(keepbit.dropout, seed=0), keepbit.masked_softmax])
def test_a_result_has_no_negative_stride(operator):
    for size in (4, 5, 6):
        x = np.ones((1, size), np.float32)
        assert np.array_equal(torch.from_numpy(operator(x[::-1])), operator(x))


def test_sizes_that_take_ever_new_branches_are_seldom_traced():
    calls = []

    def function(subject, sizes):
        calls.append(None)
        return len(range(sizes[0]))

    assert all(replay.prepared(function, None, (size,)) == size for size in range(1000))
    assert len(calls) < 1100
