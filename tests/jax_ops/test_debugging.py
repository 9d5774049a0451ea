"""JAX's debugging modes report what is wrong, and nothing else."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests.jax_ops.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPE = (1, 4, 4, 4)
P, SEED = 0.25, 7
FIRST_ROW_EMPTY = np.tril(np.ones((1, 1, 4, 4), bool), -1)


def attention_extras(x):
    where, sinks = kb.BitMask.from_bool(FIRST_ROW_EMPTY), x.sum((0, 2, 3))
    out, lse = kb.attention(x, x, x, where, starts=1, softcap=2.0, sinks=sinks, return_lse=True)
    return out * jnp.expand_dims(lse, -1).astype(out.dtype)


OPERATORS = {
    "dropout": lambda x: kb.dropout(x, P, seed=SEED),
    "dropout_add": lambda x: kb.dropout_add(x, x, P, bias=x, seed=SEED),
    "apply_mask": lambda x: kb.apply_mask(x, kb.keep_mask(SHAPE, P, seed=SEED), P),
    "softmax": lambda x: kb.masked_softmax(x, FIRST_ROW_EMPTY),
    "log_softmax": kb.masked_log_softmax,
    "attention": lambda x: kb.attention(x, x, x, FIRST_ROW_EMPTY),
    "attention_extras": attention_extras,
    "dot_product_attention": lambda x: kb.dot_product_attention(x, x, x, mask=FIRST_ROW_EMPTY),
}


def jitted(function):
    """A new function each time, so that it is traced under the mode in force."""
    return jax.jit(lambda x: function(x))


def gradient(function):
    return lambda x: jax.vjp(function, x)[1](x)[0]


def tangent(function):
    return lambda x: jax.jvp(function, (x,), (x,))[1]


@contextlib.contextmanager
def watching_values():
    with jax.debug_nans(True), jax.debug_infs(True):
        yield


@pytest.mark.parametrize("name", OPERATORS)
def test_a_nan_is_reported(name):
    operator, x, nans = OPERATORS[name], normal(*SHAPE), jnp.full(SHAPE, jnp.nan)
    backward = jax.vjp(operator, x)[1]
    for function in (operator, jitted(operator), backward):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) encountered in"):
            function(nans)


@pytest.mark.parametrize("jit_is_off", [False, True])
def test_an_overflow_is_blamed_on_keepbit_at_every_call(jit_is_off):
    drop, x, largest = OPERATORS["dropout"], normal(*SHAPE), jnp.full(SHAPE, jnp.finfo("float32").max)
    with jax.debug_infs(True), jax.disable_jit(jit_is_off):
        for function in (drop, jitted(drop)) * 2:
            function(x)
            with pytest.raises(FloatingPointError, match=r"\(inf\) encountered in keepbit"):
                function(largest)


@pytest.mark.parametrize("jit_is_off", [False, True])
@pytest.mark.parametrize("name", ["dropout_add", "softmax", "log_softmax", "attention", "attention_extras"])
def test_finite_results_raise_no_alarm(name, jit_is_off):
    operator, x = OPERATORS[name], normal(*SHAPE)
    for function in (operator, tangent(operator), gradient(jitted(operator)), gradient(gradient(operator))):
        with watching_values(), jax.disable_jit(jit_is_off):
            result = function(x)
        assert np.isfinite(result).all()


def test_a_hidden_minus_infinity_that_backward_keeps_raises_no_alarm():
    def loss(x):
        bias, sinks = jnp.where(FIRST_ROW_EMPTY, x, -jnp.inf), jnp.full(4, -jnp.inf)
        out = kb.attention(x, x, x, bias=bias, sinks=sinks)
        return jnp.where(FIRST_ROW_EMPTY, kb.masked_log_softmax(out, FIRST_ROW_EMPTY), 0).sum()

    x = normal(*SHAPE)
    with watching_values():
        watched = jax.grad(jitted(loss))(x)
    assert_close(watched, jitted(jax.grad(loss))(x))


def test_a_nan_that_only_a_second_derivative_meets_is_reported():
    x, nans = normal(*SHAPE), jnp.full(SHAPE, jnp.nan)
    backward = jax.vjp(gradient(OPERATORS["softmax"]), x)[1]
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        backward(nans)


def test_hidden_scores_raise_no_alarm_on_their_way_into_the_residual():
    x = normal(*SHAPE)
    with watching_values():
        actual = kb.dot_product_attention(x, x, x, is_causal=True, return_residual=True)
    expected = jitted(lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True, return_residual=True))
    assert_close(actual, expected(x))


@pytest.mark.parametrize("name", OPERATORS)
def test_tracing_passes_jaxs_strictest_checks(name):
    """Lowering traces the formulas, so nothing need be compiled."""
    operator, x = OPERATORS[name], normal(*SHAPE, dtype=np.float16)
    with (
        jax.checking_leaks(),
        jax.enable_checks(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        lowered = jitted(gradient(gradient(operator))).trace(x).lower(lowering_platforms=("cuda",))
    assert (lowered.out_info.shape, lowered.out_info.dtype) == (x.shape, x.dtype)


def test_device_arrays_and_a_key_need_no_transfer():
    x, key, where = normal(*SHAPE), jax.random.key(SEED), jnp.asarray(FIRST_ROW_EMPTY)

    def layers(x):
        out = kb.attention(x, x, x, where, dropout_p=P, seed=key)
        return kb.masked_softmax(kb.dropout(out, P, seed=key), where)

    for function in (gradient(layers), jitted(gradient(layers))):
        with jax.transfer_guard("disallow"):
            guarded = function(x)
        assert_close(guarded, function(x), 0)
