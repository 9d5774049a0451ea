"""The 8-unit error bound, on the rows where rounding errors add up rather than cancel.

With one peak over a constant rest, every term of the sum carries the same error from `exp`, and a
running float32 sum rounds the same way at every step.
"""

import numpy as np
import pytest

import keepbit
from tests import cases
from tests.cases.judges import assert_within, unit
from tests.cases.softmax import EXTREMES, extreme_rows
from tests.reference.dtypes import HAS_LONG_DOUBLE
from tests.reference.softmax import normalize, normalize_in_pairs

both_forms = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])


def check(x, log, **options):
    y = (keepbit.masked_log_softmax if log else keepbit.masked_softmax)(x, **options)
    cases.check_softmax(y, {"x": x, **options}, log)


def peaked_rows(rng, rows, keys, dtype, rest=0.37, temperature=1.0):
    """The peaks run from level with the rest to where the rest no longer counts."""
    x = np.full((rows, keys), rest, dtype)
    heights = rng.uniform(0, np.log(keys) + 4, rows)
    x[np.arange(rows), rng.integers(0, keys, rows)] = rest + heights * temperature
    return x


@pytest.mark.skipif(not HAS_LONG_DOUBLE, reason="this system has no type wider than float64")
@both_forms
@pytest.mark.parametrize("temperature", [1, 0.07, 1.1e5, 1e-305, 1e307])
def test_the_reference_is_fine_enough_without_a_long_double(rng, log, temperature):
    x = peaked_rows(rng, 300, 700, "float64", 0.37 * temperature, temperature)
    shown = rng.random(x.shape) < 0.9
    expected = normalize(x.astype(np.longdouble), shown, -1, temperature, log).astype(np.float64)
    size = np.maximum(1, np.abs(expected)) if log else expected.max(-1, keepdims=True)
    assert_within(normalize_in_pairs(x, shown, -1, temperature, log), expected, 2 * unit(size, x.dtype))


@both_forms
@both_types
@pytest.mark.parametrize("keys", [1, 2, 3, 7, 8, 23, 24, 31, 32, 33, 100, 512, 2049, 50257])
@pytest.mark.parametrize("axis", [-1, 0])
def test_one_peak_of_any_height(rng, log, dtype, keys, axis):
    x = peaked_rows(rng, min(4000, 400_000 // keys), keys, dtype)
    check(x if axis == -1 else x.T.copy(), log, axis=axis)


@both_forms
@both_types
@pytest.mark.parametrize("keys", [5, 700])
@pytest.mark.parametrize(
    ("rest", "temperature", "scale"),
    [(0.37, 0.07, 1), (-3.3, 0.7, 0.9), (0.37, 3, 1), (0.37, 1.1e5, 1), (1e4, 1, 1), (-1e6, 1.3, 0.77)],
)
def test_one_peak_under_a_temperature_and_an_offset(rng, log, dtype, keys, rest, temperature, scale):
    x = peaked_rows(rng, 300, keys, dtype, rest, temperature)
    check(x, log, temperature=temperature, scale=scale)
    check(x.T.copy(), log, temperature=temperature, scale=scale, axis=0)


@both_forms
@both_types
@pytest.mark.parametrize("keys", [7, 1000])
@pytest.mark.parametrize("spread", [0.01, 1, 10, 1000])
def test_random_rows(rng, log, dtype, keys, spread):
    check((spread * rng.standard_normal((200, keys))).astype(dtype), log)


@both_forms
@both_types
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("share", [0.9, 0.1, 1e-3])
@pytest.mark.parametrize("extreme", ["hot", "cold"])
def test_temperatures_at_the_ends_of_the_type(rng, log, dtype, axis, share, extreme):
    # The inverse is subnormal at one end. At the other it is finite, but not once multiplied by log2(e).
    largest = share * float(np.finfo(dtype).max)
    temperature = largest if extreme == "hot" else 1 / largest
    x = (rng.uniform(-0.5, 0.5, (5, 40)) * temperature).astype(dtype)
    check(x, log, temperature=temperature, axis=axis)


@both_forms
@pytest.mark.parametrize(("dtype", "size", "temperature"), EXTREMES)
def test_gaps_and_inverse_temperatures_outside_the_type(log, dtype, size, temperature):
    x = np.tile(extreme_rows(dtype, size), (3, 60))
    check(x, log, temperature=temperature)
    check(x.T.copy(), log, temperature=temperature, axis=0)


@both_forms
@both_types
def test_rising_rows_whose_maximum_keeps_moving(log, dtype):
    x = np.linspace(0, [0.1, 30], 300_000, dtype=dtype)
    check(x, log, axis=0)
    check(x.T.copy(), log)


@pytest.mark.parametrize(
    ("keys", "height", "dtype", "log"),
    [
        (5_000_000, 0, "float32", False),
        (5_000_000, 13.7, "float32", False),
        (5_000_000, 15.1, "float32", True),
        (5_000_000, 13.7, "float64", False),
        (1_000_000, 0, "float64", True),
        (1_000_000, 9.3, "bfloat16", False),
        (1_000_000, 12.1, "float16", False),
    ],
)
def test_rows_of_millions(keys, height, dtype, log):
    x = np.full(keys, 0.37, dtype)
    x[keys // 3] += height
    check(x, log)
