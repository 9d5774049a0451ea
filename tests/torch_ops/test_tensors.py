"""Tensors whose memory does not simply hold their values."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import keepbit
import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, each, with_gradients


def _negated_view(x):
    view = torch.complex(x, -x).conj().imag
    assert view.is_neg()
    return view


@each()
def test_negated_views_and_zero_tensors(call):
    inputs, function = call.inputs(requires_grad=False), call.bound()
    assert_close(function(*map(_negated_view, inputs)), function(*inputs))
    zeros = [torch._efficientzerotensor(x.shape, dtype=x.dtype) for x in inputs]
    assert_same(function(*zeros), function(*map(torch.zeros_like, inputs)))


@each()
def test_a_negated_or_zero_gradient(call):
    inputs = call.inputs()
    y = call.bound()(*inputs)

    def gradients(dy):
        return torch.autograd.grad(y, inputs, dy, retain_graph=True)

    dy = y.detach().cos()
    assert_close(gradients(_negated_view(dy)), gradients(dy))
    assert not any(x.any() for x in gradients(torch._efficientzerotensor(y.shape, dtype=y.dtype)))


def test_in_place_on_a_negated_view():
    x = torch.arange(64.0)
    assert_same(kt.dropout(_negated_view(x), inplace=True, seed=1).resolve_neg(), kt.dropout(x, seed=1))


@each()
def test_parameters(call):
    parameters = [torch.nn.Parameter(x) for x in call.inputs()]
    assert_same(with_gradients(call.bound(), parameters), with_gradients(call.bound(), call.inputs()))


@pytest.mark.parametrize(
    "function",
    [
        kt.dropout,
        lambda x: kt.dropout(x.mT),
        lambda x: kt.dropout(x, inplace=True),
        lambda x: kt.dropout_add(torch.ones(x.shape), x, 0.5),
        lambda x: kt.dropout_linear(torch.ones(x.shape), x, p=0.5),
        kt.masked_softmax,
        lambda x: kt.attention(x, x, x),
    ],
)
@pytest.mark.parametrize("left", [0, 255])
def test_a_storage_too_small_for_its_view_is_refused(function, left):
    x = torch.ones(8, 8)[1:]
    x.untyped_storage().resize_(left)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        function(x)


def test_a_storage_freed_before_backward_is_refused():
    q, k = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    y = kt.attention(q, k, k)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k needs 64 bytes of storage"):
        y.sum().backward()


def test_keepbit_s_own_operators_keep_a_plain_subclass():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 4)
    for function in (kt.masked_softmax, lambda x: kt.dropout_add(x, x, 0.5, seed=1)):
        y = function(x.as_subclass(Tagged))
        assert type(y) is Tagged
        assert_same(y.as_subclass(torch.Tensor), function(x))


@each("graph")
def test_graph_attention_takes_a_seed_for_a_subclass_or_meta_tensors(call):
    class Tagged(torch.Tensor):
        pass

    inputs = call.inputs(7)
    expected = with_gradients(call.bound(), inputs)
    tagged = with_gradients(call.bound(), [x.as_subclass(Tagged) for x in inputs])
    assert_same([x.as_subclass(torch.Tensor) for x in tagged], list(expected))
    with torch.device("meta"):
        assert call.bound()(*(x.to("meta") for x in inputs)).shape == expected[0].shape


def test_meta_tensors_get_shapes():
    x = torch.ones(2, 5, 4, device="meta", requires_grad=True)
    y = kt.masked_softmax(kt.dropout_add(kt.attention(x, x, x, dropout_p=0.1), x, 0.5))
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("bias", "error", "shown"),
    [
        (causal_lower_right(4, 4), TypeError, "bias is a CausalBias"),
        (torch.eye(4).to_sparse(), TypeError, "bias is a tensor of layout"),
        (np.eye(4), TypeError, "bias is a ndarray"),
        (torch.eye(4, device="meta"), ValueError, "bias is on meta, but x is on cpu"),
    ],
    ids=["subclass", "sparse", "numpy", "device"],
)
def test_keepbit_s_own_operators_refuse_the_rest(bias, error, shown):
    with pytest.raises(error, match=shown):
        kt.masked_softmax(torch.ones(4, 4), bias=bias)


def test_a_mask_from_numpy_or_with_strided_bits():
    x, keep = torch.ones(5, 9), keepbit.keep_mask((5, 9), 0.5, seed=1)
    strided = kt.BitMask(torch.from_numpy(keep.bits).repeat_interleave(2)[::2], keep.shape)
    assert_same([kt.apply_mask(x, mask, 0.5) for mask in (keep, strided)], [kt.dropout(x, seed=1)] * 2)


def test_axis_and_dim_are_one_argument():
    with pytest.raises(TypeError, match="axis is 0 and dim is 1"):
        kt.masked_softmax(torch.ones(2, 2), axis=0, dim=1)
