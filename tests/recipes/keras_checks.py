"""The Keras layers of `docs/guides/recipes.md`, beside Keras's own. `test_recipes.py` runs these."""

import contextlib

import keras
import numpy as np
import pytest

import keepbit
from benchmarks._manual import GUIDES, run_blocks

ON_JAX = keras.backend.backend() == "jax"
RNG = np.random.default_rng(0)
X, MEMORY = RNG.standard_normal((2, 5, 8), np.float32), RNG.standard_normal((2, 7, 8), np.float32)
PADDING = np.arange(7) < np.array([[7], [3]])
VISIBLE = RNG.random((2, 2, 5, 7)) < 0.6
as_numpy = keras.ops.convert_to_numpy


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("guide")):
        return run_blocks(GUIDES / "recipes.md", "" if ON_JAX else "keras")


def pair(guide, shapes=(X.shape, MEMORY.shape), **options):
    kinds = guide.MultiHeadAttention, keras.layers.MultiHeadAttention
    layers = [kind(2, 4, **{"dropout": 0.5, **options}) for kind in kinds]
    for layer in layers:
        layer.build(*shapes)
    layers[0].set_weights(layers[1].get_weights())
    return layers


def result_and_gradient(function, x):
    if ON_JAX:
        import jax

        def both(x):
            result, pull_back = jax.vjp(function, x)
            return result, pull_back(result)[0]

        return jax.jit(both)(x)
    x = keras.ops.convert_to_tensor(x).requires_grad_()
    (result := function(x)).backward(result.detach())
    return result, x.grad


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"dropout": 0.0}, {}),
        ({"value_dim": 3, "use_gate": True}, {"attention_mask": VISIBLE[0, 0]}),
        ({}, {"attention_mask": VISIBLE[:, 0].astype("float32")}),
        ({}, {"attention_mask": VISIBLE}),
        ({}, {"use_causal_mask": True}),
        ({"sliding_window": 2}, {"value_mask": PADDING, "use_causal_mask": True}),
    ],
    ids=["none", "one for all", "each example", "each head", "causal", "window and padding"],
)
def test_attention_is_keras_own(guide, options, masks):
    ours, stock = (
        result_and_gradient(lambda x, layer=layer: layer(x, MEMORY, **masks), X)
        for layer in pair(guide, **options)
    )
    for found, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(as_numpy(found), as_numpy(expected), atol=1e-5)


def test_padding_travels_with_the_tensors(guide):
    tokens, embedding = keras.Input((7,), dtype="int32"), keras.layers.Embedding(9, 8, mask_zero=True)
    outputs = []
    for layer in pair(guide):
        x = embedding(tokens)  # afresh, since Keras's attention takes the mask off its inputs
        outputs += [(out := layer(x, x)), keras.layers.GlobalAveragePooling1D()(out)]
    found = keras.Model(tokens, outputs).predict_on_batch(np.arange(1, 8) * PADDING)
    for ours, stock in zip(found[:2], found[2:], strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-5)


@pytest.mark.parametrize(("x", "with_scores"), [(X, True), (X.reshape(1, 2, 5, 8), False)])
def test_what_needs_the_scores_is_left_to_keras(guide, x, with_scores):
    results = [layer(x, x, return_attention_scores=with_scores) for layer in pair(guide, [x.shape] * 2)]
    for ours, stock in zip(*map(keras.tree.flatten, results), strict=True):
        assert np.array_equal(as_numpy(ours), as_numpy(stock))


def test_each_call_has_the_next_mask_of_its_seed(guide):
    """NumPy's masks are the judge, so both back ends have the same."""
    dropout, (attention, _) = guide.Dropout(0.5, (None, 1, None), seed=3), pair(guide, seed=3)
    projections = [(attention.query_dense, X), (attention.key_dense, MEMORY), (attention.value_dense, MEMORY)]
    q, k, v = (as_numpy(dense(x)).swapaxes(1, 2) for dense, x in projections)
    for seed in (3 * 2**32, 3 * 2**32 + 1):
        assert (as_numpy(dropout(X, training=True)) == keepbit.dropout(X, seed=seed, shared_axes=1)).all()
        expected = attention.output_dense(keepbit.attention(q, k, v, dropout_p=0.5, seed=seed).swapaxes(1, 2))
        np.testing.assert_allclose(
            as_numpy(attention(X, MEMORY, training=True)), as_numpy(expected), atol=1e-5
        )


def model_of(layers, rates=(0.5, 0.5)):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.Dropout(rates[1])(layers.MultiHeadAttention(2, 4, dropout=rates[0])(x, x)))


def losses_of(model):
    model.compile(keras.optimizers.SGD(0.0), "mse")  # the weights stand still, so only a mask moves the loss
    return model.fit(X, X, epochs=3, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize("rates", [(0.5, 0.0), (0.0, 0.5)])
def test_a_loaded_model_fits_with_a_new_mask_at_each_step(guide, rates, tmp_path):
    model_of(guide, rates).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert list(map(type, loaded.layers[1:])) == [guide.MultiHeadAttention, guide.Dropout]
    assert len(set(losses_of(loaded))) == 3


def test_a_stock_models_weights_load(guide, tmp_path):
    ours, stock = model_of(guide), model_of(keras.layers)
    stock.save(tmp_path / "model.keras")
    ours.load_weights(tmp_path / "model.keras")
    np.testing.assert_allclose(as_numpy(ours(X)), as_numpy(stock(X)), atol=1e-5)


@pytest.mark.skipif(ON_JAX, reason="for the PyTorch back end")
def test_patch_serves_a_stock_model(guide, tmp_path):
    model = model_of(keras.layers)
    before = model.predict_on_batch(X)
    sites = guide.kb.coverage(guide.kb.patch(model), X, training=True)
    assert [site.served_by for site in sites] == ["keepbit"] * 2
    assert len(set(losses_of(model))) == 3
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[-1]) is keras.layers.Dropout
    for each in (model, loaded):
        assert np.array_equal(each.predict_on_batch(X), before)
