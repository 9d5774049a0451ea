"""Flax's layers with keepbit's attention, `keepbit.flax.Dropout`, and patching."""

import pickle
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import reference
from tests.jax_ops.support import assert_close, assert_equal

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
import keepbit.flax  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), np.float32))


class OwnDropout(nnx.Dropout):
    pass


class Block(nnx.Module):
    def __init__(self, rate=0.5, attention_rate=0.5, **attention_options):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(
            2, 8, dropout_rate=attention_rate, decode=False, rngs=rngs, **attention_options
        )
        self.layers = nnx.List([nnx.Dropout(rate, rngs=rngs), OwnDropout(0.0)])

    def __call__(self, x, **options):
        return self.layers[0](self.attention(x, mask=CAUSAL, **options))


def test_linen_agrees_when_deterministic_and_drops_in_training():
    stock = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5)
    ours = stock.clone(attention_fn=kb.dot_product_attention)

    @jax.jit
    def run(key):
        weights = stock.init(key, X, deterministic=True)
        evaluated = [
            layer.apply(
                weights, X, mask=CAUSAL, deterministic=True, sow_weights=True, mutable="intermediates"
            )
            for layer in (ours, stock)
        ]
        trained = [
            ours.apply(weights, X, mask=CAUSAL, deterministic=False, rngs={"dropout": jax.random.key(seed)})
            for seed in (1, 1, 2)
        ]
        return evaluated, trained

    (actual, expected), (first, again, other) = run(jax.random.key(0))
    assert_close(actual, expected)
    assert_equal(first, again)
    assert abs(first - other).max() > 0.1 and abs(first - actual[0]).max() > 0.1


@pytest.mark.filterwarnings("ignore:Using .Module.sow... outside:DeprecationWarning")
def test_a_patched_model_agrees_in_eval_with_its_gradients_and_sown_weights():
    @nnx.jit
    def run(model):
        gradients = nnx.grad(lambda model: jnp.sin(model(X)).sum())(model)
        return model(X, sow_weights=True), gradients.attention.query, nnx.pop(model, nnx.Intermediate)

    stock, ours = Block(), keepbit.flax.patch(Block())
    stock.eval(), ours.eval()
    assert_close(run(ours), run(stock))


@pytest.mark.parametrize("rates", [(0.5, 0.0), (0.0, 0.5)], ids=["dropout", "attention"])
def test_a_patched_model_draws_a_new_mask_at_each_training_step(rates):
    step = nnx.jit(lambda model: model(X))
    model, twin = keepbit.flax.patch(Block(*rates)), keepbit.flax.patch(Block(*rates))
    model.train(), twin.train()
    first, second = step(model), step(model)
    assert abs(first - second).max() > 0.1
    assert_equal(step(twin), first)


def test_decoding_ignores_what_the_unused_cache_holds():
    layer = keepbit.flax.patch(Block().attention)
    layer.eval()
    expected = nnx.jit(lambda layer: layer(X, mask=CAUSAL))(layer)
    layer.init_cache(X.shape)
    layer.cached_value[...] += jnp.nan
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(jnp.concatenate([step(layer, X[:, i : i + 1]) for i in range(3)], 1), expected[:, :3])


def test_patch_swaps_only_the_defaults_and_unpatch_restores_them():
    model, custom = Block(), Block(attention_fn=linen.dot_product_attention)
    layer, (structure, state) = model.layers[0], nnx.split(model)
    assert keepbit.flax.patch(keepbit.flax.patch(model)) is model
    assert model.layers[0] is layer and [type(layer) for layer in model.layers] == [
        keepbit.flax.Dropout,
        OwnDropout,
    ]
    assert nnx.clone(model).attention.attention_fn is kb.dot_product_attention
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(state)
    assert keepbit.flax.patch(custom).attention.attention_fn is linen.dot_product_attention
    assert keepbit.flax.unpatch(model) is model and nnx.graphdef(model) == structure


@pytest.mark.parametrize(
    "swapped_in", [keepbit.flax.Dropout, keepbit.flax.linen.Dropout, kb.dot_product_attention]
)
def test_pickles_name_public_paths(swapped_in):
    stored = pickle.dumps(swapped_in)
    assert b"._" not in stored and pickle.loads(stored) is swapped_in


def test_patch_refuses_linen_with_a_pointer():
    with pytest.raises(TypeError, match="attention_fn="):
        keepbit.flax.patch(linen.Dense(3))


def test_dropout_applies_the_mask_of_its_streams_next_key():
    layer = keepbit.flax.Dropout(0.3, broadcast_dims=(1, -2), rngs=nnx.Rngs(dropout=1))
    high, low = map(int, jax.random.key_data(nnx.clone(layer).rngs()))
    assert isinstance(layer, nnx.Dropout)
    assert_equal(layer(X), reference.dropout(X, 0.3, seed=high * 2**32 + low, shared_axes=1))
    assert_equal(layer(X, rngs=jax.random.key(4)), reference.dropout(X, 0.3, seed=4, shared_axes=1))
    assert_equal(layer(X, rngs=nnx.Rngs(dropout=2)), layer(X, rngs=nnx.Rngs(dropout=2).dropout))
    assert layer(X, deterministic=True) is X


def test_dropouts_errors_cost_no_key():
    layer = keepbit.flax.Dropout(0.3, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="has type int32"):
        layer(jnp.arange(3))
    layer.broadcast_dims = (3,)
    with pytest.raises(ValueError, match="broadcast_dims is 3"):
        layer(X)
    assert layer.rngs.count[...] == 0
    with pytest.raises(ValueError, match="rngs is None"):
        keepbit.flax.Dropout(0.3)(X)
    with pytest.raises(ValueError, match="rate is nan"):
        keepbit.flax.Dropout(float("nan"))(X)
    with pytest.raises(ValueError, match="deterministic is None"):
        keepbit.flax.Dropout(0.3, deterministic=None)(X)


def test_the_example_learns_its_task(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["flax_training.py", "--steps=60"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flax_training.py"), run_name="__main__")
    patched, unpatched = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert patched == unpatched > 95
