"""The GPU back end has no kernels for graphs, so the formulas serve."""

import pytest
import torch

import keepbit.torch as kb
from tests import cases
from tests.cases import graph
from tests.gpu.device import DEVICE
from tests.operators.test_graph import check_attention, check_softmax


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("keepbit.torch._runtime.formulas.kernels._BLOCK_ELEMENTS", 400)


@pytest.mark.parametrize("case", cases.quick(graph.SEGMENT_SOFTMAX), ids=str)
def test_segment_softmax(front, case):
    check_softmax(front, case.arguments())


@pytest.mark.parametrize("case", cases.quick(graph.GRAPH_ATTENTION), ids=str)
def test_graph_attention(front, case, small_blocks):
    check_attention(front, case.arguments())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_hubs_sums_are_as_accurate_as_pairwise_ones(front, dtype):
    graph.check_hub(front.segment_softmax, front.graph_attention, dtype)


def test_the_result_may_be_written_in_place():
    scores = torch.zeros(2, 1, device=DEVICE)
    values = torch.tensor([[[3.0]], [[-5.0]]], device=DEVICE, requires_grad=True)
    out = kb.graph_attention(scores, values, torch.tensor([[0, 1], [1, 0]], device=DEVICE)).relu_()
    assert out.flatten().tolist() == [0, 3]
    assert torch.autograd.grad(out.sum(), values)[0].flatten().tolist() == [1, 0]
