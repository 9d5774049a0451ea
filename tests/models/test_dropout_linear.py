"""`dropout_linear` against the unfused form that it stands for."""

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


@pytest.mark.parametrize("x_type", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32, torch.float64])
def test_types(x_type, weight_type):
    assert_same_as_unfused(operands(x_type=x_type, weight_type=weight_type), p=0.3, seed=7)


@pytest.mark.parametrize("shape", [(37,), (5, 37), (0, 37), (2, 3, 2, 64)])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_shapes_and_rates_with_no_bias(shape, p):
    assert_same_as_unfused(operands(shape)[:2], p=p, seed=7)


@pytest.mark.parametrize(
    "options", [{"training": False}, {"shared_axes": 1}, {"shard": kb.Shard((9, 5, 50), (4, 0, 11))}], ids=str
)
def test_options(options):
    assert_same_as_unfused(operands(), p=0.3, seed=7, **options)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_as_unfused(operands(), p=0.3, seed=7)


def test_backward_keeps_the_input_as_it_came_the_weight_and_the_bits():
    x, weight, bias = operands((8, 40), x_type=torch.bfloat16)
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
