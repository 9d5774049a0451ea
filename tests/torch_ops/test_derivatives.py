"""Derivatives of every order and mode, against finite differences."""

import math

import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev
from torch.testing import assert_close

import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, each, saved_by, with_gradients


@each()
def test_gradcheck(call):
    assert gradcheck(call.bound(), call.inputs(), check_batched_grad=True)
    assert gradcheck(call.bound(), call.inputs(), check_forward_ad=True, fast_mode=True)


@each()
def test_gradgradcheck(call):
    assert gradgradcheck(call.bound(), call.inputs(), check_fwd_over_rev=True, fast_mode=True)


@each("dropout", "dropout_add", "dropout_linear", "masked_softmax", "masked_log_softmax", "attention")
def test_all_four_ways_to_a_hessian_agree(call):
    first, *others = call.inputs(2, requires_grad=False)

    def loss(x):
        return call.bound()(x.sin(), *others).pow(3).sum()

    expected = torch.autograd.functional.hessian(loss, first)
    assert expected.abs().max() > 1e-3
    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            assert_close(outer(inner(loss))(first), expected)


@each("masked_softmax", "headless")
def test_third_derivatives(call):
    def gradients(*inputs):
        return torch.autograd.grad(call.bound()(*inputs).pow(2).sum(), inputs, create_graph=True)

    assert gradgradcheck(gradients, call.inputs(2), fast_mode=True)


@each("dropout_add", "dropout_linear", "masked_softmax", "attention")
def test_each_input_alone_gets_the_same_derivatives(call):
    everything = with_gradients(call.bound(), call.inputs())[1:]
    for index, expected in enumerate(everything):
        inputs = call.inputs(requires_grad=False)

        def of_one(x, index=index, inputs=inputs):
            return call.bound()(*inputs[:index], x, *inputs[index + 1 :])

        alone = (inputs[index].requires_grad_(),)
        assert_close(with_gradients(of_one, alone)[1], expected)
        assert gradcheck(of_one, alone, check_forward_ad=True, check_backward_ad=False, fast_mode=True)


@each("masked_softmax", "attention")
def test_a_second_derivative_under_saved_tensor_hooks(call):
    def second():
        inputs = call.inputs()
        (gradient,) = torch.autograd.grad(call.bound()(*inputs).pow(2).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(gradient.pow(2).sum(), inputs)

    assert_close(saved_by(second)[0], second())


def test_second_derivatives_of_self_attention():
    x = torch.linspace(-1, 1, 6, dtype=torch.float64).view(3, 2).requires_grad_()
    assert gradgradcheck(lambda x: kt.attention(x, x, x, dropout_p=0.3, seed=1), x)
    (dv,) = torch.autograd.grad(kt.attention(x.detach(), x.detach(), x).sum(), x, create_graph=True)
    assert not torch.autograd.grad(dv.sum(), x)[0].any()  # attention is linear in v


def test_forward_mode_uses_the_drawn_mask_without_grad():
    with torch.no_grad(), forward_ad.dual_level():
        y, dy = forward_ad.unpack_dual(kt.dropout(forward_ad.make_dual(torch.ones(99), torch.ones(99))))
    assert 0 < y.count_nonzero() < 99
    assert_same(dy, y)


def test_hidden_values_reach_no_second_derivative():
    where = torch.tensor([True, False, True])

    def derivatives(fill):
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(3, 2, dtype=torch.float64, generator=generator) for _ in range(3))
        k[1] = v[1] = fill

        def loss(q):
            return kt.attention(q, k, v, where, dropout_p=0.3, seed=1).pow(2).sum()

        return jacrev(jacrev(loss))(q), jacfwd(jacfwd(loss))(q)

    assert_same(derivatives(math.nan), derivatives(0.0))


def test_half_attention_has_the_second_derivative_of_the_unfused_form():
    dtype = torch.float16
    torch.manual_seed(0)
    inputs = [torch.randn(1, 1, 8, 64).to(dtype) for _ in range(3)]

    def fused(q, k, v):
        return kt.attention(q, k, v, dropout_p=0.2, seed=3)

    def unfused(q, k, v):
        return kt.apply_mask((q @ k.mT / 8).softmax(-1), kt.keep_mask((1, 1, 8, 8), 0.2, seed=3), 0.2) @ v

    def second(function, dtype):
        q, k, v = (tensor.to(dtype).detach().requires_grad_() for tensor in inputs)
        (dq,) = torch.autograd.grad(function(q, k, v).sum(), q, create_graph=True)
        return torch.cat(torch.autograd.grad(dq.pow(2).sum(), (q, k, v))).double()

    expected = second(unfused, torch.float64)
    assert (second(fused, dtype) - expected).abs().max() < 4 * torch.finfo(dtype).eps * expected.abs().max()
