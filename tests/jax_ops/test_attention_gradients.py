"""Attention's gradients for each example and each result, and the memory that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import cases, reference
from tests.cases.attention import sized_logits
from tests.jax_ops.support import assert_close, normal, saved_for_backward

pytestmark = pytest.mark.usefixtures("quick_compilation")

P, SEED = 0.25, 7
QKV = [(2, 5, 4), (1, 6, 4), (1, 6, 3)]


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
@pytest.mark.each_value_once
def test_either_of_out_and_lse_may_go_unused(compiled, used):
    inputs = [normal(*shape) for shape in [*QKV, (2,)]]

    def total(q, k, v, sinks):
        return kb.attention(q, k, v, sinks=sinks, return_lse=True)[used].sum()

    q, k, v, sinks = map(np.asarray, inputs)
    dy, dlse = np.full((2, 5, 3), 1.0 - used), np.full((2, 5), float(used))
    dq, dk, dv, _, dsinks = reference.attention_backward(dy, q, k, v, sinks=sinks, dlse=dlse)
    expected = tuple(array.astype(np.float32) for array in (dq, dk, dv, dsinks))
    assert_close(compiled(jax.grad(total, (0, 1, 2, 3)))(*inputs), expected)


def test_attention_gradients_for_each_seed_and_length(compiled):
    q, k, v = normal(5, 4), normal(6, 4), normal(6, 3)

    def gradients(seed, length):
        def loss(q, k, v):
            return kb.attention(q, k, v, lengths=length, dropout_p=P, seed=seed).sum()

        return jax.grad(loss, (0, 1, 2))(q, k, v)

    found = compiled(jax.vmap(gradients))(jnp.array([1, 2]), jnp.array([6, 3]))
    for i, (seed, length) in enumerate([(1, 6), (2, 3)]):
        arrays = map(np.asarray, (np.ones((5, 3), np.float32), q, k, v))
        expected = reference.attention_backward(*arrays, lengths=np.array(length), dropout_p=P, seed=seed)
        assert_close([array[i] for array in found], [array.astype(np.float32) for array in expected[:3]])


def test_large_logits_of_examples_that_share_their_keys():
    """Forward has one group of six queries. Backward has three of two, whose logits round otherwise."""
    q, k, v = sized_logits(6, "huge").arguments().values()
    arguments = {"q": q[0].reshape(3, 2, 64), "k": k[0], "v": v[0]}
    dy = cases.output_gradient(arguments["q"])

    def gradients(q, dy):
        return jax.vjp(kb.attention, q, k[0], v[0])[1](dy)

    found = jax.device_get(jax.jit(jax.vmap(gradients))(arguments["q"], dy))
    for i, query in enumerate(arguments["q"]):
        cases.check_attention_backward([each[i] for each in found], dy[i], arguments | {"q": query})


def test_hidden_nan_reaches_no_second_derivative():
    q, kv = normal(2, 3, 4), normal(2, 5, 4).at[:, 3:].set(jnp.nan)

    def loss(inputs):
        return jnp.sin(kb.attention(*inputs, inputs[1], lengths=np.array([3, 0]))).sum()

    dq, dkv = jax.jit(lambda inputs: jax.jvp(jax.grad(loss), (inputs,), (inputs,))[1])((q, kv))
    assert dq[0].all() and jnp.isfinite(dq).all() and jnp.isfinite(dkv).all()
    assert not dq[1].any() and not dkv[:, 3:].any()


def test_attention_saves_no_scores_and_makes_none():
    q = normal(2, 1024, 8)

    def attend(q, k, v):
        return kb.attention(q, k, v, causal=True, dropout_p=P, seed=SEED)

    assert sum(array.size for array in saved_for_backward(attend, q, q, q)) <= 4 * q.size + 2 * 2048 + 2
    backward = jax.jit(jax.grad(lambda inputs: jnp.sin(attend(*inputs)).sum())).lower([q, q, q]).compile()
    assert backward.memory_analysis().temp_size_in_bytes < 1024 * 1024


def test_gradients_of_what_examples_with_their_own_seeds_share():
    q, k, v, bias, sinks = inputs = [normal(*shape) for shape in [*QKV, (5, 6), (2,)]]

    def attend(seed, q, k, v, bias, sinks):
        return kb.attention(q, k, v, bias=bias, sinks=sinks, dropout_p=P, seed=seed).sum()

    def total(inputs):
        return jax.vmap(lambda seed: attend(seed, *inputs))(jnp.arange(2)).sum()

    def by_reference(seed):
        arrays = map(np.asarray, (np.ones((2, 5, 3), np.float32), q, k, v))
        logits = {"bias": np.asarray(bias), "sinks": np.asarray(sinks)}
        return reference.attention_backward(*arrays, **logits, dropout_p=P, seed=seed)

    expected = [(a + b).astype(np.float32) for a, b in zip(by_reference(0), by_reference(1), strict=True)]
    assert_close(jax.jit(jax.grad(total))(inputs), expected)


@pytest.mark.parametrize("mapped", [False, True], ids=["broadcast", "unmapped"])
def test_shared_queries_are_not_expanded(mapped):
    q, k, v = normal(1, 2, 64, 32), normal(16, 2, 3, 32), normal(16, 2, 3, 1)
    attend = (lambda q, k, v: jax.vmap(kb.attention, (None, 0, 0))(q[0], k, v)) if mapped else kb.attention
    executable = jax.jit(attend).lower(q, k, v).compile()
    assert executable.memory_analysis().temp_size_in_bytes < 2 * q.nbytes
    expected = reference.attention(*map(np.asarray, (q, k, v)))
    assert_close(executable(q, k, v), expected.astype(np.float32))
