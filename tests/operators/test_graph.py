"""Softmax within segments, and graph attention."""

import tracemalloc

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch
from tests import cases
from tests.cases import graph
from tests.cases.graph import DROP, graph_case, segment_case


def check_softmax(front, arguments):
    y, backward = front.segment_softmax(**arguments)
    graph.check_segment_softmax(y, arguments)
    dy = cases.output_gradient(y, ignored=y == 0)
    graph.check_segment_softmax_backward(*backward(dy), dy, y, arguments)


def check_attention(front, arguments):
    out, backward = front.graph_attention(**arguments)
    graph.check_graph_attention(out, arguments)
    dy = cases.output_gradient(out)
    graph.check_graph_attention_backward(backward(dy), dy, arguments)


@pytest.mark.parametrize("case", graph.SEGMENT_SOFTMAX, ids=str)
def test_segment_softmax(front, case):
    check_softmax(front, case.arguments())


@pytest.mark.parametrize("case", graph.GRAPH_ATTENTION, ids=str)
def test_graph_attention(front, case):
    check_attention(front, case.arguments())


@pytest.mark.parametrize("offsets", [[0, 0, 3, 3, 4, 9, 9], [0, 9]])
def test_offsets_mean_what_their_index_does(front, rng, offsets):
    x, index = rng.standard_normal((9, 3)), np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    expected = front.segment_softmax(x=x, index=index)[0]
    cases.assert_same_bits(front.segment_softmax(x=x, offsets=np.array(offsets))[0], expected)


def test_small_values_and_gradients_are_not_lost(front):
    """Scaling by a power of two is exact."""
    arguments, tiny = graph_case(90, 20, **DROP).arguments(), np.float32(2.0**-40)
    out, backward = front.graph_attention(**arguments)
    small_out, small_backward = front.graph_attention(**arguments | {"values": arguments["values"] * tiny})
    dy = cases.output_gradient(out)
    (dscores, dvalues), small = backward(dy), small_backward(dy * tiny)
    for actual, expected in zip((small_out, *small), (out, dscores * tiny, dvalues), strict=True):
        cases.assert_same_bits(actual, expected * tiny)


def test_a_lone_element_gives_exactly_one(front, rng):
    assert (
        front.segment_softmax(x=rng.standard_normal((9, 5), np.float32), index=np.arange(9))[0] == 1
    ).all()


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        ("segment_softmax", segment_case((150_000, 4), 900)),
        ("graph_attention", graph_case(150_000, 900, 2, 8, hubs=30, **DROP)),
    ],
    ids=["softmax", "attention"],
)
def test_the_bits_are_the_same_at_any_thread_count(front, set_threads, operator, case):
    arguments, results = case.arguments(), []
    for count in (1, 2, 7):
        set_threads(count)
        y, backward = getattr(front, operator)(**arguments)
        results.append([each.tobytes() for each in (y, *backward(cases.output_gradient(y)))])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_hubs_sums_are_as_accurate_as_pairwise_ones(front, dtype):
    # The widest rows cut the hub into 1,500 chunks.
    graph.check_hub(front.segment_softmax, front.graph_attention, dtype, [(1, 1), (2, 5), (8, 512)])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_hubs_sum_keeps_what_is_not_finite(front, value):
    values, edges = np.float32([1, value]).reshape(2, 1, 1), np.zeros((2, 40_000), np.int64)
    edges[0, 5] = 1
    out = front.graph_attention(scores=np.zeros((40_000, 1), np.float32), values=values, edges=edges)[0]
    np.testing.assert_equal(out.ravel(), [value, 0])


@pytest.mark.parametrize("shape", [(1, 8, 16), (1, 8, 1), (1, 1, 16), (1, 1, 1)])
def test_broadcast_values_are_not_expanded(front, rng, shape):
    """They would take 2**59 bytes."""
    values = np.broadcast_to(rng.standard_normal(shape, np.float32), (2**50, 8, 16))
    scores, edges = rng.standard_normal((2, 8), np.float32), np.array([[3, 1], [0, 0]])
    if front.module is keepbit:
        given = values
    else:
        given = torch.from_numpy(values[: shape[0], : shape[1], : shape[2]].copy()).expand(values.shape)
    out = front.module.graph_attention(front.own(scores), given, front.own(edges), num_targets=1)
    graph.check_graph_attention(
        front.array(out), {"scores": scores, "values": values[:4], "edges": edges, "num_targets": 1}
    )


def test_a_broadcast_argument_costs_no_memory():
    def peak(function, *arguments, **options):
        function(*arguments, **options)
        tracemalloc.start()
        try:
            size = function(*arguments, **options).nbytes
            return tracemalloc.get_traced_memory()[1] - size
        finally:
            tracemalloc.stop()

    x, index = np.broadcast_to(np.float32(1), (2**18, 2)), np.broadcast_to(0, 2**18)
    values = np.broadcast_to(np.ones((2**14, 1, 16), np.float32), (2**14, 2, 16))
    assert peak(keepbit.segment_softmax, x, index) < 2**16
    assert peak(keepbit.segment_softmax_backward, x, x.copy(), index) < 2**16
    assert peak(keepbit.graph_attention, x[:2], values, [[0, 1], [0, 0]], num_targets=1) < 2**16


@pytest.mark.parametrize(("heads", "channels"), [(0, 1), (1, 0), (0, 0)])
def test_an_empty_result_comes_at_once(front, heads, channels):
    scores, values = np.ones((2, heads), np.float32), np.ones((3, heads, channels), np.float32)
    out = front.call(
        "graph_attention", scores=scores, values=values, edges=np.eye(2, dtype=int), num_targets=2**60
    )
    assert out.shape == (2**60, heads, channels)


