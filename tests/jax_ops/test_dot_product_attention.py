"""`dot_product_attention` beside `jax.nn`'s, and with Flax's keywords."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import reference
from tests.jax_ops.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

T, S = 5, 7
MASK = np.random.default_rng(0).random((2, 1, T, S)) < 0.7
MASK[..., 0] = True  # for a query that sees nothing, the two are meant to differ


def inputs(batch=(2,), groups=4):
    return normal(*batch, T, 4, 8), normal(*batch, S, groups, 8), normal(*batch, S, groups, 8, seed=1)


def both(function, theirs, *arrays):
    """Results and gradients of `function(attention, *arrays)`, with keepbit's attention and with theirs."""

    def differentiate(attention, arrays):
        out, backward = jax.vjp(lambda *arrays: function(attention, *arrays), *arrays)
        return out, backward(jax.tree.map(jnp.cos, out))

    return jax.jit(lambda arrays: [differentiate(f, arrays) for f in (kb.dot_product_attention, theirs)])(
        arrays
    )


@pytest.mark.parametrize(
    "options",
    [
        {"implementation": "xla"},
        {"mask": MASK},
        {"mask": MASK[0, 0], "scale": 0.1},
        {"scale": -0.5},
        {"is_causal": True},
        {"local_window_size": 1},
        {"local_window_size": (2, 3), "is_causal": True},
        {"query_seq_lengths": np.int32([5, 2])},
        {"key_value_seq_lengths": np.int32([3, 7])},
        {"query_seq_lengths": np.int32([0, 4]), "key_value_seq_lengths": np.int32([3, 7]), "mask": MASK},
        {"return_residual": True, "is_causal": True, "mask": MASK},
    ],
    ids=lambda options: "-".join(options),
)
def test_agrees_with_jax_nn(options):
    def call(attention, q, k, v, bias):
        return attention(q, k, v, bias, **options)

    assert_close(*both(call, jax.nn.dot_product_attention, *inputs(groups=2), normal(4, T, S)))


def test_no_batch_axis_and_a_traced_scale():
    def call(attention, q, k, v, scale):
        return attention(q, k, v, scale=scale, return_residual=True)

    assert_close(*both(call, jax.nn.dot_product_attention, *inputs(batch=(), groups=1), jnp.float32(0.3)))


@pytest.mark.parametrize("module", ["jax.nn", "flax.linen", "flax.nnx"])
def test_takes_every_argument_of_the_original(module):
    theirs = inspect.signature(pytest.importorskip(module).dot_product_attention).parameters
    assert theirs.keys() <= inspect.signature(kb.dot_product_attention).parameters.keys()


def test_has_linens_defaults():
    linen, ours = pytest.importorskip("flax.linen"), inspect.signature(kb.dot_product_attention).parameters
    for name, parameter in inspect.signature(linen.dot_product_attention).parameters.items():
        assert ours[name].default == parameter.default


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.bfloat16},
        {"qk_attn_weights_einsum": jnp.einsum, "attn_weights_value_einsum": jnp.einsum},
    ],
    ids=["dtype", "einsums"],
)
def test_agrees_with_linen_on_two_batch_axes_and_a_float_mask(options):
    linen = pytest.importorskip("flax.linen")

    def call(attention, q, k, v):
        return attention(
            q, k, v, None, MASK.astype(np.float32), dropout_rate=0.5, deterministic=True, **options
        )

    assert_close(
        *both(call, linen.dot_product_attention, *inputs((3, 2))), 0.03 if "dtype" in options else 2e-5
    )


@pytest.mark.parametrize(
    "options", [{}, {"einsum_dot_general": jax.lax.dot_general}], ids=["kernel", "scores"]
)
@pytest.mark.parametrize("broadcast", [True, False])
@pytest.mark.each_value_once
def test_drops_by_keepbits_mask(broadcast, options):
    arrays = inputs()
    out = kb.dot_product_attention(
        *arrays, dropout_rate=0.4, dropout_rng=jax.random.key(5), broadcast_dropout=broadcast, **options
    )
    heads_first = (np.asarray(array).swapaxes(1, 2) for array in arrays)
    expected = reference.attention(
        *heads_first, dropout_p=0.4, seed=5, shared_axes=(0, 1) if broadcast else ()
    )
    assert_close(out, expected.swapaxes(1, 2).astype(np.float32))


def test_a_query_that_sees_nothing_gives_zeros():
    out, residual = kb.dot_product_attention(*inputs(), mask=np.zeros(S, bool), return_residual=True)
    assert not out.any() and jnp.isneginf(residual).all()


def test_the_residual_holds_no_scores():
    def loss(q):
        out, residual = kb.dot_product_attention(q, q, q, is_causal=True, return_residual=True)
        return out.sum(), residual

    backward = jax.jit(jax.grad(loss, has_aux=True)).lower(normal(1, 1024, 2, 8)).compile()
    assert backward.memory_analysis().temp_size_in_bytes < 1024 * 1024


@pytest.mark.parametrize(
    "options", [{"dropout_rate": 1.0}, {"einsum_dot_general": jax.lax.dot_general}], ids=["dropout", "scores"]
)
def test_the_residual_is_the_same_under_dropout_and_linens_products(options):
    def residual(attention, **options):
        return attention(*inputs(groups=2), mask=MASK, return_residual=True, **options)[1]

    ours, theirs = kb.dot_product_attention, jax.nn.dot_product_attention
    assert_close(*jax.jit(lambda: (residual(ours, **options), residual(theirs)))())


def test_the_result_has_the_querys_rank():
    q, k, v = inputs(batch=(1,))
    assert jax.eval_shape(kb.dot_product_attention, q[0], k, v).shape == q.shape[1:]


def test_held_scores_ignore_padding_broadcast_the_batch_and_allow_strict_promotion():
    (q, k, _), v = inputs(batch=(1,), groups=2), inputs(groups=2)[2]
    k, v = k.at[:, 5:].set(jnp.nan), v.at[:, 5:].set(jnp.nan)

    def run(**options):
        def attend(*arrays):
            lengths = np.int32([5, 2])
            return kb.dot_product_attention(*arrays, key_value_seq_lengths=lengths, is_causal=True, **options)

        out, backward = jax.vjp(attend, q, k, v)
        return out, backward(out)

    with jax.numpy_rank_promotion("raise"):
        assert_close(*jax.jit(lambda: (run(einsum_dot_general=jax.lax.dot_general), run()))())
