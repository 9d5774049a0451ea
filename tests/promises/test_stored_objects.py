"""What earlier releases pickled opens whole, and gives what it gave then. Never make the files anew."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch as kb

FOLDER = Path(__file__).parent


def stored(name):
    return torch.load(FOLDER / name, weights_only=False)


def assert_trains_as_stored(model, inputs, expected):
    torch.manual_seed(1)
    out = model.train()(*inputs)
    torch.testing.assert_close(out, expected)
    assert {site.served_by for site in kb.coverage(model, *inputs)} == {"keepbit"}


@pytest.mark.parametrize("name", ["bool", "bits", "none", "row", "used", "expanded"])
def test_a_distribution(name):
    policy, expected = stored("distributions.pt")[name]
    for each in (policy, pickle.loads(pickle.dumps(policy))):
        action = each.sample(seed=1)
        assert type(each) is kb.MaskedCategorical
        torch.testing.assert_close(
            [action, each.log_prob(action), each.entropy(), each.probs, each.mode], expected
        )


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "swapped", "patched"])
def test_a_graph_layer(name):
    pytest.importorskip("torch_geometric")
    assert_trains_as_stored(*stored("graph_layers.pt")[name])


@pytest.mark.parametrize("name", ["modules", "always", "lora"])
def test_a_model(name):
    assert_trains_as_stored(*stored("modules.pt")[name])


def test_a_model_that_skips_its_padding():
    pytest.importorskip("transformers")
    model, batch, expected = stored("unpadded_model.pt")
    logits, real = model(**batch).logits, batch["attention_mask"].bool()
    torch.testing.assert_close(logits[real], expected[real])
    assert not logits[~real].any()
    assert {site[3:] for site in kb.coverage(model, **batch) if site.op == "unpad"} == {("keepbit", "")}


def test_masks_of_tensors_and_of_jax_arrays():
    expected = keepbit.keep_mask((3, 7), 0.5, seed=1).to_bool()
    masks = pickle.loads((FOLDER / "framework_bitmasks.pickle").read_bytes())
    assert [type(mask.bits).__module__.partition(".")[0] for mask in masks] == ["torch", "jaxlib"]
    assert all(np.array_equal(mask.to_bool(), expected) for mask in masks)


def test_a_linen_layer():
    linen, jax = pytest.importorskip("keepbit.flax.linen"), pytest.importorskip("jax")
    layer = pickle.loads((FOLDER / "linen_dropout.pickle").read_bytes())
    x, key = jax.numpy.ones((3, 40)), jax.random.key(1)
    found = layer.apply({}, x, deterministic=False, rng=key)
    assert type(layer) is linen.Dropout
    assert np.array_equal(found, keepbit.dropout(np.asarray(x), 0.3, seed=1, shared_axes=0))


def test_functions_that_a_model_may_hold():
    functions = pickle.loads((FOLDER / "functions.pickle").read_bytes())
    assert len(functions) > 20 and all(each is getattr(kb, name) for name, each in functions.items())
    assert b"torch._" not in pickle.dumps(functions)
