"""Each error's advice, followed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import reference
from tests.jax_ops.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
DROPPED = reference.dropout(X, 0.5, seed=7)


def test_a_traced_option_is_made_static():
    def drop(x, p):
        return kb.dropout(x, p, seed=7)

    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(drop)(X, 0.5)
    assert_equal(jax.jit(drop, static_argnames="p")(X, 0.5), DROPPED)


def test_a_masked_array_is_filled_or_taken_apart():
    x = np.ma.masked_less(X, 0)
    with pytest.raises(TypeError, match=r"x.filled\(...\), or its data with the mask"):
        kb.masked_softmax(x)
    expected = reference.masked_softmax(X, X >= 0).astype(np.float32)
    assert_close([kb.masked_softmax(x.filled(-np.inf)), kb.masked_softmax(x.data, ~x.mask)], [expected] * 2)


def test_a_bitmask_is_unpacked_where_an_array_is_wanted():
    mask = kb.keep_mask((2, 2), 0.3, seed=1)
    with pytest.raises(TypeError, match=r"mask.to_bool\(\)"):
        kb.dot_product_attention(X, X, X, mask=mask)
    expected = jax.nn.dot_product_attention(X, X, X, mask=mask.to_bool())
    assert_close(kb.dot_product_attention(X, X, X, mask=mask.to_bool()), expected)


def test_a_missing_seed_is_given_and_a_batch_of_keys_is_mapped():
    with pytest.raises(ValueError, match=r"jax\.random\.key"):
        kb.dropout(X, 0.5)
    assert_equal(kb.dropout(X, 0.5, seed=jax.random.key(7)), DROPPED)
    keys = jnp.stack([jax.random.key(6), jax.random.key(7)])
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        kb.dropout(X, 0.5, seed=keys)
    assert_equal(jax.vmap(lambda key: kb.dropout(X, 0.5, seed=key))(keys)[1], DROPPED)


def test_a_far_start_is_an_int_or_has_64_bits():
    def attend(start):
        shard = kb.Shard((2, 2**30, 2**30), (0, start, start))
        return kb.attention(X, X, X, causal=True, shard=shard, return_lse=True)[0]

    with pytest.raises(ValueError, match="pass ints as the start, or turn on jax_enable_x64"):
        jax.jit(attend)(2**30 - 3)
    expected = reference.attention(X, X, X, causal=True).astype(np.float32)
    assert_close(attend(2**30 - 3), expected)
    with jax.enable_x64():
        assert_close(jax.jit(attend)(2**30 - 3), expected)


def test_lengths_along_a_huge_axis_have_64_bits():
    def shape():
        return jax.eval_shape(lambda: kb.masked_softmax(jnp.ones(2**31, jnp.float32), lengths=1)).shape

    with pytest.raises(ValueError, match="turn on jax_enable_x64"):
        shape()
    with jax.enable_x64():
        assert shape() == (2**31,)


def test_linens_einsums_are_two_or_one():
    pair = {"qk_attn_weights_einsum": jnp.einsum, "attn_weights_value_einsum": jnp.einsum}
    third = {"einsum_dot_general": jax.lax.dot_general}
    with pytest.raises(ValueError, match="pass the first two, or the third alone"):
        kb.dot_product_attention(X, X, X, **pair, **third)
    for einsums in (pair, third):
        assert_close(kb.dot_product_attention(X, X, X, **einsums), jax.nn.dot_product_attention(X, X, X))
