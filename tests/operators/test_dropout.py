"""Dropout's values, gradients and seeds."""

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch
from tests import cases, reference
from tests.cases import assert_same_bits
from tests.cases.tensors import to_array, to_tensor, to_tensors
from tests.operators.front_ends import saved_bytes

ONES = np.ones(1001, np.float32)


@pytest.mark.parametrize("case", cases.DROPOUT, ids=str)
def test_dropout(front, case):
    arguments = case.arguments()
    expected, expected_keep = reference.dropout(**arguments), cases.expected_keep(arguments)
    assert_same_bits(front.array(front.call("dropout", **arguments)), expected)

    y, keep, backward = front.dropout(**arguments)
    assert_same_bits(y, expected)
    if expected_keep is None:
        assert keep is None
    else:
        assert keep.shape == expected_keep.shape
        cases.check_bits(front.array(keep.bits), arguments)

    dy = arguments["x"]  # it has the case's layout, and its NaN and infinities
    assert_same_bits(backward(dy), expected)
    assert_same_bits(arguments["x"], case.arguments()["x"])


@pytest.mark.parametrize("case", cases.DROPOUT_ADD, ids=str)
def test_dropout_add(front, case):
    arguments = case.arguments()
    assert_same_bits(front.array(front.call("dropout_add", **arguments)), reference.dropout_add(**arguments))


@pytest.mark.parametrize("case", cases.DROPOUT_ADD, ids=str)
def test_dropout_add_gradients(case):
    arguments = case.arguments()
    tensors = to_tensors(arguments)
    inputs = {name: t.requires_grad_() for name, t in tensors.items() if isinstance(t, torch.Tensor)}
    y = keepbit.torch.dropout_add(tensors.pop("x"), **tensors)
    dy = cases.output_gradient(to_array(y))
    dy *= np.resize(np.array([1, 1e-7], dy.dtype), dy.shape)
    y.backward(to_tensor(dy))

    dropped = reference.apply_mask(dy, cases.expected_keep(arguments), arguments["p"])
    for name, tensor in inputs.items():
        terms = (dy if name == "residual" else dropped).astype(np.float64)
        gradient = to_array(tensor.grad)
        expected, size = (reference.sum_to_shape(array, gradient.shape) for array in (terms, np.abs(terms)))
        cases.assert_within(gradient, expected, 2 * float(reference.finfo(gradient.dtype).eps) * size)


@pytest.mark.parametrize("case", cases.DROPOUT_ADD[:2], ids=str)
def test_dropout_add_returns_its_mask_and_fills_out(case):
    arguments = case.arguments()
    expected = reference.dropout_add(**arguments)
    y, keep = keepbit.dropout_add(**arguments, out=arguments["residual"], return_mask=True)
    assert y is arguments["residual"]
    assert_same_bits(y, expected)
    cases.check_bits(keep.bits, arguments)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("case", cases.APPLY_MASK, ids=str)
def test_apply_mask(front, case, packed):
    arguments = case.arguments()
    expected = reference.apply_mask(**arguments)
    if packed and arguments["keep"] is not None:
        arguments["keep"] = keepbit.BitMask.from_bool(front.own(arguments["keep"]))
    y, backward = front.apply_mask(**arguments)
    assert_same_bits(y, expected)
    assert_same_bits(backward(arguments["x"]), expected)


@pytest.mark.parametrize("record", cases.recorded("dropout"), ids=lambda record: record["name"])
def test_results_of_mxnet_and_caffe2(front, record):
    y, backward = front.apply_mask(x=record["x"], keep=record["keep"], p=record["p"])
    cases.check_recorded(y, record["y"])
    cases.check_recorded(backward(record["dy"]), record["dx"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("p", [0.1, 1 / 3, 0.9])
def test_every_half_value_rounds_as_the_reference_does(front, dtype, p):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    keep = np.ones(x.shape, bool)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        assert_same_bits(front.apply_mask(x=x, keep=keep, p=p)[0], reference.apply_mask(x, keep, p))


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_p_0_changes_no_bit_under_any_seed(front, rng, dtype):
    x = rng.integers(0, 256, 4096, np.uint8).view(dtype)
    for seed in [*range(20), None]:
        y, keep, _ = front.dropout(x=x, p=0.0, seed=seed)
        assert y.tobytes() == x.tobytes()
        assert front.array(keep.to_bool()).all()


@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -1.0])
@pytest.mark.parametrize("p", [0.1, 1.0])
def test_a_dropped_element_is_plus_zero_whatever_it_held(front, dtype, value, p):
    x = np.full(1000, value, dtype)
    y, keep, backward = front.dropout(x=x, p=p, seed=0)
    dropped = ~front.array(keep.to_bool())
    assert dropped.sum() > 800 * p
    for result in (y, backward(x)):
        assert_same_bits(result[dropped], np.zeros(dropped.sum(), dtype))


def test_the_default_p_is_a_half(front):
    assert_same_bits(front.array(front.call("dropout", x=ONES, seed=1)), reference.dropout(ONES, 0.5, seed=1))


@pytest.mark.parametrize("seed", [np.int64(-5), np.uint64(2**64 - 5), -5, 2**64 - 5])
def test_a_seed_is_taken_modulo_2_to_the_64(front, seed):
    assert_same_bits(front.dropout(x=ONES, p=0.5, seed=seed)[0], reference.dropout(ONES, 0.5, seed=-5))


def test_without_a_seed_each_call_has_its_own_mask(front):
    assert len({front.dropout(x=ONES, p=0.5)[0].tobytes() for _ in range(5)}) == 5


def test_a_generator_gives_one_draw_a_call_whatever_the_size():
    first, second = np.random.default_rng(1), np.random.default_rng(1)
    y = keepbit.dropout(ONES, seed=first)
    assert_same_bits(keepbit.dropout(ONES[:100], seed=second), y[:100])
    assert first.bit_generator.state == second.bit_generator.state
    assert not np.array_equal(keepbit.dropout(ONES, seed=first), y)


@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 0.5, "training": False}], ids=str)
def test_no_seed_is_drawn_when_nothing_is_dropped(rng, options):
    numpy_state, torch_state = rng.bit_generator.state, torch.get_rng_state()
    x = torch.ones(5)
    keepbit.dropout_add(ONES, ONES, seed=rng, **options)
    keepbit.torch.dropout_add(x, x, **options)
    assert not np.shares_memory(keepbit.dropout(ONES, seed=rng, **options), ONES)
    assert keepbit.torch.dropout(x, **options) is x
    assert rng.bit_generator.state == numpy_state
    assert torch.equal(torch.get_rng_state(), torch_state)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_aliasing_is_pytorchs(training, inplace):
    x, ones = torch.ones(10, 10), np.ones((10, 10), np.float32)
    y = keepbit.torch.dropout(x, 0.5, training, inplace, seed=1)
    expected = reference.dropout(ones, 0.5, seed=1, training=training)
    assert (y is x) == (inplace or not training)
    assert_same_bits(y.numpy(), expected)
    assert_same_bits(x.numpy(), expected if inplace else ones)


def test_backward_keeps_one_bit_an_element():
    x = torch.ones(1001, requires_grad=True)
    assert 0 < saved_bytes(lambda: keepbit.torch.dropout(x, 0.1)) <= 126
