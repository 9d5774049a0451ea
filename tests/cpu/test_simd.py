"""The vector layer. These also fail if Numba moves one of the inner names that it is built on."""

import ml_dtypes
import numpy as np
import pytest

from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.exp import exp_below, log
from keepbit._cpu.simd.lanes import lanes
from keepbit._cpu.simd.memory import load, pointer, store
from keepbit._cpu.simd.values import F32, F64, FLOAT_ELEMENTS
from keepbit._cpu.stages import transpose_square
from tests.cpu.native import as_function, output_of, start_python


def _mapped(function, source, dtype, *fixed):
    result = np.empty(source.shape, dtype)
    as_function(function, [int] * 3, *fixed)(result.ctypes.data, source.ctypes.data, source.size)
    return result


@pytest.mark.parametrize(("dtype", "native"), [("bfloat16", False), ("float16", False), ("float16", True)])
def test_half_floats_convert_as_numpy_does(dtype, native, monkeypatch):
    if native and not target.HAS_FLOAT16:
        pytest.skip("this processor has no float16 instructions")
    monkeypatch.setattr(target, "HAS_FLOAT16", native)

    @routine
    def convert(destination, source, count, to_element, from_element):
        for at in range(0, count, lanes(F32)):
            store(pointer(to_element, destination) + at, load(pointer(from_element, source) + at))

    def assert_same(actual, expected):
        numbers = ~np.isnan(expected)
        assert np.array_equal(np.isnan(actual), ~numbers)
        assert actual[numbers].tobytes() == expected[numbers].tobytes()

    half = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        assert_same(_mapped(convert, every, np.float32, F32, FLOAT_ELEMENTS[dtype]), wide)
        # Each tie between two neighbours, the floats on either side of it, and random bits.
        ties = (wide.astype(np.float64) + np.roll(wide, 1)).astype(np.float64) / 2
        near = ties.astype(np.float32).view(np.uint32) + np.array([[0], [1], [2**32 - 1]], np.uint32)
        noise = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
        floats = np.concatenate([*near, noise, wide.view(np.uint32)]).view(np.float32)
        assert_same(_mapped(convert, floats, half, FLOAT_ELEMENTS[dtype], F32), floats.astype(half))


@routine
def _exp(destination, source, count, element):
    for at in range(0, count, lanes(element)):
        store(pointer(element, destination) + at, exp_below(load(pointer(element, source) + at), 0.0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_is_close_and_exact_at_its_ends(dtype):
    x = np.concatenate([[0, -np.inf, -1e30, np.nan], np.linspace(-4, 0, 4092)]).astype(dtype)
    y = _mapped(_exp, x, dtype, FLOAT_ELEMENTS[dtype])
    np.testing.assert_array_equal(y[:4], [1, 0, 0, np.nan])
    np.testing.assert_allclose(y[4:], np.exp(x[4:].astype(np.longdouble)), rtol=2.5 * np.finfo(dtype).eps)


@routine
def _log(destination, source, count):
    for at in range(0, count, lanes(F64)):
        store(pointer(F64, destination) + at, log(load(pointer(F64, source) + at)))


def test_log_is_close_and_exact_at_1():
    x = np.geomspace(1, 1e12, 4096)
    np.testing.assert_allclose(_mapped(_log, x, np.float64), np.log(x), rtol=2 * np.finfo(float).eps, atol=0)


@routine
def _transpose(destination, source, count, element):
    step = lanes(element)
    transpose_square((pointer(element, destination), step), (pointer(element, source), step), step)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_squares_transpose(dtype):
    size = FLOAT_ELEMENTS[dtype].lanes
    square = np.arange(size * size).astype(dtype).reshape(size, size)
    np.testing.assert_array_equal(_mapped(_transpose, square, dtype, FLOAT_ELEMENTS[dtype]), square.T)


def test_a_users_own_numba_code_is_untouched(tmp_path):
    code = """
import numba, numpy as np, keepbit
before = numba.njit(lambda x: -7 // x)(2)
y = keepbit.dropout(np.ones(64), 0.1, seed=42)
print(before, numba.njit(lambda x, y: -7 // x + np.count_nonzero(y))(2, y))
"""
    assert output_of(start_python(code, KEEPBIT_CACHE_DIR=str(tmp_path))).endswith("\n-4 55")
