"""Softmax within segments, and graph attention."""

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


def test_a_compiled_program_checks_its_index_and_needs_no_count():
    torch.compiler.reset()
    function = torch.compile(keepbit.torch.segment_softmax, backend="aot_eager", fullgraph=True)
    x, index = torch.randn(5, 2), torch.tensor([70, 3, 70, 9, 3])
    torch.testing.assert_close(function(x, index), keepbit.torch.segment_softmax(x, index))
    with pytest.raises(ValueError, match="index holds -70"):
        function(x, -index)
