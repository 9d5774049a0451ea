"""The case lists that every back end runs, by the formulas, and in no type that Apple's GPUs lack."""

import pytest
import torch

import keepbit.torch
from keepbit.torch._runtime.formulas import kernels, stream
from keepbit.torch._runtime.namespace import XP
from tests import cases, reference
from tests.cases import assert_same_bits, choice, graph
from tests.cases.tensors import to_array
from tests.formulas_backend.apple_types import OnlyApplesTypes
from tests.gpu.device import cpu_tensors_go_to
from tests.operators import test_choice, test_graph
from tests.operators.front_ends import TorchFrontEnd

front = TorchFrontEnd()


@pytest.fixture(autouse=True)
def formulas_serve(monkeypatch):
    run = kernels.run

    def watched(kernel, options, names, seed, tensors):
        with OnlyApplesTypes(tensors):
            run(kernel, options, names, seed, tensors)

    monkeypatch.setattr(kernels, "run", watched)
    monkeypatch.setattr(type(XP), "has_float64", lambda self, array: False)
    with cpu_tensors_go_to("formulas"):
        yield


def for_each(case_list):
    """`make stress` runs those that are not quick."""
    quick = set(map(id, cases.quick(case_list)))
    marked = [pytest.param(case, marks=[] if id(case) in quick else pytest.mark.stress) for case in case_list]
    return pytest.mark.parametrize("case", marked, ids=str)


def test_a_type_that_apple_lacks_would_be_noticed(monkeypatch):
    monkeypatch.setattr(type(XP), "has_float64", lambda self, array: True)
    with pytest.raises(AssertionError, match="float64"):
        keepbit.torch.segment_softmax(torch.ones(2), torch.tensor([0, 0]))


@for_each(cases.KEEP_MASK)
def test_keep_mask(case):
    arguments = case.arguments()
    cases.check_bits(to_array(keepbit.torch.keep_mask(**arguments).bits), arguments)


@pytest.mark.parametrize("seed", [3, -1, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("p", [2.0**-70, 2.0**-64, 0.1, 1 - 2.0**-53])
def test_a_mask_in_parts_from_a_seed_tensor_at_the_streams_end(monkeypatch, seed, p):
    monkeypatch.setattr(stream, "_WORDS_AT_ONCE", 8)
    shard = keepbit.Shard((2**31 - 1, 2**32 + 1), (2**31 - 4, 2**32 - 69))
    keep = keepbit.torch.keep_mask((3, 70), p, seed=torch.tensor(seed), shard=shard)
    assert keep == keepbit.keep_mask((3, 70), p, seed=seed, shard=shard)


@for_each(cases.DROPOUT)
def test_dropout(case):
    arguments = case.arguments()
    y, keep, backward = front.dropout(**arguments)
    for result in (y, backward(arguments["x"])):
        assert_same_bits(result, reference.dropout(**arguments))
    if arguments.get("training", True):
        cases.check_bits(to_array(keep.bits), arguments)


@for_each(cases.DROPOUT_ADD)
def test_dropout_add(case):
    arguments = case.arguments()
    assert_same_bits(to_array(front.call("dropout_add", **arguments)), reference.dropout_add(**arguments))


@for_each(cases.APPLY_MASK)
def test_apply_mask(case):
    arguments = case.arguments()
    y, backward = front.apply_mask(**arguments)
    for result in (y, backward(arguments["x"])):
        assert_same_bits(result, reference.apply_mask(**arguments))


def test_dropout_in_place_counts_as_one_write():
    x, expected = torch.ones(9), keepbit.torch.dropout(torch.ones(9), seed=1)
    assert keepbit.torch.dropout(x, inplace=True, seed=1) is x
    assert torch.equal(x, expected) and x._version == 1


def test_inference_mode():
    x = torch.ones(1, 3, 4)
    with torch.inference_mode():
        assert torch.equal(keepbit.torch.attention(x, x, x * 0), x * 0)
        assert torch.equal(keepbit.torch.masked_softmax(x), x / 4)


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@for_each(cases.SOFTMAX)
def test_softmax(case, log):
    arguments = case.arguments()
    y, backward = front.softmax(log, **arguments)
    cases.check_softmax(y, arguments, log)
    dy = cases.output_gradient(y, ignored=y == (-torch.inf if log else 0))
    dx, dbias = backward(dy)
    cases.check_softmax_backward(dx, dy, y, arguments, log, dbias)


@for_each(cases.ATTENTION)
def test_attention(case):
    arguments = case.arguments()
    out, backward = front.attention(**arguments)
    cases.check_attention(out, arguments)
    dy = cases.output_gradient(out)
    cases.check_attention_backward(backward(dy), dy, arguments)


@for_each(choice.CHOICE)
def test_values_gradients_and_samples(case):
    test_choice.check_everything(front, case.arguments())


@for_each(graph.SEGMENT_SOFTMAX)
def test_segment_softmax(case):
    test_graph.check_softmax(front, case.arguments())


@for_each(graph.GRAPH_ATTENTION)
def test_graph_attention(case):
    test_graph.check_attention(front, case.arguments())


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_a_fused_graph_layer_with_dropout_has_the_kernels_gradients(name):
    torch.manual_seed(0)
    layer = getattr(pytest.importorskip("keepbit.pyg"), name)(8, 4, heads=2, dropout=0.5)
    x, edges = torch.randn(5, 8, requires_grad=True), torch.arange(42).view(2, 21) * 3 % 5

    def gradient():
        torch.manual_seed(0)
        return torch.autograd.grad(layer(x, edges).square().sum(), x)

    by_formulas = gradient()
    with cpu_tensors_go_to(""):
        torch.testing.assert_close(by_formulas, gradient(), atol=1e-4, rtol=1e-4)
