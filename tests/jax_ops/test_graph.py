"""The operators on graphs, under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import keepbit
import keepbit.jax as kj
from tests import cases
from tests.cases import graph
from tests.cases.graph import DROP, graph_case


def _with_gradients(function, inputs):
    y, pull_back = jax.vjp(function, *map(jnp.asarray, inputs))
    dy = cases.output_gradient(np.asarray(y))
    return np.asarray(y), dy, [np.asarray(each) for each in pull_back(jnp.asarray(dy))]


@pytest.mark.parametrize("case", cases.quick(graph.SEGMENT_SOFTMAX), ids=str)
def test_segment_softmax(case):
    arguments = case.arguments()
    y, dy, (dx,) = _with_gradients(lambda x: kj.segment_softmax(**arguments | {"x": x}), [arguments["x"]])
    graph.check_segment_softmax(y, arguments)
    graph.check_segment_softmax_backward(dx, dy, y, arguments)


@pytest.mark.parametrize("case", cases.quick(graph.GRAPH_ATTENTION), ids=str)
def test_graph_attention(case):
    arguments = case.arguments()
    function = jax.jit(
        lambda scores, values: kj.graph_attention(**arguments | {"scores": scores, "values": values})
    )
    out, dy, gradients = _with_gradients(function, [arguments["scores"], arguments["values"]])
    graph.check_graph_attention(out, arguments)
    graph.check_graph_attention_backward(gradients, dy, arguments)


def small_graph():
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal((12, 2), np.float32),
        rng.standard_normal((5, 2, 3), np.float32),
        rng.integers(0, 5, (2, 12)),
    )


@pytest.mark.usefixtures("quick_compilation")
def test_second_derivatives_in_both_modes():
    scores, values, edges = small_graph()
    function = jax.jit(lambda scores, values: kj.graph_attention(scores, values, edges, **DROP))
    check_grads(function, (scores, values), order=2, eps=1e-2, atol=2e-2, rtol=2e-2)


def test_vmap_over_graphs_and_an_exported_program():
    scores, values, edges = small_graph()
    graphs = np.stack([edges, edges[::-1]])
    expected = np.stack([keepbit.graph_attention(scores, values, each) for each in graphs])
    mapped = jax.jit(jax.vmap(lambda edges: kj.graph_attention(scores, values, edges)))
    cases.assert_same_bits(mapped(graphs), expected)
    np.testing.assert_allclose(jax.export.export(mapped)(graphs).call(graphs), expected, atol=1e-6)


@pytest.mark.parametrize("exported", [False, True], ids=["kernels", "formulas"])
@pytest.mark.usefixtures("quick_compilation")
def test_a_traced_index_that_is_out_of_range_is_never_followed(exported):
    scores, values, edges = small_graph()
    edges[:, :4] = [[5, -1, 0, 2**31 - 1], [0, 1, 5, -(2**31)]]

    def both(edges):
        out, pull_back = jax.vjp(lambda *inputs: kj.graph_attention(*inputs, edges), scores, values)
        return out, *pull_back(out), kj.segment_softmax(scores, edges[1], num_segments=5)

    function = jax.export.export(jax.jit(both))(edges).call if exported else jax.jit(both)
    out, dscores, dvalues, y = map(np.asarray, function(edges))
    good = scores[4:], values, edges[:, 4:]
    expected = keepbit.graph_attention(*good), *keepbit.graph_attention_backward(out, *good)
    for actual, wanted in zip((out, dscores[4:], dvalues), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)
    assert not dscores[:4].any() and not y[2:4].any() and y[:2].all()
    with pytest.raises(ValueError, match=r"edges\[0\] holds -1"):
        kj.graph_attention(scores, values, jnp.asarray(edges))


@pytest.mark.usefixtures("quick_compilation")
def test_traced_offsets_and_a_traced_index_with_no_count():
    x, index = small_graph()[0], np.repeat([4, 900, 901], [5, 0, 7])
    expected = keepbit.segment_softmax(x, index)
    cases.assert_same_bits(jax.jit(kj.segment_softmax)(x, index), expected)
    cases.assert_same_bits(kj.segment_softmax(x, index << 23, num_segments=2**33), expected)
    cases.assert_same_bits(
        jax.jit(lambda index: kj.segment_softmax(x, index, num_segments=2**30))(index), expected
    )
    cases.assert_same_bits(jax.jit(kj.segment_softmax)(x, offsets=np.array([0, 5, 5, 12])), expected)


def test_no_row_is_held_for_each_edge():
    arguments = graph_case(20_000, 50, 2, 64).arguments()
    gradient = jax.grad(lambda *inputs: kj.graph_attention(*inputs, **DROP).sum(), (0, 1))
    compiled = jax.jit(gradient).lower(*arguments.values()).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000 * 2 * 64 * 4 / 8


def _as_front(function, names, exported):
    """As in the operators' tests: the result, and a function from `dy` to the gradients."""

    def run(traced, *inputs):
        return (jax.export.export(jax.jit(traced))(*inputs).call if exported else jax.jit(traced))(*inputs)

    def call(**arguments):
        *inputs, index = (arguments[name] for name in names)

        def gradients(dy, index, *inputs):
            return jax.vjp(lambda *inputs: function(*inputs, index), *inputs)[1](dy)

        return np.asarray(run(function, *inputs, index)), lambda dy: [
            np.asarray(each) for each in run(gradients, dy, index, *inputs)
        ]

    return call


@pytest.mark.parametrize("exported", [False, True], ids=["kernels", "formulas"])
def test_a_hubs_sums_are_as_accurate_as_pairwise_ones(exported):
    softmax = _as_front(
        lambda x, index: kj.segment_softmax(x, index, num_segments=3), ["x", "index"], exported
    )
    attention = _as_front(kj.graph_attention, ["scores", "values", "edges"], exported)
    graph.check_hub(softmax, attention, "float32", [(2, 3)])
    # Here the running sum strays far from its share of the total.
    values, edges = np.float32([0.1, 7.7]).reshape(2, 1, 1), np.zeros((2, 2**18), np.int32)
    edges[0, 2**17 :] = 1
    out = attention(scores=np.zeros((2**18, 1), np.float32), values=values, edges=edges)[0]
    np.testing.assert_array_max_ulp(out[0], values.mean(0), 16)
