"""Backward never weighs its own logits by the maximum and sum of logits that were rounded in another way."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import keepbit
import keepbit.torch
from keepbit._numpy.launch import launch
from keepbit._operators.attention import ATTENTION, NO_STATS
from tests import cases, reference
from tests.cases.attention import attention_case, sized_logits
from tests.cases.tensors import to_array, to_tensor
from tests.operators.front_ends import NumpyFrontEnd

LONG = [case for case in cases.ATTENTION if case.recipe["k"].shape[-2] in (270, 300, 600)]


def gradients(function, arguments, dy):
    inputs = [to_tensor(arguments[name]).requires_grad_() for name in "qkv"]
    return [to_array(each) for each in torch.autograd.grad(function(*inputs), inputs, to_tensor(dy))]


@pytest.mark.parametrize("queries", range(1, 6))
@pytest.mark.parametrize("size", [5, 1e3, 3e4])
def test_few_queries_and_large_logits_err_as_pytorchs_do(queries, size):
    arguments = attention_case(queries, 50, heads=(8, 8), sizes=(64, 64)).arguments()
    arguments |= {name: arguments[name] * np.float32(size) for name in "qk"}
    dy = cases.output_gradient(arguments["q"])
    ours, theirs = (
        gradients(each, arguments, dy) for each in (keepbit.torch.attention, F.scaled_dot_product_attention)
    )
    for own, peer, exact in zip(ours, theirs, reference.attention_backward(dy, **arguments), strict=False):
        assert np.linalg.norm(own - exact) <= 2 * np.linalg.norm(peer - exact)


@pytest.mark.parametrize("queries", [1, 4])
def test_a_few_queries_that_each_see_one_key_get_no_gradient(queries):
    arguments = attention_case(queries, 1, heads=(8, 8), sizes=(64, 64)).arguments()
    dq, dk, _ = gradients(keepbit.torch.attention, arguments, cases.output_gradient(arguments["q"]))
    assert not dq.any() and not dk.any()


@pytest.mark.parametrize("case", cases.quick(cases.ATTENTION) + LONG, ids=str)
def test_backward_without_forwards_results(monkeypatch, set_threads, case):
    def forget(kernel, options, **operands):
        results = launch(kernel, options, **operands)
        if kernel is ATTENTION:
            results["stats"][...], results["out"][...] = NO_STATS, np.nan
        return results

    arguments = case.arguments()
    out, backward = NumpyFrontEnd().attention(**arguments)
    monkeypatch.setattr("keepbit._numpy.attention.launch", forget)
    set_threads(3)
    dy = cases.output_gradient(out)
    cases.check_attention_backward(backward(dy), dy, arguments)


@pytest.mark.parametrize("layouts", [("contiguous", "columns"), ("columns", "contiguous")], ids="-".join)
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_a_hook_that_changes_whether_the_keys_are_read_in_place(layouts, dtype):
    arguments = sized_logits(3, "huge", 300, dtype=dtype).arguments()
    arguments["k"] = cases.lay_out(arguments["k"], layouts[0])

    def unpack(saved):
        is_keys = saved.shape == arguments["k"].shape
        return to_tensor(cases.lay_out(to_array(saved), layouts[1])) if is_keys else saved

    dy = cases.output_gradient(arguments["q"])
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        found = gradients(keepbit.torch.attention, arguments, dy)
    cases.check_attention_backward(found, dy, arguments)


@pytest.mark.parametrize("queries", [2, 40])
def test_other_threads_in_backward_than_in_forward(queries):
    arguments, before = sized_logits(queries, "huge", 1100).arguments(), torch.get_num_threads()

    def attend(*inputs):
        torch.set_num_threads(5)
        out = keepbit.torch.attention(*inputs)
        torch.set_num_threads(1)
        return out

    dy = cases.output_gradient(arguments["q"])
    try:
        cases.check_attention_backward(gradients(attend, arguments, dy), dy, arguments)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("queries", [1, 5])
def test_backward_under_vmap_and_with_a_graph(queries):
    arguments = sized_logits(queries, "huge").arguments()
    inputs = [to_tensor(arguments[name]).requires_grad_() for name in "qkv"]
    out, dy = keepbit.torch.attention(*inputs), cases.output_gradient(arguments["q"])
    grad = lambda dy, **options: torch.autograd.grad(out, inputs, dy, retain_graph=True, **options)  # noqa: E731
    mapped = [each[2] for each in torch.vmap(grad)(to_tensor(np.stack([dy] * 3)))]
    for found in (mapped, grad(to_tensor(dy), create_graph=True)):
        cases.check_attention_backward(list(map(to_array, found)), dy, arguments)


@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_an_infinite_query_under_a_soft_cap_is_a_very_large_one(front, dtype, queries, infinity):
    where = np.arange(50) % 3 != 0
    arguments = attention_case(queries, 50, heads=(), dtype=dtype, softcap=2.0).arguments() | {"where": where}
    arguments["k"][:, 3] = np.sign(arguments["k"][:, 3])
    arguments["q"][1, 3] = infinity
    out, backward = front.attention(**arguments)
    dy = cases.output_gradient(out)
    found = backward(dy)
    assert not found[1][~where].any()
    arguments["q"][1, 3] = np.sign(infinity) * 1000
    cases.check_attention(out, arguments)
    cases.check_attention_backward(found, dy, arguments)
