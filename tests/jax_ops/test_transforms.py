"""Every operator under JAX's transformations, against plain JAX under the reference's mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import reference
from tests.jax_ops.support import assert_close, assert_equal, normal, saved_for_backward

pytestmark = pytest.mark.usefixtures("quick_compilation")

P, SEED = 0.25, 7
SHAPE = (2, 5, 6)
KEEP = reference.keep_mask(SHAPE, P, seed=SEED)
BITS = kb.BitMask.from_bool(KEEP)
WHERE = np.arange(6) != 2
STARTS = np.array([0, 2])


def plain_dropout(x):
    return jnp.where(KEEP, x / (1 - P), 0)


def plain_attention(q, k, v, bias):
    return plain_dropout(jax.nn.softmax(q @ k.mT / 2 + bias, where=WHERE)) @ v


def plain_extras(q, k, v, sinks):
    shown = KEEP[0] & (np.arange(6) >= STARTS[:, None, None])
    logits = jnp.where(shown, 1.5 * jnp.tanh(q @ k.mT / 2 / 1.5), -jnp.inf)
    lse = jnp.log(jnp.exp(logits).sum(-1) + jnp.exp(sinks)[:, None])[..., None]
    return jnp.concatenate([plain_dropout(jnp.exp(logits - lse)) @ v, lse], -1)


def extras(q, k, v, sinks):
    where = kb.BitMask.from_bool(KEEP[:1])
    options = {"starts": STARTS, "softcap": 1.5, "sinks": sinks, "dropout_p": P, "seed": SEED}
    out, lse = kb.attention(q, k, v, where, **options, return_lse=True)
    return jnp.concatenate([out, lse[..., None]], -1)


def softmax_options(bias):
    return {"where": WHERE, "bias": bias, "scale": 0.5, "temperature": 2.0}


# name: (keepbit's, plain JAX's, the inputs' shapes)
OPERATORS = {
    "dropout": (lambda x: kb.dropout(x, P, seed=SEED), plain_dropout, [SHAPE]),
    "dropout_add": (
        lambda x, residual, bias: kb.dropout_add(x, residual, P, bias=bias, seed=SEED),
        lambda x, residual, bias: residual + plain_dropout(x + bias),
        [SHAPE, (5, 1), (6,)],
    ),
    "apply_mask": (lambda x: kb.apply_mask(x, BITS, P), plain_dropout, [SHAPE]),
    "softmax": (
        lambda x, bias: kb.masked_softmax(x, **softmax_options(bias)),
        lambda x, bias: jax.nn.softmax((x / 2 + bias) / 2, where=WHERE),
        [SHAPE, (5, 6)],
    ),
    "log_softmax": (
        lambda x, bias: kb.masked_log_softmax(x, **softmax_options(bias))[..., WHERE],
        lambda x, bias: jax.nn.log_softmax(((x / 2 + bias) / 2)[..., WHERE]),
        [SHAPE, (5, 6)],
    ),
    "attention": (
        lambda q, k, v, bias: kb.attention(q, k, v, WHERE, bias=bias, dropout_p=P, seed=SEED),
        plain_attention,
        [(2, 5, 4), (1, 6, 4), (1, 6, 3), (5, 6)],
    ),
    "attention_extras": (extras, plain_extras, [(2, 5, 4), (1, 6, 4), (1, 6, 3), (2,)]),
}


def loss_of(operator):
    return lambda inputs: jnp.sin(operator(*inputs)).sum()


def scaled_three_ways(array):
    return jnp.stack([array, 2 * array, -array], axis=-1)


def forward_mode(operator, inputs):
    return jax.jvp(operator, inputs, [jnp.cos(array) for array in inputs])


def reverse_over_reverse(operator, inputs):
    def squared_gradient(inputs):
        return sum((gradient**2).sum() for gradient in jax.grad(loss_of(operator))(inputs))

    return jax.grad(squared_gradient)(inputs)


def hessian_of_the_last_input(operator, inputs):
    return jax.hessian(lambda last: loss_of(operator)([*inputs[:-1], last]))(inputs[-1])


def jacobians(operator, inputs):
    return jax.jacrev(lambda inputs: operator(*inputs)[0, 0])(inputs)


def gradient_through_vmap(operator, inputs):
    """Only the last input is mapped, along its last axis."""
    mapped = jax.vmap(operator, in_axes=[None] * (len(inputs) - 1) + [-1])
    return jax.value_and_grad(loss_of(mapped))([*inputs[:-1], scaled_three_ways(inputs[-1])])


def gradient_through_scan_and_checkpoint(operator, inputs):
    def loss(inputs):
        step = jax.checkpoint(lambda total, first: (total + loss_of(operator)([first, *inputs[1:]]), None))
        return jax.lax.scan(step, 0.0, jnp.stack([inputs[0], -inputs[0]]))[0]

    return jax.grad(loss)(inputs)


@pytest.mark.parametrize(
    "transform",
    [
        forward_mode,
        reverse_over_reverse,
        hessian_of_the_last_input,
        jacobians,
        gradient_through_vmap,
        gradient_through_scan_and_checkpoint,
    ],
)
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.each_value_once(name="attention")
def test_agrees_with_plain_jax(name, transform):
    ours, plain, shapes = OPERATORS[name]
    inputs = [normal(*shape, seed=number) for number, shape in enumerate(shapes)]
    assert_close(*jax.jit(lambda inputs: (transform(ours, inputs), transform(plain, inputs)))(inputs))


@pytest.mark.parametrize("name", ["dropout_add", "attention"])
def test_float64_and_no_jit(name):
    ours, plain, shapes = OPERATORS[name]
    with jax.enable_x64():
        inputs = [normal(*shape, seed=number, dtype=np.float64) for number, shape in enumerate(shapes)]
        expected = jax.jit(jax.grad(loss_of(plain)))(inputs)
        with jax.disable_jit():
            assert_close(jax.grad(loss_of(ours))(inputs), expected, 1e-12)


def test_vmap_gives_a_mask_to_each_seed_and_shares_an_unmapped_one(compiled):
    x, seeds = normal(2, 3, 37), np.array([5, 6, 7])

    def over_seeds(x, keys):
        return jax.vmap(lambda row, key: kb.dropout(row, P, seed=key))(x, keys)

    y = compiled(jax.vmap(over_seeds, (0, None)))(x, jax.vmap(jax.random.key)(seeds))
    for i, j in np.ndindex(2, 3):
        assert_equal(y[i, j], reference.dropout(np.asarray(x[i, j]), P, seed=int(seeds[j])))


def test_vmap_over_starts_gives_the_boxes(compiled):
    x = normal(3, 4, 11)
    boxes = jax.vmap(lambda box, row: kb.dropout(box, P, seed=SEED, shard=kb.Shard((12, 11), (row, 0))))
    expected = reference.dropout(np.asarray(x).reshape(12, 11), P, seed=SEED)
    assert_equal(compiled(boxes)(x, jnp.arange(0, 12, 4)), expected.reshape(x.shape))


def test_a_bitmask_passes_through_vmap(compiled):
    x = normal(13)

    def both(seeds):
        masks = jax.vmap(lambda seed: kb.keep_mask(x.shape, P, seed=seed))(seeds)
        return jax.vmap(lambda keep: (kb.apply_mask(x, keep, P), keep.to_bool()))(masks)

    y, keep = compiled(both)(jnp.arange(3))
    for seed in range(3):
        assert_equal(keep[seed], reference.keep_mask(x.shape, P, seed=seed))
        assert_equal(y[seed], reference.dropout(np.asarray(x), P, seed=seed))


def test_vmap_gives_each_example_its_packed_where(compiled):
    q, k, v, where = normal(5, 4), normal(6, 4), normal(6, 3), KEEP[:, 0]  # 6 bits, in a byte each

    def both(where):
        return kb.masked_softmax(q @ k.T, where), kb.attention(q, k, v, where, return_lse=True)

    found = compiled(jax.vmap(lambda where: both(kb.BitMask.from_bool(where))))(where)
    assert_close(found, jax.jit(jax.vmap(both))(where))


def test_vmap_over_no_packed_masks():
    weigh = jax.vmap(lambda bits: kb.masked_softmax(jnp.ones(5), kb.BitMask(bits, (5,))))
    assert weigh(jnp.zeros((0, 1), "uint8")).shape == (0, 5)


def test_dropout_saves_only_its_seed():
    def both(x, key):
        return kb.dropout_add(kb.dropout(x, P, seed=key), x, P, bias=x[0], seed=key)

    saved = saved_for_backward(both, normal(100, 50), jax.random.key(0))
    assert {(array.shape, array.dtype.name) for array in saved} == {((2,), "uint32")}


def test_dropout_add_can_be_transposed():
    ours, plain, shapes = OPERATORS["dropout_add"]
    inputs = [normal(*shape) for shape in shapes]
    assert_close(
        *jax.jit(lambda dy: [jax.linear_transpose(f, *inputs)(dy) for f in (ours, plain)])(inputs[0])
    )


def test_strict_promotion_settings_are_no_obstacle():
    ours, plain, shapes = OPERATORS["attention"]
    inputs = [normal(*shape, seed=number) for number, shape in enumerate(shapes)]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(lambda inputs: forward_mode(ours, inputs))(inputs)
    assert_close(actual, jax.jit(lambda inputs: forward_mode(plain, inputs))(inputs))
