"""`keepbit.flax.linen.Dropout`, beside the reference mask and the keys that Linen's own layer takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import reference
from tests.jax_ops.support import assert_equal, saved_for_backward

nn = pytest.importorskip("flax.linen")
from flax.errors import InvalidRngError  # noqa: E402

from keepbit.flax.linen import Dropout  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).standard_normal((3, 6, 8), np.float32)
RNGS = {"dropout": jax.random.key(1), "noise": jax.random.key(2)}


def expected(x, key, **options):
    high, low = map(int, key)
    return reference.dropout(x, 0.3, seed=high * 2**32 + low, **options)


@pytest.fixture
def linens_key(monkeypatch):
    """A stock layer that returns the key which it would draw its mask from."""
    keys = []
    monkeypatch.setattr(jax.random, "bernoulli", lambda key, p, shape: keys.append(key) or True)

    class Dropout(nn.Dropout):
        def __call__(self, *arguments, **options):
            super().__call__(*arguments, **options)
            return jax.random.key_data(keys.pop())

    return Dropout


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("collection", RNGS)
@pytest.mark.each_value_once
def test_each_call_applies_the_mask_of_the_key_that_linen_takes(linens_key, transform, collection):
    class Twice(nn.Module):
        kind: type

        @nn.compact
        def __call__(self, x):
            layer = self.kind(0.3, (1, -2), rng_collection=collection)
            return layer(x, False), layer(x, False)

    keys = Twice(linens_key).apply({}, X, rngs=RNGS)
    first, second = transform(lambda x, rngs: Twice(Dropout).apply({}, x, rngs=rngs))(X, RNGS)
    assert_equal([first, second], [expected(X, key, shared_axes=1) for key in keys])
    assert (first != second).any()


def test_swapping_it_in_changes_no_path_and_no_later_key():
    class Model(nn.Module):
        kind: type

        @nn.compact
        def __call__(self, x):
            layers = [self.kind(0.3), nn.Dropout(0.3), self.kind(0.0), self.kind(1.0), self.kind(0.3)]
            for layer in layers:
                layer(x, False), layer(x, True), layer(x, False, jax.random.key(3))
            return {layer.name: jax.random.key_data(layer.make_rng("dropout")) for layer in layers}

    assert issubclass(Dropout, nn.Dropout)
    assert_equal(Model(Dropout).apply({}, X, rngs=RNGS), Model(nn.Dropout).apply({}, X, rngs=RNGS))


def test_it_needs_no_stream_with_a_key_or_without_a_mask():
    assert_equal(Dropout(0.3).apply({}, X, False, jax.random.key(4)), expected(X, (0, 4)))
    assert_equal(Dropout(0.3).apply({}, X, False, rng=jax.random.PRNGKey(4)), expected(X, (0, 4)))
    assert_equal(Dropout(1.0).apply({}, X, False), np.zeros_like(X))
    assert Dropout(0.3, deterministic=True).apply({}, X) is X
    assert Dropout(0.0).apply({}, X, False) is X


@pytest.mark.parametrize("lift", [lambda kind: kind, nn.remat], ids=["plain", "remat"])
def test_backward_applies_the_same_mask_and_keeps_no_array(linens_key, lift):
    def run(x, kind=Dropout):
        return lift(kind)(0.3, deterministic=False).apply({}, x, rngs=RNGS)

    gradient = jax.jit(jax.grad(lambda x: (run(x) * X).sum()))(X)
    assert_equal(gradient, expected(X, run(X, linens_key)))
    assert all(saved.size <= 2 for saved in saved_for_backward(run, X))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("lift", ["scan", "vmap"])
def test_a_lifted_layer_has_a_mask_for_each_row_only_if_the_stream_is_split(linens_key, lift, split):
    def run(kind):
        layer, options = kind(0.3, deterministic=False), {"split_rngs": {"dropout": split}}
        if lift == "vmap":
            return layer.apply({}, X, rngs=RNGS, method=nn.vmap(lambda layer, x: layer(x), **options))
        scanned = nn.scan(lambda layer, carry, x: (carry, layer(x)), **options)
        return layer.apply({}, None, X, rngs=RNGS, method=scanned)[1]

    y = run(Dropout)
    assert_equal(list(y), [expected(row, key) for row, key in zip(X, run(linens_key), strict=True)])
    assert len(np.unique(y == 0, axis=0)) == (len(X) if split else 1)


@pytest.mark.parametrize(
    ("fields", "arguments", "error", "message"),
    [
        ({"rate": 1.5}, (X, True), ValueError, "rate is 1.5"),
        ({"rate": float("nan")}, (X, False), ValueError, "rate is nan"),
        ({"broadcast_dims": (3,)}, (X, False), ValueError, "broadcast_dims is 3"),
        ({}, (np.arange(3, dtype=np.int32), False), TypeError, "inputs has type int32"),
        ({}, (X, "no"), TypeError, "deterministic is 'no'"),
        ({}, (X,), ValueError, "must be passed to the constructor or at call time"),
        ({"deterministic": False}, (X, False), ValueError, "passed just once"),
        ({}, (X, False, jnp.ones(2)), TypeError, "seed"),
    ],
)
def test_bad_input_is_refused_and_costs_no_key(fields, arguments, error, message):
    layer, untouched = (Dropout(**{"rate": 0.3} | fields).bind({}, rngs=RNGS) for _ in range(2))
    with pytest.raises(error, match=message):
        layer(*arguments)
    assert layer.make_rng("dropout") == untouched.make_rng("dropout")


def test_a_missing_stream_and_a_traced_flag_are_refused():
    with pytest.raises(InvalidRngError, match="dropout"):
        Dropout(0.3).apply({}, X, False)
    with pytest.raises(TypeError, match="deterministic is a traced value"):
        nn.remat(Dropout)(0.3).apply({}, X, False, rngs=RNGS)
