"""`dropout_linear` against the unfused form that it stands for."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import keepbit.torch as kb


def unfused(x, weight, bias=None, *, p, **options):
    return F.linear(kb.dropout(x.to(weight.dtype), p, **options), weight, bias)


def operands(shape=(3, 5, 37), x_type=torch.float32, weight_type=torch.float32, wanted=(True, True, True)):
    torch.manual_seed(0)
    tensors = (
        torch.randn(shape).to(x_type),
        torch.randn(4, shape[-1]).to(weight_type),
        torch.randn(4).to(weight_type),
    )
    return [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=True)]


def assert_same_as_unfused(tensors, **options):
    def results(function):
        y = function(*tensors, **options)
        dy = torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)
        return y, *torch.autograd.grad(y, [tensor for tensor in tensors if tensor.requires_grad], dy)

    torch.testing.assert_close(results(kb.dropout_linear), results(unfused))


@pytest.mark.parametrize(
    "wanted", [flags for flags in itertools.product([False, True], repeat=3) if any(flags)]
)
def test_with_any_operand_frozen(wanted):
    assert_same_as_unfused(operands(wanted=wanted), p=0.3, seed=7)
    if any(wanted[:2]):
        assert_same_as_unfused(operands(wanted=wanted)[:2], p=0.3, seed=7)


@pytest.mark.parametrize("x_type", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_types(x_type, weight_type, count):
    assert_same_as_unfused(operands(x_type=x_type, weight_type=weight_type)[:count], p=0.3, seed=7)


@pytest.mark.parametrize("shape", [(37,), (5, 37), (0, 37), (2, 3, 2, 64)])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_shapes_and_rates_with_no_bias(shape, p):
    assert_same_as_unfused(operands(shape)[:2], p=p, seed=7)


@pytest.mark.parametrize(
    "options", [{"training": False}, {"shared_axes": 1}, {"shard": kb.Shard((9, 5, 50), (4, 0, 11))}], ids=str
)
def test_options(options):
    assert_same_as_unfused(operands(), p=0.3, seed=7, **options)


@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_autocast(count):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_as_unfused(operands()[:count], p=0.3, seed=7)


def test_backward_alone_under_autocast_stays_in_float32():
    x, weight, _ = operands()
    y = kb.dropout_linear(x, weight, p=0.3).square().sum()
    expected = torch.autograd.grad(y, (x, weight), retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(y, (x, weight)), expected, rtol=0, atol=0)


def test_second_derivatives_and_batched_gradients_with_no_bias():
    tensors = operands((2, 5), torch.float64, torch.float64)[:2]
    function = functools.partial(kb.dropout_linear, p=0.3, seed=7)
    assert torch.autograd.gradcheck(function, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("x_type", [torch.bfloat16, torch.float32])
def test_a_drawn_mask_is_dropouts_and_the_input_stays_as_it_was(x_type, grad):
    x, weight, _ = operands(x_type=x_type)
    before, results = x.clone(), []
    for function in (kb.dropout_linear, unfused):
        torch.manual_seed(1)
        with torch.set_grad_enabled(grad):
            results.append(function(x, weight, p=0.3).add_(1))
        if grad:
            results[-1].sum().backward()
    assert torch.equal(*results) and torch.equal(x, before)


@pytest.mark.parametrize("with_bias", [False, True])
def test_backward_keeps_the_input_as_it_came_the_weight_and_the_bits(with_bias):
    x, weight, bias = operands((8, 40), x_type=torch.bfloat16)
    bias = bias if with_bias else None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        kb.dropout_linear(x, weight, bias, p=0.3)
    others = [tensor for tensor in saved if tensor.data_ptr() not in (x.data_ptr(), weight.data_ptr())]
    assert len(saved) == 3 and [tensor.nbytes for tensor in others] == [8 * 40 // 8]


@pytest.mark.parametrize(
    ("shapes", "shown"),
    [
        ([(3, 5), (4, 6)], [0, 1]),
        ([(3, 5), (2, 4, 5)], [1]),
        ([(), (4, 5)], [0]),
        ([(3, 5), (4, 5), (7,)], [2]),
    ],
)
def test_shapes_that_do_not_fit_are_shown_before_a_seed_is_drawn(shapes, shown):
    state = torch.get_rng_state()
    with pytest.raises(ValueError) as error:
        kb.dropout_linear(*map(torch.ones, shapes), p=0.3)
    assert all(str(shapes[index]) in str(error.value) for index in shown)
    assert torch.equal(torch.get_rng_state(), state)
