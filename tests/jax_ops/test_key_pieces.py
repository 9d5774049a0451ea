"""Attention on pieces of the keys, joined by their `lse`, is attention on the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as Spec

import keepbit.jax as kb
from tests import cases, reference
from tests.jax_ops.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

HEADS, TOKENS, PIECE = 2, 12, 3
SCORES = (HEADS, TOKENS, TOKENS)
OPTIONS = {"causal": True, "window": (4, 0), "softcap": 2.0, "dropout_p": 0.3, "seed": 5}
STARTS = np.int32([0, 2])  # so the second head's first queries see no key in any piece


def inputs():
    return normal(HEADS, TOKENS, 4), normal(1, TOKENS, 4), normal(1, TOKENS, 3), normal(HEADS)


def attend_to_piece(q, k, v, sinks, first_key):
    sinks = jnp.where(first_key == 0, sinks, -jnp.inf)
    shard = kb.Shard(SCORES, (0, 0, first_key))
    starts = STARTS - first_key
    return kb.attention(q, k, v, starts=starts, sinks=sinks, shard=shard, return_lse=True, **OPTIONS)


def joined(outs, lses):
    return (kb.masked_softmax(lses, axis=0)[..., None] * outs).sum(0)


def in_a_loop(q, k, v, sinks):
    pieces = [attend_to_piece(q, k[:, a:b], v[:, a:b], sinks, a) for a, b in [(0, 5), (5, TOKENS)]]
    return joined(*map(jnp.stack, zip(*pieces, strict=True)))


def under_vmap(q, k, v, sinks):
    k, v = (array.reshape(1, -1, PIECE, array.shape[-1]) for array in (k, v))
    attend = jax.vmap(attend_to_piece, (None, 1, 1, None, 0))
    return joined(*attend(q, k, v, sinks, jnp.arange(0, TOKENS, PIECE)))


def under_shard_map(q, k, v, sinks):
    mesh, by_key = jax.make_mesh((4,), ("keys",), (jax.sharding.AxisType.Auto,)), Spec(None, "keys")

    @jax.shard_map(mesh=mesh, in_specs=(Spec(), by_key, by_key, Spec()), out_specs=Spec("keys"))
    def attend(*arrays):
        return tuple(x[None] for x in attend_to_piece(*arrays, PIECE * jax.lax.axis_index("keys")))

    return joined(*attend(q, k, v, sinks))


@pytest.mark.parametrize(
    ("compiled", "attend"),
    [("kernel", in_a_loop), ("kernel", under_vmap), ("kernel", under_shard_map), ("formula", under_vmap)],
    indirect=["compiled"],
)
def test_joined_pieces_give_the_wholes_output_and_gradients(compiled, attend):
    arrays, dy = inputs(), normal(HEADS, TOKENS, 3)

    def both(*arrays):
        out, backward = jax.vjp(attend, *arrays)
        return [out, *backward(dy)]

    q, k, v, sinks = map(np.asarray, arrays)
    whole = {"q": q, "k": k, "v": v, "sinks": sinks, "starts": STARTS, **OPTIONS}
    dq, dk, dv, _, dsinks = reference.attention_backward(np.asarray(dy), **whole)
    expected = [reference.attention(**whole), dq, dk, dv, dsinks]
    assert_close(compiled(both)(*arrays), [array.astype(np.float32) for array in expected])


@pytest.mark.parametrize("types", [("uint32", "uint8"), ("int8", "int8")], ids="-".join)
def test_keys_that_start_after_the_queries_wrap_no_traced_start(compiled, types):
    q, kv = np.asarray(normal(4, 4)), np.asarray(normal(5, 4))
    arguments = {"q": q, "k": kv, "v": kv, "window": (None, 121), "return_lse": True}

    def attend(*start):
        with jax.numpy_dtype_promotion("strict"):
            return kb.attention(**arguments, shard=kb.Shard((200, 200), start))

    found = compiled(attend)(*(np.array(at, dtype) for at, dtype in zip((1, 123), types, strict=True)))
    cases.check_attention(jax.device_get(found), arguments | {"shard": kb.Shard((200, 200), (1, 123))})