X, INDEX = np.ones((4, 2), np.float32), np.array([0, 2, 2, 1])
GOOD = {
    "segment_softmax": {"x": X, "index": INDEX},
    "graph_attention": {
        "scores": X,
        "values": np.ones((3, 2, 5), np.float32),
        "edges": np.stack([INDEX, INDEX]),
    },
}


@pytest.mark.parametrize(
    ("operator", "change", "error", "text"),
    [
        ("segment_softmax", {"index": INDEX - 1}, ValueError, "index holds -1"),
        ("segment_softmax", {"num_segments": 2}, ValueError, "index holds 2; .* below 2"),
        ("segment_softmax", {"num_segments": -1}, ValueError, "num_segments"),
        ("segment_softmax", {"num_segments": 3.0}, TypeError, "num_segments"),
        ("segment_softmax", {"index": INDEX[:3]}, ValueError, r"must be \(4,\)"),
        ("segment_softmax", {"index": INDEX * 1.0}, TypeError, "index has type float64"),
        ("segment_softmax", {"index": None}, ValueError, "both None"),
        ("segment_softmax", {"offsets": np.array([0, 4])}, ValueError, "both given"),
        ("segment_softmax", {"index": None, "offsets": np.array([0, 3, 2, 4])}, ValueError, "offsets falls"),
        ("segment_softmax", {"index": None, "offsets": np.array([1, 4])}, ValueError, "from 0 to 4"),
        ("segment_softmax", {"index": None, "offsets": np.array([0, 5])}, ValueError, "from 0 to 4"),
        ("segment_softmax", {"x": INDEX}, TypeError, "x has type int64"),
        ("graph_attention", {"edges": np.stack([INDEX + 1, INDEX])}, ValueError, r"edges\[0\] holds 3"),
        ("graph_attention", {"edges": np.stack([INDEX, -INDEX])}, ValueError, r"edges\[1\] holds -2"),
        ("graph_attention", {"num_targets": 2}, ValueError, r"edges\[1\] holds 2"),
        ("graph_attention", {"edges": np.stack([INDEX, INDEX]).T}, ValueError, r"\(2, E\)"),
        ("graph_attention", {"scores": X[:, :1]}, ValueError, r"must be \(4, 2\)"),
        ("graph_attention", {"values": X}, ValueError, "sources, H, C"),
        ("graph_attention", {"dropout_p": 2}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_refused_before_a_seed_is_drawn(front, operator, change, error, text):
    state, drop = torch.get_rng_state(), {"dropout_p": 0.5} if operator == "graph_attention" else {}
    with pytest.raises(error, match=text):
        front.call(operator, **GOOD[operator] | drop | change)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("operator", "wrong", "advice", "followed"),
    [
        ("segment_softmax", {"num_segments": 2}, "below 2", {"index": INDEX % 2}),
        ("segment_softmax", {"index": INDEX - 1}, "0 or more", {"index": INDEX}),
        ("segment_softmax", {"num_segments": 3.0}, "an int or None", {"num_segments": None}),
        ("segment_softmax", {"x": X[0, 0, ...]}, "one element along axis 0 for each index", {"x": X[:, 0]}),
        ("segment_softmax", {"offsets": np.array([0, 4])}, "pass one of them", {"index": None}),
        (
            "segment_softmax",
            {"index": None, "offsets": np.array([1, 3])},
            "from 0 to 4",
            {"offsets": np.array([0, 4])},
        ),
        (
            "segment_softmax",
            {"index": None, "offsets": np.array([0, 4]), "num_segments": 2},
            r"must be \(3,\)",
            {"offsets": np.array([0, 4, 4])},
        ),
        (
            "graph_attention",
            {"edges": np.zeros((4, 2), int)},
            r"\(2, E\)",
            {"edges": np.zeros((4, 2), int).T},
        ),
        ("graph_attention", {"scores": X[:, :1]}, r"\(4, 2\)", {"scores": np.broadcast_to(X[:, :1], (4, 2))}),
        ("graph_attention", {"values": X}, r"\(sources, H, C\)", {"values": X[..., None]}),
        ("graph_attention", {"num_targets": 2}, "below 2", {"edges": np.stack([INDEX, INDEX % 2])}),
    ],
)
def test_an_errors_advice_works(front, operator, wrong, advice, followed):
    with pytest.raises((TypeError, ValueError), match=advice):
        front.call(operator, **GOOD[operator] | wrong)
    assert front.array(front.call(operator, **GOOD[operator] | wrong | followed)).max() > 0


def test_a_compiled_program_checks_its_index_and_needs_no_count():
    torch.compiler.reset()
    function = torch.compile(keepbit.torch.segment_softmax, backend="aot_eager", fullgraph=True)
    x, index = torch.randn(5, 2), torch.tensor([70, 3, 70, 9, 3])
    torch.testing.assert_close(function(x, index), keepbit.torch.segment_softmax(x, index))
    with pytest.raises(ValueError, match="index holds -70"):
        function(x, -index)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("name", ["scores", "values", "edges"])
def test_the_advice_on_a_dtensor_works(name):
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    arguments = {key: torch.from_numpy(each) for key, each in GOOD["graph_attention"].items()}
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        spread = DTensor.from_local(arguments[name], DeviceMesh("cpu", [0]))
        with pytest.raises(TypeError, match=rf"pass {name}\.full_tensor\(\)"):
            keepbit.torch.graph_attention(**arguments | {name: spread})
        assert (keepbit.torch.graph_attention(**arguments | {name: spread.full_tensor()}) == 1).all()
    finally:
        torch.distributed.destroy_process_group()
