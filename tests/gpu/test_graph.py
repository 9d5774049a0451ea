"""The GPU back end has no kernels for graphs, so the formulas serve."""

import pytest

from tests import cases
from tests.cases import graph
from tests.cases.tensors import to_tensor
from tests.gpu.device import DEVICE
from tests.operators.front_ends import TorchFrontEnd
from tests.operators.test_graph import check_attention, check_softmax


@pytest.fixture
def front(monkeypatch):
    monkeypatch.setattr("keepbit.torch._operators.graph._BLOCK_ELEMENTS", 400)
    monkeypatch.setattr("tests.operators.front_ends.to_tensor", lambda value: to_tensor(value, DEVICE))
    monkeypatch.setattr(
        "tests.operators.front_ends.to_tensors",
        lambda given: {k: to_tensor(v, DEVICE) for k, v in given.items()},
    )
    return TorchFrontEnd()


@pytest.mark.parametrize("case", cases.quick(graph.SEGMENT_SOFTMAX), ids=str)
def test_segment_softmax(front, case):
    check_softmax(front, case.arguments())


@pytest.mark.parametrize("case", cases.quick(graph.GRAPH_ATTENTION), ids=str)
def test_graph_attention(front, case):
    check_attention(front, case.arguments())
