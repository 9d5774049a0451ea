"""What code that was written for PyTorch's attention may take for granted."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kb
from tests.models.test_patch import Calls


def laid_out(shape, order):
    return torch.randn([shape[axis] for axis in order]).permute(
        [order.index(axis) for axis in range(len(order))]
    )


def variants(q):
    """Calls that PyTorch's fused kernel takes, and calls that it does not."""
    square = q.shape[-2:-1] * 2
    yield (q, q, q), {}
    yield (q, q, q[..., :4]), {}
    yield (q, q[:1], q[:1]), {}
    yield (q[:1].expand_as(q), q, q), {}
    yield (q[..., :1, :, :], q, q), {}
    yield (q, q.mT.contiguous().mT, q), {}
    for enable_gqa in (False, True):
        yield (q, q[..., :1, :, :], q[..., :1, :, :]), {"enable_gqa": enable_gqa}
    for rank, grad in itertools.product(range(2, q.ndim + 1), (False, True)):
        yield (q, q, q, torch.zeros((1,) * (rank - 2) + square, requires_grad=grad)), {}


@pytest.mark.parametrize("shape", [(3, 5, 8), (2, 3, 5, 8), (2, 2, 3, 5, 8)])
def test_the_strides_are_those_of_pytorch_without_dropout(shape):
    for order in itertools.permutations(range(len(shape))):
        for case, (args, options) in enumerate(variants(laid_out(shape, order))):
            y = kb.scaled_dot_product_attention(*args, dropout_p=0.1, **options)
            expected = F.scaled_dot_product_attention(*args, **options)
            steps = [
                [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
                for x in (y, expected)
            ]
            assert steps[0] == steps[1], (order, case)


def gradient(function, run=lambda model, x: model(x)):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 5, 8, requires_grad=True)
    return torch.autograd.grad(run(kb.patch(Calls(function)), x).square().sum(), x)[0]


def attend(x, mask=None):
    return F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1)


def triangle():
    return torch.ones(5, 5, dtype=torch.bool).tril()


def test_a_bool_mask_may_come_from_inference_mode():
    with torch.inference_mode():
        mask = triangle()
    assert torch.equal(gradient(lambda x: attend(x, mask)), gradient(lambda x: attend(x, triangle())))


RUNS = {
    "plain": lambda model, x: model(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_bool_mask_may_be_edited_between_two_calls(run):
    def editing(x):
        mask = triangle()
        x = attend(x, mask.expand(2, 3, 5, 5))
        return attend(x, mask.fill_(True))

    torch.compiler.reset()
    torch.testing.assert_close(
        gradient(editing, RUNS[run]), gradient(lambda x: attend(attend(x, triangle())))
    )


@pytest.mark.parametrize("run", RUNS)
def test_the_result_may_be_dropped_in_place(run):
    torch.compiler.reset()
    torch.testing.assert_close(
        gradient(lambda x: F.dropout(attend(x), inplace=True).sin(), RUNS[run]),
        gradient(lambda x: F.dropout(attend(x)).sin()),
    )


def test_the_result_may_be_dropped_in_place_under_a_transform():
    def gradient_with(inplace):
        torch.manual_seed(0)
        model = kb.patch(Calls(lambda x: F.dropout(attend(x), inplace=inplace).sin().sum()))
        return torch.vmap(torch.func.grad(model), randomness="different")(torch.randn(2, 2, 3, 5, 8))

    assert torch.equal(gradient_with(inplace=True), gradient_with(inplace=False))


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_the_flop_counter_counts_the_products():
    q = torch.ones(1, 2, 16, 8, requires_grad=True)
    assert flops(lambda: kb.patch(Calls(attend))(q)) == flops(lambda: attend(q)) == 16_384
    # Backward makes the scores again, as PyTorch's fused kernels do, and then has four products more.
    assert flops(lambda: kb.attention(q, q[:, :1], q[:, :1]).sum().backward()) == 7 * 8192
    weight = torch.ones(3, 8, requires_grad=True)
    assert flops(lambda: kb.dropout_linear(q, weight, p=0.1).sum().backward()) == flops(
        lambda: F.linear(q, weight).sum().backward()
    )
