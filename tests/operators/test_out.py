"""`out=` and `accumulate=`: all of `out` is written and nothing round it, whatever it overlaps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keepbit
from tests import cases, reference
from tests.cases import Array, assert_same_bits, lay_out
from tests.operators.writers import OPERATORS, assert_same_result, keep_for, operands

SENTINEL = 1234.0
each_operator = pytest.mark.parametrize("name", OPERATORS)
each_type = pytest.mark.parametrize("dtype", reference.FLOATS)
WRITABLE_LAYOUTS = [layout for layout in cases.LAYOUTS if not layout.startswith("broadcast")]


def guarded(shape, offset, dtype):
    """An array `offset` elements past a 64-byte boundary, and a test that its surroundings are untouched."""
    size, itemsize = int(np.prod(shape)), np.dtype(dtype).itemsize
    buffer = np.full(size + 200, SENTINEL, dtype)
    start = 64 + -buffer.ctypes.data % 64 // itemsize + offset
    before = buffer.copy()

    def untouched():
        return (buffer[:start] == before[:start]).all() and (buffer[start + size :] == before[0]).all()

    return buffer[start : start + size].reshape(shape), untouched


@each_type
def test_dropout_at_every_short_length_and_offset(rng, dtype):
    source, residual = operands(rng, (340,), dtype)
    keep = reference.keep_mask((340,), 0.3, seed=5)
    for offset in range(9):
        x, other = source[offset:], residual[8 - offset :]
        dropped = reference.apply_mask(x[:300], keep[:300], 0.3)
        added = reference.dropout_add(x[:300], other[:300], 0.3, seed=5)
        for size in [*range(70), *range(250 + offset, 300, 9)]:
            for name, expected in [("dropout", dropped), ("apply_mask", dropped), ("dropout_add", added)]:
                out, untouched = guarded(size, offset, dtype)
                OPERATORS[name](x[:size], other[:size], out=out)
                assert out.tobytes() == expected[:size].tobytes(), (name, size, offset)
                assert untouched(), (name, size, offset)


def test_masks_at_every_short_length_and_first_index():
    stream = reference.keep_mask((200,), 0.3, seed=5)
    for first in range(65):
        for size in range(0, 130, 1 if first < 2 else 13):
            keep = keepbit.keep_mask(size, 0.3, seed=5, shard=keepbit.Shard(200, first))
            assert_same_bits(keep.bits, reference.pack(stream[first : first + size]))


@each_type
@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_at_every_short_length_and_offset(rng, dtype, log, axis):
    forward = keepbit.masked_log_softmax if log else keepbit.masked_softmax
    backward = keepbit.masked_log_softmax_backward if log else keepbit.masked_softmax_backward
    for size in range(1, 70):
        x, dy = operands(rng, (3, size), dtype)
        arguments = {"x": x, "where": rng.random(x.shape) < 0.8, "axis": axis}
        y = forward(**arguments)
        dx = backward(dy, y, axis=axis)
        cases.check_softmax(y, arguments, log)
        cases.check_softmax_backward(dx, dy, y, arguments, log)
        for offset in range(9):
            out, untouched = guarded(x.shape, offset, dtype)
            assert forward(**arguments, out=out).tobytes() == y.tobytes(), (size, offset)
            assert backward(dy, out, axis=axis, out=out).tobytes() == dx.tobytes(), (size, offset)
            assert untouched(), (size, offset)


@pytest.mark.parametrize("offset", [0, 3])
def test_an_output_too_large_for_the_cache(offset):
    # From here on a kernel may use streaming stores, which need alignment.
    x = np.ones(2**23 + 5, np.float32)
    out, untouched = guarded(x.shape, offset, "float32")
    _, keep = keepbit.dropout(x, 0.5, seed=5, out=out, return_mask=True)
    assert untouched()
    assert np.array_equal(out, keep.to_bool() * np.float32(2))
    indices = np.r_[: x.size : 1009, x.size - 99 : x.size]
    assert_same_bits(out[indices] != 0, reference.keep_at(indices, 0.5, 5))


@each_operator
@pytest.mark.parametrize("shape", [(3, 35, 37), (40, 2, 5)], ids=str)
def test_out_of_any_layout_is_filled_and_returned(rng, name, shape):
    x, other = operands(rng, shape)
    expected = OPERATORS[name](x, other)
    assert not np.shares_memory(expected, x)
    for layout in WRITABLE_LAYOUTS:
        out = lay_out(np.full(shape, SENTINEL, np.float32), layout)
        assert OPERATORS[name](x, other, out=out) is out
        assert_same_result(name, out, expected)
        if layout in ("strided", "padded"):
            out[...] = 1
            assert (out.base == 1).all(), "the gaps between out's elements were written"


@each_operator
@pytest.mark.parametrize("shape", [(3, 35, 37), (40, 2, 5)], ids=str)
def test_out_may_be_an_input(rng, name, shape):
    arrays = operands(rng, shape)
    expected = OPERATORS[name](*arrays)
    for layout in WRITABLE_LAYOUTS:
        for position in (0, 1):
            copies = [lay_out(array.copy(), layout) for array in arrays]
            assert_same_result(name, OPERATORS[name](*copies, out=copies[position]), expected)


VIEWS = [
    lambda flat: flat[:1600].reshape(40, 40),
    lambda flat: flat[:1600].reshape(40, 40).T,
    lambda flat: flat[:1600][::-1].reshape(40, 40),
    lambda flat: flat[:3200:2].reshape(40, 40),
    lambda flat: flat[:1800].reshape(40, 45)[:, :40],
]
views = st.tuples(st.sampled_from(VIEWS), st.sampled_from([0, 1, 7, 40, 800]))


@settings(max_examples=300)
@given(st.sampled_from(list(OPERATORS)), views, views, views)
def test_any_overlap_is_as_if_the_inputs_were_copied_first(name, first, second, third):
    buffer = np.random.default_rng(0).uniform(0.01, 0.1, 4000).astype(np.float32)
    x, other, out = (view(buffer[start:]) for view, start in (first, second, third))
    expected = OPERATORS[name](x.copy(), other.copy())
    assert_same_result(name, OPERATORS[name](x, other, out=out), expected)


@pytest.mark.parametrize("name", ["dropout_add", "dropout_add with bias", "log softmax"])
def test_out_may_hold_a_broadcast_input(rng, name):
    x, _ = operands(rng, (40, 40))
    expected = OPERATORS[name](x, x[0].copy())
    assert_same_bits(OPERATORS[name](x, x[0], out=x), expected)


def test_out_may_hold_the_masks(rng):
    x, _ = operands(rng, (40, 40))
    out = np.zeros_like(x)
    bits = out.view(np.uint8).ravel()[:200]
    bits[...] = keep_for(x).bits
    keepbit.apply_mask(x, keepbit.BitMask(bits, x.shape), 0.3, out=out)
    assert_same_bits(out, reference.dropout(x, 0.3, seed=5))

    for option, shape in [("where", (40,)), ("lengths", (40,))]:
        integers = out.view(np.int32)[0]
        integers[...] = rng.integers(0, 5, shape)
        expected = keepbit.masked_softmax(x, **{option: integers.copy()})
        assert_same_bits(keepbit.masked_softmax(x, **{option: integers}, out=out), expected)


@each_type
@pytest.mark.parametrize("name", [name for name in OPERATORS if "backward" in name or "apply" in name])
@pytest.mark.parametrize("shape", [(35, 37), (40, 5)], ids=str)
def test_accumulate_adds_to_out(rng, dtype, name, shape):
    x, other = operands(rng, shape, dtype)
    result = OPERATORS[name](x, other).astype(np.float64)
    for out in (Array(shape, dtype).make(rng), Array(shape, dtype, "transposed").make(rng), x):
        before = out.astype(np.float64)
        assert OPERATORS[name](x, other, out=out, accumulate=True) is out
        size = np.abs(before) + np.abs(result).max()
        cases.assert_within(out, before + result, 2 * float(reference.finfo(dtype).eps) * size)


def test_accumulate_leaves_out_alone_where_the_gradient_is_ignored():
    dy, y = np.float32([np.nan, 1, np.inf]), np.float32([0, 1, 0])
    out = np.float32([5, 6, 7])
    keepbit.masked_softmax_backward(dy, y, out=out, accumulate=True)
    keepbit.masked_log_softmax_backward(dy, np.float32([-np.inf, 0, -np.inf]), out=out, accumulate=True)
    keepbit.dropout_backward(dy, y != 0, 0.5, out=out, accumulate=True)
    keepbit.dropout_backward(dy, y != 0, 1.0, out=out, accumulate=True)
    assert out.tolist() == [5, 8, 7]
