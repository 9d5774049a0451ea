"""`dropout_linear` at the sizes that keepbit's own products serve."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb
from tests.torch_ops.calls import assert_same, saved_by


def fused(x, weight, p=0.5):
    return kb.dropout_linear(x, weight, p=p, seed=2**63 + 5)


def unfused(x, weight, p=0.5):
    return F.linear(kb.dropout(x.to(weight.dtype), p, seed=2**63 + 5), weight)


def whole_numbers(shape=(3, 67, 352), rank=7, x_type=torch.float32, wanted=(True, True)):
    """x, weight and dy. At p=0.5 their sums are exact in any order."""
    torch.manual_seed(0)
    x, weight, dy = (
        torch.randint(-8, 9, size).float() for size in (shape, (rank, shape[-1]), (*shape[:-1], rank))
    )
    return x.to(x_type).requires_grad_(wanted[0]), weight.requires_grad_(wanted[1]), dy


def step(function, x, weight, dy):
    y = function(x, weight)
    return y, *torch.autograd.grad(y, [tensor for tensor in (x, weight) if tensor.requires_grad], dy)


def products_by_pytorch(*tensors):
    with torch.profiler.profile() as profile:
        step(fused, *tensors)
    return sum(event.name == "aten::mm" for event in profile.events())


@pytest.mark.parametrize(
    ("shape", "rank", "products"),
    [
        ((3, 67, 352), 7, 0),
        ((2**16,), 64, 0),
        ((2048, 32), 1, 0),
        ((2047, 32), 1, 3),
        ((3, 67, 350), 7, 3),
        ((3, 67, 352), 65, 3),
    ],
)
def test_on_both_sides_of_each_limit(shape, rank, products):
    tensors = whole_numbers(shape, rank)
    assert_same(step(fused, *tensors), step(unfused, *tensors))
    assert products_by_pytorch(*tensors) == products


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("x_type", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_types_and_frozen_operands(x_type, wanted):
    tensors = whole_numbers(x_type=x_type, wanted=wanted)
    assert_same(step(fused, *tensors), step(unfused, *tensors))
    assert_same(tensors, whole_numbers(x_type=x_type))


@pytest.mark.parametrize("shape", [(256, 576), (24, 14336), (8192, 64)])
def test_the_error_is_of_the_size_of_pytorchs(shape):
    torch.manual_seed(0)
    x, weight, dy = torch.randn(shape), torch.randn(16, shape[1]), torch.randn(shape[0], 16)

    def results(function, dtype):
        leaves = (tensor.to(dtype).requires_grad_() for tensor in (x, weight))
        return step(lambda *inputs: function(*inputs, p=0.05), *leaves, dy.to(dtype))

    sides = results(fused, torch.float32), results(unfused, torch.float32), results(unfused, torch.float64)
    for own, pytorchs, exact in zip(*sides, strict=True):
        assert (own - exact).norm() <= 2 * (pytorchs - exact).norm()


@pytest.mark.parametrize("shape", [(200, 576), (2500, 96)])
def test_the_thread_count_changes_no_bit(shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(7, shape[1], requires_grad=True)
    dy, before, results = torch.randn(shape[0], 7), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(step(fused, x, weight, dy))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_every_bit(reentrant):
    x, weight, dy = torch.randn(200, 352), torch.randn(7, 352), torch.randn(200, 7)
    expected = step(fused, x.requires_grad_(), weight.requires_grad_(), dy)
    y = checkpoint(fused, x, weight, use_reentrant=reentrant)
    y.backward(dy)
    assert_same((y, x.grad, weight.grad), expected)


def test_backward_keeps_the_input_the_weight_and_the_bits():
    x, weight, _ = whole_numbers(x_type=torch.bfloat16)
    _, saved = saved_by(lambda: fused(x, weight))
    assert [tensor.nbytes for tensor in saved] == [x.nbytes, weight.nbytes, x.numel() // 8]


def test_gradients_that_the_kernel_cannot_take():
    x, weight, dy = whole_numbers()

    def results(function):
        y, leaves = function(x, weight), (x, weight)
        broadcast = torch.autograd.grad(y, leaves, dy[:1].expand_as(y), retain_graph=True)
        batched = torch.autograd.grad(y, leaves, torch.stack([dy, -dy]), True, is_grads_batched=True)
        dx, _ = torch.autograd.grad(y, leaves, dy, create_graph=True)
        return broadcast, batched, torch.autograd.grad(dx.sum(), weight)

    assert_same(results(fused), results(unfused))


def test_a_hook_may_give_the_saved_tensors_other_strides():
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    tensors = whole_numbers()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spread):
        actual = step(fused, *tensors)
    assert_same(actual, step(unfused, *tensors))


def test_the_kernels_serve_a_compiled_call():
    torch.compiler.reset()
    compiled, tensors = torch.compile(fused, backend="aot_eager", fullgraph=True), whole_numbers()
    assert_same(step(compiled, *tensors), step(unfused, *tensors))
    with torch.profiler.profile() as profile:
        step(compiled, *tensors)
    assert not any(event.name == "aten::mm" for event in profile.events())
