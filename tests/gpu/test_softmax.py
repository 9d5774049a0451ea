"""Softmax's error bound, and rows that are longer than a tile."""

import numpy as np
import pytest
import torch

import keepbit.torch as kb
from tests import cases
from tests.cases.softmax import SoftmaxCase
from tests.gpu.device import DEVICE, both_forms, check_softmax, differentiate

pytestmark = [pytest.mark.compiles, pytest.mark.interpreted]

both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])


def check_forward(x, log, **options):
    arguments = {"x": x, **options}
    y, _ = differentiate("masked_log_softmax" if log else "masked_softmax", arguments, ["x"])
    cases.check_softmax(y, arguments, log)


@both_types
@pytest.mark.parametrize(("rest", "temperature"), [(0.37, 1), (-3.3, 0.07), (-1e6, 1.3)])
def test_one_peak_over_a_constant_rest(rng, dtype, rest, temperature):
    # Every term of the sum carries the same rounding error, so none cancels.
    x = np.full((8, 1024), rest, dtype)
    x[:, 0] = rest + rng.uniform(4, 10, 8) * temperature
    check_forward(x, log=False, temperature=temperature)


@both_types
def test_each_weight_is_exact_to_a_few_units_of_its_own(rng, dtype):
    x = np.stack([np.full(1024, 0.37), rng.uniform(-56, 0, 1024)], axis=1).astype(dtype)
    y, _ = differentiate("masked_softmax", {"x": x, "temperature": 0.7}, ["x"])
    weights = np.exp((x[:, 1].astype(np.longdouble) - x[:, 0]) / 0.7)
    # The long double's own exponent is rounded, where it is no wider than a float64.
    bound = 3 * np.finfo(dtype).eps + 160 * np.finfo(np.longdouble).eps
    assert np.abs(y[:, 1] / (weights / (1 + weights)) - 1).max() <= bound


@both_forms
@both_types
@pytest.mark.parametrize("extreme", ["hot", "cold"])
def test_temperatures_at_the_ends_of_the_type(rng, log, dtype, extreme):
    largest = 0.9 * float(np.finfo(dtype).max)
    temperature = largest if extreme == "hot" else 1 / largest
    check_forward((rng.uniform(-0.5, 0.5, (5, 40)) * temperature).astype(dtype), log, temperature=temperature)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("temperature", "expected"), [(5e-324, [0, 0.5, 0, 0.5]), (1e308, [1 / 3, 1 / 3, 0, 1 / 3])]
)
def test_a_temperature_beyond_the_type_gives_no_nan(dtype, temperature, expected):
    x = np.array([1, 3, -np.inf, 3], dtype)
    y, backward = differentiate("masked_softmax", {"x": x, "temperature": temperature, "scale": 0.3}, ["x"])
    cases.assert_same_bits(y, np.array(expected, dtype))
    assert not backward(np.zeros_like(y))[0].any()


@both_types
def test_a_long_row_whose_peak_keeps_rising(dtype):
    check_forward(np.linspace(0, 3, 50257, dtype=dtype), log=False)


@both_forms
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_long_rows_side_by_side_with_every_mask(rng, log, dtype):
    shape = (300, 40)
    arguments = SoftmaxCase(
        x=cases.Array(shape, dtype, fill="wide"),
        where=cases.Array(shape, "bool", fill="most"),
        lengths=cases.Array(shape[1:], "int64", fill=range(-20, 320)),
        bias=cases.Array((300, 1), dtype, fill="minus_inf"),
        axis=0,
    ).arguments()
    arguments["x"][rng.integers(0, 300, 6), range(6)] = [np.nan, np.inf] * 3
    check_softmax(arguments, log)


def test_a_window_deep_inside_a_long_row():
    check_softmax(
        SoftmaxCase(x=cases.Array((2, 16400)), causal="lower_right", window=(30, 0)).arguments(), False
    )


def test_the_longest_row_that_a_tile_holds(rng):
    x = torch.from_numpy(rng.standard_normal(32768)).to(DEVICE, torch.bfloat16)
    torch.testing.assert_close(kb.masked_softmax(x), x.double().softmax(0).bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("lengths", "visible"),
    [
        (np.array([-(2**63), 2**63 - 1]), [0, 5]),
        (np.array([2**32 + 1, 2]), [5, 2]),
        (np.array([2**64 - 1, 2], np.uint64), [5, 2]),
        (np.array([2**31, 2], np.uint32), [5, 2]),
        (np.array([-128, 127], np.int8), [0, 5]),
    ],
    ids=str,
)
def test_every_integer_is_a_legal_length(lengths, visible):
    y, _ = differentiate("masked_softmax", {"x": np.zeros((2, 5), np.float32), "lengths": lengths}, ["x"])
    assert (y > 0).sum(1).tolist() == visible
