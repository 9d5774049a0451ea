"""Arrays split over four devices give the unsplit result, and stay where they are."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec

import keepbit.jax as kb
from keepbit.jax._task import Task
from tests import cases, reference
from tests.cases.attention import sized_logits
from tests.jax_ops.support import assert_close, assert_equal, collectives, normal
from tests.reference.graph import segment_softmax

pytestmark = pytest.mark.usefixtures("quick_compilation")

P, SEED = 0.3, 11


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def split(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, Spec(*spec)))


def with_gradient(operator):
    def both(*arrays):
        y, backward = jax.vjp(operator, *arrays)
        return y, backward(jnp.cos(y))

    return both


def run_split(mesh, function, *arrays):
    with jax.set_mesh(mesh):
        executable = jax.jit(function).lower(*arrays).compile()
        return executable(*arrays), collectives(executable)


@pytest.mark.parametrize(
    ("spec", "shared_axes"),
    [((("a", "b"),), ()), ((None, "b", "a"), ()), ((None, None, ("b", "a")), ()), (("a", "b"), 1)],
    ids=str,
)
@pytest.mark.each_value_once
def test_dropout_gathers_nothing(mesh, spec, shared_axes):
    x = split(mesh, normal(4, 6, 20), *spec)

    def drop(x):
        y, backward = jax.vjp(lambda x: kb.dropout(x, P, seed=SEED, shared_axes=shared_axes), x)
        return y, backward(x)[0]

    results, moved = run_split(mesh, drop, x)
    assert not moved
    for y in results:
        assert y.sharding.is_equivalent_to(x.sharding, 3)
        assert_equal(y, reference.dropout(np.asarray(x), P, seed=SEED, shared_axes=shared_axes))


def test_the_formulas_are_split_as_the_kernels_are(mesh, monkeypatch):
    """What several accelerators run."""
    monkeypatch.setattr(Task, "kernel", Task.formula)
    x = split(mesh, normal(6, 70), "a", "b")
    y, moved = run_split(mesh, lambda x: kb.dropout(x, P, seed=SEED), x)
    assert not moved
    assert_equal(y, reference.dropout(np.asarray(x), P, seed=SEED))


def test_split_programs_differ_by_more_than_an_address():
    """Or else the persistent compilation cache could give one for the other."""
    x = split(make_mesh(), normal(4, 10), "a", "b")

    def program(p):
        text = jax.jit(lambda x: kb.dropout(x, p, seed=SEED)).lower(x).as_text()
        return re.sub(r'backend_config = "\d+"', "", text)

    assert program(0.1) == program(0.1) != program(0.2)


def test_dropout_without_jit_or_a_mesh_in_force(mesh):
    x = split(mesh, normal(4, 10), "a", "b")
    y = kb.dropout(x, P, seed=jax.random.key(SEED), shard=kb.Shard((9, 2**40), (3, 2**39)))
    assert y.sharding.is_equivalent_to(x.sharding, 2)
    assert_equal(y, reference.dropout(np.asarray(x), P, seed=SEED, shard=kb.Shard((9, 2**40), (3, 2**39))))


def test_a_key_for_each_example_gathers_nothing(mesh):
    x, seeds = normal(4, 10), jnp.arange(4)
    drop = jax.vmap(lambda row, seed: kb.dropout(row, P, seed=seed))
    y, moved = run_split(mesh, drop, split(mesh, x, "a", "b"), split(mesh, seeds, "a"))
    assert not moved
    assert_equal(y, drop(x, seeds))


def attend(q, k, v, bias):
    return kb.attention(q, k, v, bias=bias, lengths=np.array([8, 5]), causal=True, dropout_p=P, seed=SEED)


def attend_with_extras(q, k, sinks):
    where = kb.BitMask.from_bool(reference.keep_mask((2, 4, 3, 3), P, seed=1))
    options = {"starts": np.array([0, 1]), "softcap": 2.0, "dropout_p": P, "seed": SEED}
    out, lse = kb.attention(q, k, k, where, sinks=sinks, return_lse=True, **options)
    return out * lse[..., None]


BITS = kb.BitMask.from_bool(reference.keep_mask((4, 6), P, seed=SEED))
EDGES = np.array([[0, 2, 1, 3, 0, 2], [1, 1, 0, 2, 2, 2]])


def attend_on_graph(scores, values):
    return kb.graph_attention(scores, values, EDGES, dropout_p=P, seed=SEED)


# name: (operator, each input's shape and split, whether its parts can work apart)
OPERATORS = {
    "dropout_add": (
        lambda x, residual, bias: kb.dropout_add(x, residual, P, bias=bias, seed=SEED),
        [((4, 6), ("a", "b")), ((4, 6), ("a", "b")), ((6,), ("b",))],
        True,
    ),
    "apply_mask": (lambda x: kb.apply_mask(x, BITS, P), [((4, 6), ("a", "b"))], True),
    "softmax": (
        lambda x, bias: kb.masked_softmax(x, np.arange(6) > 0, bias=bias),
        [((4, 6, 6), ("a", "b")), ((6, 6), ("b",))],
        True,
    ),
    "softmax with a packed mask": (
        lambda x: kb.masked_softmax(x, BITS, starts=np.arange(4)),
        [((4, 6), (("a", "b"),))],
        True,
    ),
    "softmax split along its band": (
        lambda x: kb.masked_softmax(x, causal=True),
        [((3, 6, 6), (None, "a", "b"))],
        False,
    ),
    "attention": (
        attend,
        [((2, 4, 8, 4), ("a", "b")), ((2, 2, 8, 4), ("a", "b")), ((2, 2, 8, 3), ("a", "b")), ((8, 8), ())],
        True,
    ),
    "attention with extras": (
        attend_with_extras,
        [((2, 4, 3, 4), ("a", "b")), ((2, 2, 3, 4), ("a", "b")), ((4,), ("b",))],
        True,
    ),
    "attention with one group": (
        attend,
        [((2, 4, 8, 4), ("a", "b")), ((2, 1, 8, 4), ("a",)), ((1, 1, 8, 3), ()), ((4, 1, 8), ("b",))],
        True,
    ),
    "attention with shared queries": (
        attend,
        [((1, 4, 8, 4), (None, "b")), ((2, 2, 8, 4), ("a", "b")), ((2, 2, 8, 3), ("a", "b")), ((8,), ())],
        True,
    ),
    "segment_softmax": (lambda x: kb.segment_softmax(x, EDGES[1]), [((6, 2), ("a", "b"))], False),
    "graph_attention": (attend_on_graph, [((6, 2), ("a", "b")), ((4, 2, 2), ("a", "b"))], False),
    "graph_attention for each example": (
        jax.vmap(attend_on_graph),
        [((2, 6, 2), ("a",)), ((2, 4, 2, 2), ("a", "b"))],
        False,
    ),
    "dropout_add split two ways": (
        lambda x, residual: kb.dropout_add(x, residual, P, seed=SEED),
        [((4, 6), ("a", "b")), ((4, 6), ("b", "a"))],
        False,
    ),
    "attention split along the sequence": (
        attend,
        [((2, 6, 8, 4), (None, "b", "a")), ((2, 3, 8, 4), (None, None, "a")), ((2, 3, 8, 3), ()), ((8,), ())],
        False,
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.each_value_once
def test_results_and_gradients_match_the_unsplit(mesh, name):
    operator, inputs, independent = OPERATORS[name]
    arrays = [normal(*shape, seed=number) for number, (shape, _) in enumerate(inputs)]
    parts = [split(mesh, array, *spec) for array, (_, spec) in zip(arrays, inputs, strict=True)]
    results, moved = run_split(mesh, with_gradient(operator), *parts)
    assert_close(results, jax.jit(with_gradient(operator))(*arrays))
    assert not independent or moved <= {"all-reduce"}  # the sum for a broadcast input's gradient


@pytest.mark.parametrize(
    "given",
    [{"index": np.array([2, 2, 0, 1, 1, 1])}, {"offsets": np.array([0, 2, 3, 6])}],
    ids=["index", "offsets"],
)
@pytest.mark.each_value_once
def test_segments_may_be_split(mesh, given):
    x = normal(6, 2)
    parts = split(mesh, x, "a"), {name: split(mesh, array, "a") for name, array in given.items()}
    y, _ = run_split(mesh, lambda x, given: kb.segment_softmax(x, **given), *parts)
    assert_close(y, segment_softmax(np.asarray(x), np.array([0, 0, 1, 2, 2, 2])).astype(np.float32))


def test_grouped_heads_give_a_residual_on_explicit_axes():
    mesh, q, kv = make_mesh(AxisType.Explicit), normal(2, 3, 4, 4), normal(2, 3, 2, 4)

    def residual(attention, q, kv):
        return attention(q, kv, kv, is_causal=True, return_residual=True)[1]

    parts = [split(mesh, array, "a", None, "b") for array in (q, kv)]
    found, _ = run_split(mesh, lambda *arrays: residual(kb.dot_product_attention, *arrays), *parts)
    assert_close(found, jax.jit(lambda: residual(jax.nn.dot_product_attention, q, kv))())


def test_host_queries_beside_split_keys_with_no_mesh_in_force(mesh):
    q, kv = np.asarray(normal(1, 2, 3, 4)), normal(2, 2, 5, 4)
    parts = split(mesh, kv, "a", "b")
    assert_close(kb.attention(q, parts, parts), reference.attention(q, *[np.asarray(kv)] * 2).astype(q.dtype))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lengths": np.array([0, 3]), "dropout_p": P, "softcap": 2.0},
        {"lengths": np.array([0, 3]), "sinks": np.float32([1, -np.inf])},
        {"dropout_p": 1.0},
    ],
    ids=["plain", "empty rows", "sinks", "p=1"],
)
def test_attention_on_host_arrays_under_a_mesh_has_its_gradients(options):
    """Forward names no mesh, so it gets the formula. Backward is given its results, and gets the kernel."""
    arrays = [np.asarray(normal(2, 2, 4, 4, seed=seed)) for seed in range(3)]

    def total(arrays):
        out, lse = kb.attention(*arrays, seed=SEED, return_lse=True, **options)
        return out.sum() + jnp.where(jnp.isinf(lse), 0, lse).sum()

    with jax.set_mesh(make_mesh()):
        found = jax.grad(jax.jit(total))(arrays)
    dy, dlse = np.ones((2, 2, 4, 4)), np.ones((2, 2, 4))
    expected = reference.attention_backward(dy, *arrays, dlse=dlse, seed=SEED, **options)
    assert_close(found, [array.astype(np.float32) for array in expected[:3]])


@pytest.mark.parametrize("queries", [1, 5])
def test_large_logits_whose_forward_is_the_formula_and_whose_backward_is_the_kernel(queries):
    arguments = sized_logits(queries, "huge", size=320).arguments()
    dy = cases.output_gradient(arguments["q"])
    with jax.set_mesh(make_mesh()):
        found = jax.grad(jax.jit(lambda arrays: (kb.attention(**arrays) * dy).sum()))(arguments)
    cases.check_attention_backward([np.asarray(found[name]) for name in "qkv"], dy, arguments)


def test_pmap_gives_each_device_its_box():
    x = normal(4, 1, 10)

    def drop(box):
        return kb.dropout(box, P, seed=SEED, shard=kb.Shard((4, 10), (jax.lax.axis_index("rows"), 0)))

    assert_equal(jax.pmap(drop, "rows")(x), reference.dropout(np.asarray(x), P, seed=SEED))


def test_second_derivatives_match_the_unsplit():
    mesh, x = make_mesh(AxisType.Explicit), normal(2, 2, 8, 4)

    def second(x):
        def loss(x):
            return (kb.masked_softmax(attend(x, x, x, None)) ** 2).sum()

        return jax.jvp(jax.grad(loss), (x,), (x,))[1]

    assert_close(run_split(mesh, second, split(mesh, x, "a", "b"))[0], jax.jit(second)(x))


@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["manual", "partly manual"])
@pytest.mark.each_value_once
def test_shard_map_with_a_traced_start(compiled, manual):
    mesh, x = make_mesh(), normal(6, 50)
    spec = Spec("a", "b" if "b" in manual else None)

    @jax.shard_map(mesh=mesh, in_specs=(spec, Spec()), out_specs=spec, axis_names=manual)
    def drop(box, key):
        start = 3 * jax.lax.axis_index("a"), 25 * jax.lax.axis_index("b") if "b" in manual else 0
        return kb.dropout(box, P, seed=key, shard=kb.Shard(x.shape, start))

    y = compiled(drop)(split(mesh, x, "a", "b"), split(mesh, jax.random.PRNGKey(SEED)))
    assert_equal(y, reference.dropout(np.asarray(x), P, seed=SEED))


def test_attention_under_shard_map_cut_by_heads_and_queries(compiled):
    mesh, arrays = make_mesh(), (normal(2, 8, 4), normal(2, 12, 4), normal(2, 12, 3))
    options = {"causal": "lower_right", "window": (5, None), "dropout_p": P, "seed": SEED}
    specs = Spec("a", "b"), Spec("a"), Spec("a")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0])
    def attend_box(q, k, v):
        start = jax.lax.axis_index("a"), 4 * jax.lax.axis_index("b"), 0
        return kb.attention(q, k, v, **options, shard=kb.Shard((2, 8, 12), start))

    parts = [split(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    expected = jax.jit(with_gradient(lambda *arrays: kb.attention(*arrays, **options)))(*arrays)
    assert_close(compiled(with_gradient(attend_box))(*parts), expected)


def test_an_exported_dropout_gathers_nothing():
    mesh = make_mesh()
    x = split(mesh, normal(4, 50), "a", "b")
    exported = jax.export.export(jax.jit(lambda x: kb.dropout(x, P, seed=SEED)))(x)
    y, moved = run_split(mesh, exported.call, x)
    assert "all-gather" not in moved
    assert_equal(y, reference.dropout(np.asarray(x), P, seed=SEED))
