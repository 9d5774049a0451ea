"""The shared case lists, through the kernels and through the formulas.

Each case is a program for XLA to compile, so the kernels run the short lists. The formulas take
several times as long to compile, and run every fourth case of those.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepbit.jax as kb
from tests import cases, reference
from tests.cases.judges import DIFFERENTIABLE
from tests.jax_ops.support import normal, split_case, wide_enough_for


def in_both_forms(listed, formulas_step=1):
    """Each case compiles a program, so `make test` takes only some. `make stress` takes the rest."""
    chosen = [
        pytest.param(form, case, marks=[pytest.mark.stress] * (number % step != 0))
        for form, own, step in (("kernel", listed, 2), ("formula", listed[::4], formulas_step))
        for number, case in enumerate(own)
    ]
    return pytest.mark.parametrize(("compiled", "case"), chosen, ids=str, indirect=["compiled"])


def evaluate(compiled, operator, arguments):
    arrays, options = split_case(arguments)
    with wide_enough_for(arguments):
        return compiled(lambda arrays: operator(**arrays, **options))(arrays)


def with_gradients(compiled, operator, arguments, names, dy):
    """The result, and the gradients of the named arrays."""
    arrays, options = split_case(arguments)

    def both(arrays, dy):
        moving = {name: arrays[name] for name in names if name in arrays}
        y, backward = jax.vjp(lambda moved: operator(**(arrays | moved), **options), moving)
        return y, backward(dy)[0]

    with wide_enough_for(arguments):
        return jax.tree.map(np.asarray, compiled(both)(arrays, dy))


@in_both_forms(cases.quick(cases.DROPOUT))
def test_dropout(compiled, case):
    arguments = case.arguments()
    dy = arguments["x"]  # it has the case's small values, NaN and infinities
    y, gradients = with_gradients(compiled, kb.dropout, arguments, ["x"], dy)
    cases.assert_same_bits(y, reference.dropout(**arguments))
    cases.assert_same_bits(gradients["x"], reference.dropout(**arguments | {"x": dy}))


@in_both_forms(cases.quick(cases.DROPOUT_ADD))
def test_dropout_add(compiled, case):
    arguments = case.arguments()
    expected = reference.dropout_add(**arguments)
    y, gradients = with_gradients(compiled, kb.dropout_add, arguments, ["x"], expected)
    cases.assert_same_bits(y, expected)
    dx = reference.apply_mask(expected, cases.expected_keep(arguments), arguments["p"])
    cases.assert_same_bits(gradients["x"], dx.astype(arguments["x"].dtype))


@in_both_forms(cases.quick(cases.KEEP_MASK))
def test_keep_mask(compiled, case):
    arguments = case.arguments()
    keep = compiled(lambda: kb.keep_mask(**arguments))()
    assert keep.shape == cases.expected_keep(arguments).shape
    cases.check_bits(keep.bits, arguments)


@pytest.mark.parametrize(("seed", "p", "first", "expected"), cases.KNOWN_MASKS)
@pytest.mark.each_value_once
def test_known_masks(compiled, seed, p, first, expected):
    keep = compiled(lambda: kb.keep_mask((64,), p, seed=seed, shard=kb.Shard((2**41,), (first,))))()
    assert np.asarray(keep.bits).tobytes().hex(" ") == expected


@in_both_forms(cases.quick(cases.APPLY_MASK))
def test_apply_mask(compiled, case):
    arguments = case.arguments()

    def as_given_and_packed(x, keep, p):
        masks = keep, keep if keep is None else kb.BitMask.from_bool(keep)
        pairs = [jax.vjp(lambda x, mask=mask: kb.apply_mask(x, mask, p), x) for mask in masks]
        return [result for y, backward in pairs for result in (y, *backward(x))]

    for y in evaluate(compiled, as_given_and_packed, arguments):
        cases.assert_same_bits(y, reference.apply_mask(**arguments))


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@in_both_forms(cases.quick(cases.SOFTMAX))
@pytest.mark.each_value_once
def test_softmax(compiled, case, log):
    arguments = case.arguments()
    hidden = ~reference.visible(arguments["x"].shape, **visibility_of(arguments))
    dy = cases.output_gradient(arguments["x"], ignored=hidden)
    operator = kb.masked_log_softmax if log else kb.masked_softmax
    y, gradients = with_gradients(compiled, operator, arguments, ["x", "bias"], dy)
    cases.check_softmax(y, arguments, log)
    cases.check_softmax_backward(gradients["x"], dy, y, arguments, log, dbias=gradients.get("bias"))


def visibility_of(arguments):
    names = {"where", "axis", "lengths", "starts", "causal", "window"}
    return {name: arguments[name] for name in arguments.keys() & names}


@in_both_forms(cases.quick(cases.ATTENTION), formulas_step=2)
def test_attention(compiled, case):
    arguments = case.arguments()
    dtype = arguments["q"].dtype
    dy = cases.output_gradient(reference.attention(**arguments).astype(dtype))
    if arguments.get("return_lse"):
        lse = reference.attention_lse(**arguments).astype(reference.compute_type(dtype))
        dy = dy, cases.output_gradient(lse)
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    out, gradients = with_gradients(compiled, kb.attention, arguments, names, dy)
    cases.check_attention(out, arguments)
    cases.check_attention_backward([gradients[name] for name in names], dy, arguments)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_callers_product_is_rounded_on_its_own(compiled, dtype):
    x, factor = np.asarray(normal(999)).astype(dtype), np.array(1.3, dtype)

    def drop(module, x):
        alone = module.dropout(x * factor, 0.1, seed=7)
        return alone, module.dropout_add(x * x, x * factor, 0.1, bias=x, seed=7)

    jax.tree.map(cases.assert_same_bits, compiled(lambda x: drop(kb, x))(x), drop(reference, x))


@pytest.mark.parametrize(
    ("scale", "x", "expected"),
    [(1e300, [0, -1, 0, -np.inf], [0.5, 0, 0.5, 0]), (1e-300, [1, -np.inf, 2, -np.inf], [0.5, 0, 0.5, 0])],
)
def test_a_scale_beyond_the_compute_type_is_clamped(compiled, scale, x, expected):
    def weigh(x):
        y, backward = jax.vjp(lambda x, bias: kb.masked_softmax(x, bias=bias, scale=scale), x, np.float32(0))
        values = np.eye(4, dtype=np.float32)
        out = kb.attention(values[:1, :1], x.clip(-1)[:, None], values, x > -np.inf, scale=scale)
        return y, out[0], backward(jnp.ones_like(y))[0]

    y, out, dx = compiled(weigh)(np.float32(x))
    assert y.tolist() == out.tolist() == expected and dx.tolist() == [0] * 4
