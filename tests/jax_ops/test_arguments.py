"""Seeds, masks as pytrees, and the messages for bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import keepbit
import keepbit.jax as kb
import keepbit.torch
from tests import cases, reference
from tests.cases.tensors import to_array, to_tensor
from tests.jax_ops.support import assert_equal, normal

X = np.ones((4, 2, 4), np.float32)


def packed(*shape):
    return kb.BitMask.from_bool(jnp.ones(shape, bool))


def attend_to_keys(keys, first, **options):
    return kb.attention(X, X, X, causal="upper_left", shard=kb.Shard((4, 2, keys), (0, 0, first)), **options)


def bits_for(seed):
    return kb.keep_mask(100, 0.3, seed=seed).bits


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_seed_gives_the_same_bits_in_numpy_pytorch_and_jax(dtype):
    x = np.asarray(normal(33, 77)).astype(dtype)
    expected = keepbit.dropout(x, 0.1, seed=42)
    cases.assert_same_bits(kb.dropout(x, 0.1, seed=jax.random.key(42)), expected)
    cases.assert_same_bits(
        to_array(keepbit.torch.dropout(to_tensor(x), 0.1, seed=torch.tensor(42))), expected
    )


@pytest.mark.parametrize(
    ("make_seed", "number"),
    [
        (lambda: jax.random.key(9), 9),
        (lambda: jax.random.PRNGKey(9), 9),
        (lambda: np.array([3, 9], np.uint32), 3 * 2**32 + 9),
        (lambda: jax.random.wrap_key_data(jnp.array([3, 9], jnp.uint32)), 3 * 2**32 + 9),
        (lambda: np.uint64(2**63 + 1), 2**63 + 1),
        (lambda: np.array(-(2**40)), -(2**40)),
        (lambda: jnp.int32(-5), -5),
        (lambda: jnp.int8(-5), -5),
        (lambda: jnp.uint32(2**32 - 5), 2**32 - 5),
    ],
)
def test_each_kind_of_seed_stands_for_its_number(make_seed, number):
    assert_equal(bits_for(make_seed()), reference.pack(reference.keep_mask((100,), 0.3, seed=number)))


def test_traced_64_bit_seeds_and_starts(compiled):
    def bits(seed, start):
        return kb.keep_mask(64, 0.3, seed=seed, shard=kb.Shard((2**50,), (start,))).bits

    with jax.enable_x64():
        found = compiled(bits)(jnp.int64(-(2**40)), jnp.int64(2**45 + 3))
    expected = reference.keep_mask((64,), 0.3, seed=-(2**40), shard=kb.Shard((2**50,), (2**45 + 3,)))
    assert_equal(found, reference.pack(expected))


def test_other_key_types_go_through_random_bits():
    key = jax.random.key(4, impl="rbg")
    high, low = map(int, jax.random.bits(key, (2,), jnp.uint32))
    assert_equal(bits_for(key), bits_for(high * 2**32 + low))
    with jax.default_prng_impl("rbg"):
        assert_equal(bits_for(jax.random.PRNGKey(4)), bits_for(key))


def test_no_seed_is_needed_where_no_mask_is():
    assert_equal(kb.dropout(X, 0.5, training=False), X)
    assert_equal(kb.dropout(X, 0.0), X)
    assert_equal(kb.dropout(X * np.nan, 1.0), X * 0)


def test_a_bitmask_is_a_pytree_of_its_bytes():
    keep = jax.jit(lambda keep: keep)(kb.keep_mask((3, 7), 0.5, seed=1))
    assert isinstance(keep, keepbit.BitMask) and isinstance(keep.to_bool(), jax.Array)
    assert keep.shape == (3, 7) and jax.tree.leaves(keep) == [keep.bits]
    assert_equal(keep.to_bool(), reference.keep_mask((3, 7), 0.5, seed=1))


def test_host_integers_keep_their_high_bits_without_64_bit_mode():
    y = kb.masked_softmax(
        np.zeros((2, 2), ">f4"), np.array([2**32, 2**40]), lengths=np.array([2**32, -(2**32) + 1])
    )
    assert_equal(y, np.array([[0.5, 0.5], [0, 0]], np.float32))


DROPPING = {
    "dropout": lambda p, seed: kb.dropout(X, p, seed=seed),
    "dropout_add": lambda p, seed: kb.dropout_add(X, X, p, seed=seed),
    "keep_mask": lambda p, seed: kb.keep_mask(X.shape, p, seed=seed),
    "attention": lambda p, seed: kb.attention(X, X, X, dropout_p=p, seed=seed),
    "dot_product_attention": lambda p, seed: kb.dot_product_attention(
        X, X, X, dropout_rate=p, dropout_rng=seed
    ),
}


@pytest.mark.parametrize("call", DROPPING.values(), ids=DROPPING)
def test_plain_messages_while_tracing(call):
    with pytest.raises(ValueError, match=r"(seed|dropout_rng) is None.*jax.random.key"):
        jax.jit(lambda: call(0.1, None))()
    with pytest.raises(TypeError, match=r"(p|rate) is a traced value; it must be static"):
        jax.jit(lambda p: call(p, 0))(0.1)
    for p in (float("nan"), -0.1, 1.5):
        with pytest.raises(ValueError, match=rf"(p|rate) is {p}; it must be a number from 0 to 1"):
            jax.jit(lambda seed, p=p: call(p, seed))(0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kb.dropout(jnp.arange(3), seed=0), TypeError, "x has type int32"),
        (lambda: kb.dropout(np.ma.ones(3), seed=0), TypeError, "x is a numpy.ma array"),
        (lambda: kb.dropout(None, seed=0), TypeError, "x is a NoneType"),
        (lambda: kb.dropout(X, seed=1.5), TypeError, "seed is 1.5"),
        (lambda: kb.dropout(X, seed=jnp.ones(2)), TypeError, "seed has type float32"),
        (lambda: kb.dropout(X, seed=2**64), ValueError, "below 2..64"),
        (lambda: kb.dropout(X, seed=jax.random.split(jax.random.key(0))), ValueError, "jax.vmap"),
        (lambda: kb.dropout(X, seed=np.zeros((3, 2), np.uint32)), ValueError, "jax.vmap"),
        (lambda: kb.dropout(X, 1.0, shard=kb.Shard(X.shape, (0, 0, 0))), ValueError, "shard is given"),
        (
            lambda: kb.attention(X, X, X, dropout_p=1, shard=kb.Shard((4, 2, 2), (0, 0, 0))),
            ValueError,
            "shard is given",
        ),
        (lambda: jax.eval_shape(lambda: kb.masked_softmax(jnp.ones(2**31), lengths=1)), ValueError, "x64"),
        (lambda: kb.dot_product_attention(X, X, X, mask=np.ones(3)), ValueError, r"mask has shape \(3,\)"),
        (lambda: kb.dot_product_attention(X, X, X[:3]), ValueError, "query, key and value"),
        (lambda: kb.dot_product_attention(X, X, X, dropout_rng="a"), TypeError, "dropout_rng is 'a'"),
        (
            lambda: jax.jit(lambda s: kb.dot_product_attention(X, X, X, scale=s))(X[0, 0]),
            ValueError,
            "scale has shape",
        ),
        (lambda: kb.dropout(X, seed=0, shared_axes=(0, -3)), ValueError, "repeats an axis"),
        (lambda: kb.dropout(X, seed=0, shard=kb.Shard(X.shape, (1, 0, 0))), ValueError, "leaves the whole"),
        (
            lambda: jax.jit(lambda on: kb.dropout(X, seed=0, training=on))(True),
            TypeError,
            "training is a traced",
        ),
        (lambda: kb.dropout_add(X, jnp.ones(3), 0.1, seed=0), ValueError, "residual has shape"),
        (lambda: kb.apply_mask(X, X, 0.1), TypeError, "keep has type float32"),
        (lambda: kb.apply_mask(X, kb.keep_mask(32, 0.1, seed=0), 0.1), ValueError, "keep has shape"),
        (lambda: kb.masked_softmax(X, X), TypeError, "mask != 0"),
        (lambda: kb.masked_softmax(X, lengths=[1.0]), TypeError, "lengths has type float"),
        (
            lambda: jax.jit(lambda t: kb.masked_softmax(X, temperature=t))(1.0),
            TypeError,
            "temperature is a traced",
        ),
        (lambda: kb.attention(X, X[:3], X[:3]), ValueError, "must divide"),
        (lambda: kb.masked_softmax(X, starts=[1.0]), TypeError, "starts has type float"),
        (lambda: kb.attention(X, X, X, starts=[0, 1]), ValueError, r"starts has shape \(2,\)"),
        (lambda: kb.masked_softmax(X, packed(2, 4)), ValueError, "BitMask.from_bool"),
        (lambda: kb.attention(X, X, X, packed(4)), ValueError, r"where has shape \(4,\)"),
        (
            lambda: kb.masked_softmax(X, jax.tree.map(lambda bits: bits[:1], packed(*X.shape))),
            ValueError,
            r"bits has shape \(1,\)",
        ),
        (lambda: kb.masked_softmax(X, bias=packed(4)), TypeError, "bias is a BitMask"),
        *(
            (lambda cap=cap: kb.attention(X, X, X, softcap=cap), ValueError, f"softcap is {cap}")
            for cap in (0.0, -1.0, np.inf, np.nan)
        ),
        (lambda: jax.jit(lambda c: kb.attention(X, X, X, softcap=c))(1.0), TypeError, "softcap is a traced"),
        (lambda: kb.attention(X, X, X, sinks=np.ones(2)), ValueError, r"sinks has shape.*must be \(4,\)"),
        (lambda: kb.attention(X, X, X, sinks=np.arange(4)), TypeError, "sinks has type int"),
        (
            lambda: jax.jit(lambda on: kb.attention(X, X, X, return_lse=on))(True),
            TypeError,
            "return_lse is a traced",
        ),
        (lambda: attend_to_keys(4, 0, return_lse=False), NotImplementedError, "return_lse=True"),
        (lambda: attend_to_keys(4, 3, return_lse=True), ValueError, "leaves the whole"),
        (lambda: jax.jit(lambda at: attend_to_keys(2**31, at, return_lse=True))(0), ValueError, "x64"),
        (lambda: kb.dot_product_attention(X, X, X, implementation="flash"), ValueError, "'xla'"),
        (
            lambda: kb.dot_product_attention(X, X, X, query_seq_lengths=[1, 2]),
            ValueError,
            "query_seq_lengths",
        ),
        (lambda: kb.dot_product_attention(X, X, X, local_window_size=(1, 2, 3)), ValueError, "left, right"),
        (
            lambda: kb.dot_product_attention(X, X, X, qk_attn_weights_einsum=jnp.einsum),
            ValueError,
            "together",
        ),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("lengths", "seen"), [([2**70, 1], [4, 1]), ([2**63, -1], [4, 0]), ([], [])])
def test_python_integers_of_any_size_are_lengths_and_starts(lengths, seen):
    x = jnp.ones((len(seen), 4))
    assert jnp.count_nonzero(kb.masked_softmax(x, lengths=lengths), axis=1).tolist() == seen
    assert (4 - jnp.count_nonzero(kb.masked_softmax(x, starts=lengths), axis=1)).tolist() == seen


def test_a_broadcast_host_array_is_not_expanded():
    row = np.ones(50, np.float32)

    def use(x):
        bias, where = np.broadcast_to(row, x.shape), np.broadcast_to(row > 0, x.shape)
        y = kb.masked_softmax(x, where, bias=bias, lengths=np.broadcast_to(9, x.shape[:-1]))
        y = kb.apply_mask(kb.dropout_add(y, bias, 0.1, bias=bias, seed=0), where, 0.1)
        return kb.dot_product_attention(*[y.swapaxes(0, 1)] * 3, bias, where)

    program = jax.make_jaxpr(use)(jax.ShapeDtypeStruct((2, 50, 50), "float32"))
    assert max(constant.size for constant in program.consts) == row.size
