"""Masked softmax's values and gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keepbit.torch
from tests import cases, reference
from tests.cases import assert_same_bits
from tests.operators.strategies import softmax_cases

both_forms = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


def hidden_value(log):
    return -np.inf if log else 0.0


def check(front, arguments, log, dy_layout="contiguous"):
    y, backward = front.softmax(log, **arguments)
    cases.check_softmax(y, arguments, log)
    dy = cases.lay_out(cases.output_gradient(y, ignored=y == hidden_value(log)), dy_layout)
    dx, dbias = backward(dy)
    cases.check_softmax_backward(dx, dy, y, arguments, log, dbias)
    return y, dx


@both_forms
@pytest.mark.parametrize("case", cases.SOFTMAX, ids=str)
def test_softmax(front, case, log):
    check(front, case.arguments(), log)


@settings(max_examples=250)
@given(softmax_cases(), st.booleans(), st.sampled_from(["contiguous", "transposed", "strided", "reversed"]))
def test_any_mix_of_options(front, case, log, dy_layout):
    check(front, case.arguments(), log, dy_layout)


@pytest.mark.parametrize(
    "record",
    cases.recorded("masked_softmax", "masked_log_softmax", "softmax_lengths"),
    ids=lambda record: record["name"],
)
def test_results_of_mxnet(front, record):
    arguments = {
        name: record[name] for name in record.keys() & {"x", "where", "lengths", "axis", "temperature"}
    }
    y, backward = front.softmax(record["op"] == "masked_log_softmax", **arguments)
    cases.check_recorded(y, record["y"])
    cases.check_recorded(backward(record["dy"])[0], record["dx"])


@both_forms
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gradcheck(rng, log, axis):
    function = keepbit.torch.masked_log_softmax if log else keepbit.torch.masked_softmax
    x, bias = (torch.tensor(rng.standard_normal(shape), requires_grad=True) for shape in [(2, 3, 4), (3, 4)])
    options = {"dim": axis, "scale": 0.7, "temperature": 1.9, "causal": axis == 2 and "lower_right"}
    where = torch.from_numpy(rng.random((2, 3, 4)) < 0.7)

    def finite_part(x, bias):
        return function(x, where, bias=bias, **options).nan_to_num(neginf=0.0)

    assert torch.autograd.gradcheck(finite_part, (x, bias))


@both_forms
@pytest.mark.parametrize("keys", [3, 100])
@pytest.mark.parametrize("way", ["where", "lengths", "bias", "x", "overflow"])
def test_a_row_with_nothing_visible_gives_zeros_and_zero_gradients(front, rng, log, keys, way):
    x = rng.standard_normal((2, keys), np.float32)
    second = np.array([[False], [True]])
    arguments = {
        "where": {"where": ~second},
        "lengths": {"lengths": np.array([keys, 0])},
        "bias": {"bias": np.where(second, -np.inf, np.float32(0))},
        "x": {"x": np.where(second, -np.inf, x)},
        "overflow": {"x": np.where(second, np.float32(-3e38), x), "scale": 2.0},
    }[way]
    y, dx = check(front, {"x": x, **arguments}, log)
    assert_same_bits(y[1], np.full(keys, hidden_value(log), np.float32))
    assert not dx[1].any()
    assert (np.exp(y[0]) if log else y[0]).sum() == pytest.approx(1)


@both_forms
@pytest.mark.parametrize("keys", [4, 40, 300])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_visible_nan_spoils_its_rows_visible_elements_alone(front, rng, log, keys, axis, value):
    x, where = rng.standard_normal((keys + 1, keys), np.float32), rng.random((keys + 1, keys)) < 0.7
    np.fill_diagonal(x, value)
    np.fill_diagonal(where, True)
    spoiled = where & (np.arange(keys + 1) < keys)[:, None]
    if axis == 0:
        x, where, spoiled = x.T.copy(), where.T.copy(), spoiled.T
    y, _ = check(front, {"x": x, "where": where, "axis": axis}, log)
    assert_same_bits(np.isnan(y), spoiled)


@both_forms
@pytest.mark.parametrize(("rows", "keys"), [(531, 17), (301, 130), (150, 300), (41, 1500), (7, 2100)])
def test_no_row_depends_on_its_neighbours(rng, log, rows, keys):
    # Several rows are under way at once, and a NaN or a large maximum changes how they are worked on.
    x, where = rng.standard_normal((rows, keys), np.float32), rng.random((rows, keys)) < 0.8
    x[2::37, 3], x[5::23], lengths = np.nan, x[5::23] + 1e4, rng.integers(0, 2 * keys, rows)
    function = keepbit.masked_log_softmax if log else keepbit.masked_softmax
    alone = [function(x[[row]], where[[row]], lengths=lengths[[row]]) for row in range(rows)]
    assert_same_bits(function(x, where, lengths=lengths, out=x), np.concatenate(alone))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("keys", "temperature"), [(17, 1), (197, 1), (197, 0.7), (2048, 1)])
def test_lengths_that_hide_nothing_change_no_bit(rng, dtype, keys, temperature):
    # Without them, short rows take sweeps of their own.
    x, where = rng.standard_normal((70, keys)).astype(dtype), rng.random(keys) < 0.8
    x[2::37, 3], x[5::23] = np.nan, x[5::23] + 1e4
    assert_same_bits(
        keepbit.masked_softmax(x, where, temperature=temperature),
        keepbit.masked_softmax(x, where, temperature=temperature, lengths=np.full(70, keys)),
    )


@both_forms
@pytest.mark.parametrize("repeats", [1, 20])
def test_minus_infinity_in_x_or_bias_hides_whatever_the_other_holds(front, log, repeats):
    x = np.tile(np.float32([np.inf, np.nan, -np.inf, -np.inf, 1]), repeats)
    bias = np.tile(np.float32([-np.inf, -np.inf, np.inf, np.nan, 0]), repeats)
    y, _ = check(front, {"x": x, "bias": bias}, log)
    assert not np.isnan(y).any()


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_the_lowest_finite_value_is_visible(front, dtype):
    x = np.full((1, 3), reference.finfo(dtype).min, dtype)
    y, _ = front.softmax(x=x, where=np.array([True, False, True]))
    assert y.astype(float).tolist() == [[0.5, 0, 0.5]]


@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("temperature", [1e-4, 1e-30, 1e-39, 1e-300, 5e-324])
@pytest.mark.parametrize("repeats", [1, 16])
def test_at_a_tiny_temperature_the_maxima_share_the_weight(front, dtype, temperature, repeats):
    x = np.tile(np.array([1.1, 3.3, 2.2, 3.3], dtype), repeats)
    options = {"x": x, "temperature": temperature, "scale": 0.3}
    assert front.softmax(**options)[0].astype(float).tolist() == [0, 0.5 / repeats] * 2 * repeats
    logs = front.softmax(True, **options)[0].astype(float)
    assert logs[1::2] == pytest.approx(-np.log(2 * repeats), rel=0.01)
    assert (logs[::2] < -3000).all()


@both_forms
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("temperature", [1e30, 1e50, 1e308])
@pytest.mark.parametrize("repeats", [1, 16])
def test_at_a_huge_temperature_what_is_hidden_stays_hidden(front, log, dtype, temperature, repeats):
    x, where = np.tile(np.array([1, -np.inf, 2, 3], dtype), repeats), np.tile([1, 1, 1, 0], repeats)
    arguments = {"x": x, "where": where, "temperature": temperature}
    cases.check_softmax(front.softmax(log, **arguments)[0], arguments, log)


@both_forms
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("temperature", [1e-39, 5e-324])
def test_a_zero_gradient_stays_zero_at_a_tiny_temperature(front, log, dtype, temperature):
    _, backward = front.softmax(log, x=np.array([1, 3, 2], dtype), temperature=temperature)
    assert backward(np.array([0, 1, 0], dtype))[0].astype(float).tolist() == [0, 0, 0]


@pytest.mark.parametrize("repeats", [1, 16])
def test_minus_infinity_hides_under_a_scale_that_rounds_to_zero(front, repeats):
    x = np.tile(np.float32([1, -np.inf, 2]), repeats)
    assert front.softmax(x=x, scale=1e-60)[0].tolist() == [0.5 / repeats, 0, 0.5 / repeats] * repeats


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logits_further_apart_than_the_type_can_say_give_no_nan(front, dtype):
    info = np.finfo(dtype)
    assert front.softmax(x=np.array([info.min, info.max, 0], dtype))[0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("temperature", [1, 10, 0.1])
def test_temperature_divides_the_scores(front, temperature):
    x = np.array([1.0, 2.0, 3.0])
    y, _ = check(front, {"x": x, "temperature": temperature}, log=False)
    assert y == pytest.approx(np.exp(x / temperature) / np.exp(x / temperature).sum())


def test_true_means_visible(front):
    assert front.softmax(x=np.zeros(2), where=np.array([True, False]))[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("lengths", "first_row"),
    [
        (np.array([1, 2]), [1, 0]),
        (np.array([0, 3]), [0, 0]),
        (np.array([-1, 2**32]), [0, 0]),
        (np.array([-(2**63), 2**63 - 1]), [0, 0]),
        (np.array([1, 2**64 - 1], np.uint64), [1, 0]),
        (np.array([1, 2**31], np.uint32), [1, 0]),
        (np.array([1, 255], np.uint8), [1, 0]),
    ],
    ids=str,
)
def test_every_integer_is_a_legal_length(front, lengths, first_row):
    y, _ = front.softmax(x=np.float32([[1, 2], [3, 4]]), lengths=lengths)
    assert y[0].tolist() == first_row
    assert y[1] == pytest.approx([0.269, 0.731], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({"causal": "upper_left"}, "x... xx.."),
        ({"causal": "lower_right"}, "xxx. xxxx"),
        ({"causal": "lower_right"}, ".. x. xx"),
        ({"causal": True}, "x.. xx. xxx"),
        ({"window": (1, 0)}, "x.. xx. .xx"),
        ({"window": (0, None)}, "xxx .xx ..x"),
        ({"window": (1, 5), "causal": "lower_right"}, ".xx. ..xx"),
    ],
    ids=str,
)
def test_what_causal_and_window_show(front, options, picture):
    shown = np.array([[mark == "x" for mark in row] for row in picture.split()])
    assert_same_bits(front.softmax(x=np.zeros(shown.shape), **options)[0] > 0, shown)
