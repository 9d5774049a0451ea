"""Attention's forward mode, which holds the scores of one block of queries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from keepbit._formulas import blocks
from tests.cases import tangents as cases
from tests.jax_ops.support import assert_close, normal, split_case

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_QUERIES", 8)


@pytest.mark.parametrize("case", cases.EVERY_OPTION, ids=str)
def test_every_tangent_at_once(case):
    arguments = case.arguments()
    (arrays, options), tangents = split_case(arguments), cases.tangents_for(arguments)

    @jax.jit
    def tangent(arrays, tangents):
        moving = {name: arrays[name] for name in tangents}
        return jax.jvp(lambda moved: kb.attention(**arrays | moved, **options), (moving,), (tangents,))[1]

    cases.check_tangents(jax.tree.map(np.asarray, tangent(arrays, tangents)), arguments, tangents)


def test_a_seed_and_a_start_for_each_example():
    q, k = normal(11, 2), normal(30, 2)

    def both(seed, start):
        def attend(q):
            shard = kb.Shard((30, 30), (start, 0))
            return kb.attention(q, k, k, causal=True, dropout_p=0.25, seed=seed, shard=shard)

        return jax.jacfwd(attend)(q), jax.jacrev(attend)(q)

    assert_close(*jax.jit(jax.vmap(both))(jnp.array([1, 2]), jnp.array([0, 13])))


def loss(q):
    return jnp.sin(kb.attention(q, q, q, causal=True)).sum()


def slope(q):
    return jax.jvp(loss, (q,), (jnp.ones_like(q),))[1]


def test_its_own_gradient():
    q = normal(11, 2)
    assert_close(jax.jit(jax.grad(slope))(q), jax.jit(jax.grad(lambda q: jax.grad(loss)(q).sum()))(q))


def test_a_split_batch_and_an_export_of_any_length():
    q, mesh = normal(4, 1, 11, 2), jax.make_mesh((4,), ("batch",))
    expected = jax.jit(slope)(q)
    assert_close(jax.jit(slope)(jax.device_put(q, jax.NamedSharding(mesh, jax.P("batch")))), expected)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, 1, n, 2"), q.dtype)
    assert_close(jax.export.export(jax.jit(slope))(any_length).call(q), expected)


def test_no_array_holds_all_the_scores():
    q = normal(1024, 4)
    assert jax.jit(slope).lower(q).compile().memory_analysis().temp_size_in_bytes < 1024**2
