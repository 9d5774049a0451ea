"""The GPU back end has no kernels for graphs, so the formulas serve."""

import pytest

from tests import cases
from tests.cases import graph
from tests.operators.test_graph import check_attention, check_softmax


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("keepbit.torch._operators.graph._BLOCK_ELEMENTS", 400)


@pytest.mark.parametrize("case", cases.quick(graph.SEGMENT_SOFTMAX), ids=str)
def test_segment_softmax(front, case):
    check_softmax(front, case.arguments())


@pytest.mark.parametrize("case", cases.quick(graph.GRAPH_ATTENTION), ids=str)
def test_graph_attention(front, case):
    check_attention(front, case.arguments())
