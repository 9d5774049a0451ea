"""Attention's values and gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import keepbit
import keepbit.torch
from tests import cases, reference
from tests.cases import assert_same_bits
from tests.cases.attention import DROP, attention_case
from tests.cases.tensors import to_array, to_tensor, to_tensors
from tests.operators.front_ends import saved_bytes
from tests.operators.strategies import attention_cases, layouts

with_and_without_dropout = pytest.mark.parametrize("drop", [{}, DROP], ids=["p=0", "p=0.3"])


def results(front, arguments, dy_layout="contiguous"):
    out, backward = front.attention(**arguments)
    return out, *backward(cases.lay_out(cases.output_gradient(out), dy_layout))


def check(front, arguments, dy_layout="contiguous"):
    out, backward = front.attention(**arguments)
    cases.check_attention(out, arguments)
    dy = cases.lay_out(cases.output_gradient(out), dy_layout)
    gradients = backward(dy)
    assert len(gradients) == 3 + ("bias" in arguments) + ("sinks" in arguments)
    cases.check_attention_backward(gradients, dy, arguments)
    return out, *gradients


@pytest.mark.parametrize("case", cases.ATTENTION, ids=str)
def test_attention(front, case):
    check(front, case.arguments())


@settings(max_examples=80)
@given(attention_cases(), layouts)
def test_any_mix_of_options(front, case, dy_layout):
    check(front, case.arguments(), dy_layout)


@settings(max_examples=30)
@given(st.integers(1, 100), st.integers(1, 300), st.sampled_from([(), 0, 1]))
def test_the_mask_is_the_one_that_dropout_gives_the_scores(front, queries, keys, shared_axes):
    # Equal weights and an identity for `v` make the output the dropped weights themselves.
    q, k = np.zeros((2, 2, queries, 1), np.float32), np.zeros((1, 1, keys, 1), np.float32)
    v = np.eye(keys, dtype=np.float32)[None, None]
    out = front.attention(q=q, k=k, v=v, shared_axes=shared_axes, **DROP)[0]
    dropped = keepbit.dropout(
        np.ones(out.shape), DROP["dropout_p"], seed=DROP["seed"], shared_axes=shared_axes
    )
    assert_same_bits(out != 0, dropped != 0)


@pytest.mark.parametrize("seed", [7, None])
def test_fused_and_step_by_step_agree(seed):
    arguments = to_tensors(attention_case(40, 40, heads=(2, 3), bias=cases.Array((40, 40))).arguments())
    q, k, v, bias = inputs = [tensor.requires_grad_() for tensor in arguments.values()]
    torch.manual_seed(0)
    fused = keepbit.torch.attention(q, k, v, bias=bias, causal=True, dropout_p=0.2, seed=seed)
    torch.manual_seed(0)
    weights = keepbit.torch.masked_softmax(q @ k.mT, bias=bias, causal=True, scale=0.25)
    stepwise = keepbit.torch.dropout(weights, 0.2, seed=seed) @ v
    dy = torch.randn_like(fused)
    torch.testing.assert_close(fused, stepwise)
    torch.testing.assert_close(
        torch.autograd.grad(fused, inputs, dy), torch.autograd.grad(stepwise, inputs, dy)
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(197, 197, 32), (512, 512, 64), (16, 4000, 128)])
@pytest.mark.parametrize(("layout", "heads"), [("contiguous", (1, 2)), ("broadcast_last", (4, 4))])
@pytest.mark.each_value_once(layout="contiguous")
def test_the_error_is_at_most_twice_pytorchs(dtype, queries, keys, size, layout, heads):
    case = attention_case(queries, keys, heads=heads, sizes=(size, size), dtype=dtype, layout=layout)
    arguments = case.arguments()
    dy = cases.output_gradient(arguments["q"])
    exact = reference.attention(**arguments), *reference.attention_backward(dy, **arguments)[:3]

    def errors(function):
        inputs = [to_tensor(array).requires_grad_() for array in arguments.values()]
        out = function(*inputs)
        tensors = out, *torch.autograd.grad(out, inputs, to_tensor(dy))
        return np.array([np.linalg.norm(to_array(t) - e) for t, e in zip(tensors, exact, strict=True)])

    assert (errors(keepbit.torch.attention) / errors(F.scaled_dot_product_attention)).max() <= 2


def test_gradcheck():
    case = attention_case(3, 5, heads=(2,), groups=(1,), sizes=(2, 3), dtype="float64")
    inputs = [*to_tensors(case.arguments()).values(), torch.linspace(-1, 1, 5, dtype=torch.float64)]

    def attend(q, k, v, bias):
        return keepbit.torch.attention(q, k, v, bias=bias, causal="lower_right", **DROP)

    assert torch.autograd.gradcheck(attend, [tensor.requires_grad_() for tensor in inputs])


@with_and_without_dropout
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("way", ["where", "lengths", "bias", "causal"])
def test_what_padded_keys_and_values_hold_changes_nothing(front, drop, value, way):
    padding = np.arange(150) >= 50
    if way in ("where", "bias"):
        padding = np.roll(padding, 13) | (np.arange(150) % 7 == 3)
    hide = {
        "where": ~padding,
        "lengths": np.array(50),
        "bias": np.where(padding, -np.inf, np.float32(0)),
        "causal": "upper_left",
    }[way]
    arguments = {**attention_case(50, 150, **drop).arguments(), way: hide}
    finite = results(front, arguments)
    arguments["k"][..., padding, :] = arguments["v"][..., padding, :] = value
    padded = results(front, arguments)
    for actual, expected in zip(padded, finite, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not padded[2][..., padding, :].any() and not padded[3][..., padding, :].any()


@with_and_without_dropout
@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("way", ["where", "lengths", "bias"])
def test_a_query_that_sees_nothing_gives_zeros_and_zero_gradients(front, drop, value, way):
    blind = np.arange(20) % 3 == 1
    hide = {
        "where": ~blind[None, None, :, None],
        "lengths": np.where(blind, 0, 40)[None, None],
        "bias": np.where(blind, -np.inf, np.float32(0))[:, None],
    }[way]
    arguments = {**attention_case(20, 40, **drop).arguments(), way: hide}
    arguments["q"][..., blind, :] = value
    out, dq, *_ = check(front, arguments)
    assert not out[..., blind, :].any() and not dq[..., blind, :].any()


def test_p_1_gives_zeros_and_zero_gradients_whatever_the_inputs_hold(front):
    arguments = attention_case(20, 40, bias=cases.Array((40,)), dropout_p=1.0, seed=0).arguments()
    for name in "qkv":
        arguments[name][0, 0, 3] = np.nan
    assert not any(result.any() for result in results(front, arguments))


@pytest.mark.parametrize("keys", [1, 5, 300])
def test_a_nan_query_gives_nan_in_its_own_row(front, keys):
    arguments = attention_case(20, keys).arguments()
    expected = front.attention(**arguments)[0]
    arguments["q"][1, 0, 7, 3] = expected[1, 0, 7] = np.nan
    assert_same_bits(front.attention(**arguments)[0], expected)


def test_a_nan_query_gives_zeros_if_all_its_weights_are_dropped(front):
    arguments = attention_case(50, 2, heads=(), dropout_p=0.7, seed=1).arguments()
    arguments["q"][...] = np.nan
    any_kept = reference.keep_mask((50, 2), 0.7, seed=1).any(-1, keepdims=True)
    expected = np.where(any_kept, arguments["q"], np.float32(0))
    np.testing.assert_array_equal(front.attention(**arguments)[0], expected)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_what_takes_no_part_stays_zero_beside_a_visible_nan(front, name):
    where = np.ones((20, 40), bool)
    where[5] = where[:, ::3] = False
    arguments = {**attention_case(20, 40, heads=(), **DROP).arguments(), "where": where}
    arguments[name][1] = np.nan
    out, dq, dk, dv = results(front, arguments)
    assert np.isnan(out).any()
    assert not any(part.any() for part in (out[5], dq[5], dk[::3], dv[::3]))


@with_and_without_dropout
@pytest.mark.parametrize("name", ["q", "dy"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_spoiled_row_leaves_hidden_keys_their_zero_gradients(front, drop, name, value):
    arguments, where = attention_case(20, 50, heads=(), **drop).arguments(), np.arange(50) % 3 != 0
    dy = cases.output_gradient(front.attention(**arguments)[0])
    {"q": arguments["q"], "dy": dy}[name][4, 0] = value
    dq, dk, dv = front.attention(**arguments, where=where)[1](dy)[:3]
    assert not dk[~where].any() and not dv[~where].any()
    assert np.isnan(dq[4]).all() and np.isnan(dk[where]).all()
    assert np.isfinite(np.delete(dq, 4, axis=0)).all()


def test_a_hidden_bias_may_be_nan(front):
    arguments, where = attention_case(20, 50, **DROP).arguments(), np.arange(50) % 3 != 0
    check(front, {**arguments, "where": where, "bias": np.where(where, 0.5, np.nan)})


@pytest.mark.parametrize("slope", [-0.2, 0.2])
def test_a_bias_that_moves_the_maximum_in_every_tile(front, slope):
    arguments = attention_case(20, 1500, heads=(), **DROP).arguments()
    check(front, {**arguments, "bias": np.arange(1500, dtype=np.float32) * np.float32(slope)})


@with_and_without_dropout
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_visible_nan_key_spoils_its_own_group_alone(front, drop, name):
    arguments = attention_case(20, 40, heads=(4,), groups=(2,), **drop).arguments()
    finite = results(front, arguments)
    arguments[name][0, 5] = np.nan
    spoiled = results(front, arguments)
    assert np.isnan(spoiled[0][:2]).any()
    for actual, expected in zip(spoiled, finite, strict=True):
        second_group = np.s_[len(actual) // 2 :]
        assert_same_bits(actual[second_group], expected[second_group])


@with_and_without_dropout
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("keys", [9, 300])
@pytest.mark.parametrize("share_of_lowest", [1, 1e-20])
def test_a_row_under_a_huge_negative_bias_is_uniform(front, drop, dtype, keys, share_of_lowest):
    # The bias swallows the scores, yet hides nothing. A saved log-sum-exp would lose the sum here.
    arguments = attention_case(1, keys, heads=(), dtype=dtype, **drop).arguments()
    q, k, v = (arguments[name].astype(np.float64) for name in "qkv")
    arguments["bias"] = np.full(keys, np.finfo(dtype).min * share_of_lowest, dtype)
    out, dq, dk, dv, dbias = results(front, arguments)

    dy = cases.output_gradient(out)
    weights = reference.dropout(np.full((1, keys), 1 / keys), drop.get("dropout_p", 0), seed=drop.get("seed"))
    dscores = weights * (dy @ v.T) - (dy * (weights @ v)).sum() / keys
    expected = weights @ v, dscores @ k / 4, dscores.T @ q / 4, weights.T @ dy, dscores[0]
    for actual, exact in zip((out, dq, dk, dv, dbias), expected, strict=True):
        cases.assert_within(actual, exact, 32 * np.finfo(dtype).eps * np.abs(exact).max())


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_padding_by_a_bias_of_the_lowest_finite_value(front, dtype):
    arguments = attention_case(20, 300, dtype=dtype, **DROP).arguments()
    padding = (np.arange(300) < 260) | (np.arange(300) > 290)  # whole tiles of it come first
    lowest = np.where(padding, reference.finfo(dtype).min, 0).astype(dtype)
    out, backward = front.attention(**arguments, bias=lowest)
    dy = cases.output_gradient(out)
    cases.check_attention(out, {**arguments, "where": ~padding})
    cases.check_attention_backward(backward(dy)[:3], dy, {**arguments, "where": ~padding})


def test_late_rows_of_a_huge_score_matrix_use_their_own_mask(front):
    length = 73728  # its square is past 2**32
    shard = keepbit.Shard((1, 1, length, length), (0, 0, length - 3, 0))
    check(front, attention_case(3, length, heads=(1, 1), sizes=(4, 4), shard=shard, **DROP).arguments())


def test_grouped_heads_match_repeated_ones(front):
    arguments = attention_case(30, 70, heads=(1, 8), groups=(1, 2), sizes=(512, 512), **DROP).arguments()
    repeated = {**arguments, **{name: arguments[name].repeat(4, axis=1) for name in "kv"}}
    cases.check_attention(front.attention(**arguments)[0], repeated)


def test_eval_is_p_0_and_draws_nothing(front):
    arguments, state = attention_case(4, 4).arguments(), torch.get_rng_state()
    out = front.attention(**arguments, dropout_p=0.5, training=False)[0]
    assert_same_bits(out, front.attention(**arguments)[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_backward_keeps_the_inputs_the_output_the_seed_and_two_numbers_a_query():
    q, k, v = (torch.ones(2, 256, 8, requires_grad=True) for _ in range(3))
    saved = saved_bytes(lambda: keepbit.torch.attention(q, k, v, dropout_p=0.1))
    assert 3 * q.nbytes < saved <= 4 * q.nbytes + 2 * 256 * 2 * 4 + 8


def test_the_output_lies_in_memory_as_q_does():
    q = torch.randn(2, 9, 3, 8).transpose(1, 2)
    assert keepbit.torch.attention(q, q, q[..., :5]).transpose(1, 2).is_contiguous()
