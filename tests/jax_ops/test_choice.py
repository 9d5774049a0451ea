"""Log-probability, entropy and sampling, under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import keepbit
import keepbit.jax as kj
from keepbit._numpy.launch import launch
from keepbit._operators import choice as kernels
from keepbit.jax._namespace import XP
from tests import cases
from tests.cases import choice
from tests.cases.choice import without_index
from tests.cases.softmax import extreme_rows
from tests.reference.choice import uniform

RNG = np.random.default_rng(0)
X, WHERE = RNG.standard_normal((4, 6, 9), np.float32), RNG.random((4, 6, 9)) < 0.7
WHERE[0, 0] = False
INDEX = np.where(WHERE.any(-1), WHERE.argmax(-1), -100)


def everything(x, index, where, **options):
    both, pull_back = jax.vjp(
        lambda x: kj.masked_log_prob(x, index, where, **options, return_entropy=True), x
    )
    ones = jnp.ones_like(both[0])
    return *both, *pull_back((ones, ones / 2)), kj.masked_sample(x, where, **options, seed=5)


def in_numpy(x, index, where):
    ones = np.ones(index.shape)
    dx = keepbit.masked_log_prob_backward(ones, x, index, where, dentropy=ones / 2)
    return (
        *keepbit.masked_log_prob(x, index, where, return_entropy=True),
        dx,
        keepbit.masked_sample(x, where, seed=5),
    )


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)


@pytest.mark.parametrize("exported", [True, False], ids=["formulas", "kernels"])
@pytest.mark.parametrize("case", cases.quick(choice.CHOICE), ids=str)
@pytest.mark.each_value_once
def test_cases(case, exported):
    arguments = case.arguments()
    x, others = (
        arguments["x"],
        {"where": None} | {name: each for name, each in arguments.items() if name != "x"},
    )
    with jax.enable_x64(x.dtype == np.float64):
        function = jax.jit(lambda x: everything(x, **others))
        results = jax.export.export(function)(x).call(x) if exported else function(x)
    log_prob, entropy, dx, sample = map(np.asarray, results)
    choice.check_log_prob(log_prob, arguments)
    choice.check_entropy(entropy, arguments)
    choice.check_gradient(dx, np.ones_like(entropy), np.ones_like(entropy) / 2, arguments)
    choice.check_sample(sample, uniform(sample.shape, 5), without_index(arguments))


@pytest.mark.parametrize("exported", [False, True], ids=["kernels", "formulas"])
@pytest.mark.parametrize(("size", "temperature"), [(3e38, 2.5), (3e38, 3e38), (3e38, 1e41), (1e-20, 1e-50)])
def test_extreme_temperatures_though_xla_flushes_subnormals(exported, size, temperature):
    x, index = extreme_rows("float32", size), np.arange(4)
    function = jax.jit(lambda x: everything(x, index, None, temperature=temperature))
    log_prob, entropy, _, sample = map(
        np.asarray, jax.export.export(function)(x).call(x) if exported else function(x)
    )
    arguments = {"x": x, "index": index, "temperature": temperature}
    choice.check_log_prob(log_prob, arguments)
    choice.check_entropy(entropy, arguments)
    choice.check_sample(sample, uniform(sample.shape, 5), without_index(arguments))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_formulas_statistics_suit_the_backward_kernel(dtype):
    options, index = kernels.ChoiceOptions(0.7), INDEX.astype("int32")

    @jax.jit
    def forward(x):
        logits = (x * 3.3 + 1000).astype(dtype)  # XLA may skip this rounding on the way to the formula
        return logits, kernels.CHOICE.formula(XP, options, logits, index=index)["stats"]

    (x, stats), ones = map(np.asarray, forward(X)), np.ones(index.shape, np.float32)
    dx = launch(
        kernels.CHOICE_BACKWARD, options, x=x, index=index, stats=stats, dlog_prob=ones, dentropy=ones
    )
    choice.check_gradient(dx["out"], ones, ones, {"x": x, "index": index, "temperature": 0.7})


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.usefixtures("quick_compilation")
def test_a_bitmask_is_its_bools_or_is_refused(traced):
    keep, wrap = kj.BitMask.from_bool(jnp.asarray(WHERE)), jax.jit if traced else lambda use: use
    assert keep == keepbit.BitMask.from_bool(WHERE) and np.count_nonzero(keep) == WHERE.sum()
    for use in (
        jnp.asarray,
        jnp.sum,
        lambda k: jnp.where(k, X, 0),
        lambda k: jnp.asarray(X) * k,
        lambda k: k == 0,
    ):
        np.testing.assert_array_equal(wrap(use)(keep), use(WHERE), strict=True)
    with pytest.raises((TypeError, ValueError, IndexError)):
        jnp.asarray(X)[keep]


@pytest.mark.parametrize("pack", [jnp.asarray, kj.BitMask.from_bool], ids=["bools", "bits"])
def test_a_mask_of_one_row_needs_no_more_axes(pack):
    entropy = jax.vmap(kj.masked_entropy, (0, None))(X[None], pack(WHERE[1, :1]))
    assert_close(entropy, [keepbit.masked_entropy(X, WHERE[1, 0])])


def test_entropy_alone():
    arguments = without_index(choice.CHOICE[0].arguments())
    with jax.enable_x64(True):
        entropy, backward = jax.vjp(lambda x: kj.masked_entropy(x, arguments["where"]), arguments["x"])
        dy = cases.output_gradient(np.asarray(entropy))
        choice.check_entropy(np.asarray(entropy), arguments)
        choice.check_gradient(np.asarray(*backward(dy)), 0 * dy, dy, arguments)


def test_samples_are_numpys():
    x = np.random.default_rng(1).standard_normal((300, 5000), np.float32)
    sample = kj.masked_sample(x, seed=jax.random.key(7))
    assert sample.dtype == np.int32
    np.testing.assert_array_equal(sample, keepbit.masked_sample(x, seed=7))
    with pytest.raises(ValueError, match="seed is None"):
        kj.masked_sample(x)


@pytest.mark.usefixtures("quick_compilation")
def test_second_derivatives_in_both_modes():
    both = jax.jit(lambda x: kj.masked_log_prob(x, INDEX[0], WHERE[0], temperature=1.5, return_entropy=True))
    check_grads(both, (X[0],), order=2, eps=1e-2, atol=1e-2, rtol=1e-2)
    check_grads(
        jax.jit(lambda x: kj.masked_entropy(x, WHERE[0])), (X[0],), order=1, eps=1e-2, atol=1e-2, rtol=1e-2
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, None), (None, None, 0)])
@pytest.mark.each_value_once
@pytest.mark.usefixtures("quick_compilation")
def test_vmap(axes, packed):
    def example(x, index, where):
        return everything(x, index, kj.BitMask.from_bool(where) if packed else where)

    given = [each if axis == 0 else each[1] for each, axis in zip((X, INDEX, WHERE), axes, strict=True)]
    examples = [
        in_numpy(*(each[n] if axis == 0 else each for each, axis in zip(given, axes, strict=True)))
        for n in range(4)
    ]
    assert_close(jax.jit(jax.vmap(example, axes))(*given), map(np.stack, zip(*examples, strict=True)))


def test_a_batch_of_seeds():
    samples = jax.vmap(lambda seed: kj.masked_sample(X, WHERE, seed=seed))(jnp.arange(3))
    np.testing.assert_array_equal(samples, [keepbit.masked_sample(X, WHERE, seed=seed) for seed in range(3)])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "spec", [jax.P("a", "b", None), jax.P("a", None, None), jax.P(None, None, "b")], ids=str
)
@pytest.mark.each_value_once
@pytest.mark.usefixtures("quick_compilation")
def test_sharded(kind, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    x, index, where = X[..., :8], np.minimum(INDEX, 7), WHERE[..., :8]
    with jax.set_mesh(mesh):
        assert_close(jax.jit(everything)(jax.device_put(x, spec), index, where), in_numpy(x, index, where))


def test_too_large_an_index_is_an_error_or_else_nan():
    index = np.array([9, 2**32 - 1, 0, 0, 0, 0], np.uint32)
    log_prob = jax.jit(kj.masked_log_prob)(X[0], index)
    assert np.isnan(log_prob).tolist() == [True] * 2 + [False] * 4
    for given in (index, jnp.asarray(index), index.astype(np.int64) << 32):
        with pytest.raises(ValueError, match="must be below 9"):
            kj.masked_log_prob(X[0], given)


@pytest.mark.usefixtures("quick_compilation")
def test_an_empty_row_trips_no_debugging_mode():
    with jax.debug_nans(True), jax.debug_infs(True), jax.numpy_rank_promotion("raise"):
        assert_close(everything(X, INDEX, WHERE), in_numpy(X, INDEX, WHERE))


def test_from_words_under_jit():
    words = RNG.integers(2**32, size=(3, 2)).astype(np.uint32)
    for length in (50, 72):
        mask = jax.jit(kj.BitMask.from_words, static_argnums=1)(words, length)
        cases.assert_same_bits(mask.bits, keepbit.BitMask.from_words(words, length).bits)


def test_only_the_gradient_has_the_size_of_the_logits():
    x, index = jnp.zeros((64, 5000)), jnp.zeros(64, int)
    gradient = jax.grad(lambda x, where: sum(kj.masked_log_prob(x, index, where, return_entropy=True)).sum())
    assert jax.jit(gradient).lower(x, x == 0).compile().memory_analysis().temp_size_in_bytes < 64 * 100
