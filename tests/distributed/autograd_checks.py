"""Gradients' placements, second derivatives and writes in place. Every rank runs every check."""

import pytest
import torch
from torch.distributed.tensor import Partial, Shard
from torch.testing import assert_close

import keepbit.torch as kt
from tests.distributed.meshes import R, joined, randn, spread


def _linear(x, weight):
    return kt.dropout_linear(x, weight, p=0.3, seed=1)


def _attend(q, k):
    return kt.attention(q, k, k, dropout_p=0.3, seed=1)


def check_a_gradient_is_placed_like_its_operand_unless_that_is_broadcast():
    x, residual, bias = spread(randn(4, 4), Shard(0)), spread(randn(4, 4), R), spread(randn(4), R)
    kt.dropout_add(x, residual, 0.3, bias=bias, seed=1).sum().backward()
    assert [leaf.grad.placements for leaf in (x, residual, bias)] == [(Shard(0),), (R,), (Partial(),)]


def _second_derivatives(function, leaves, weights):
    # The cubes give each gradient a second way back, so that a lost term raises no error.
    loss = (function(*leaves) ** 2 * weights).sum() + (leaves[0] ** 3).sum()
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    squares = [(gradient * gradient).sum() for gradient in gradients]
    return [joined(x) for x in torch.autograd.grad(squares, leaves, [torch.ones_like(x) for x in squares])]


def check_second_derivatives():
    wholes, weights = [randn(4, 4), randn(4, 4)], randn(4, 4).detach()
    for function, placements in (
        (lambda x, bias: kt.masked_softmax(x, bias=bias), [(R,), (R,)]),
        (lambda x, bias: kt.masked_softmax(x, bias=bias), [(R,), (Shard(0),)]),
        (lambda x, bias: kt.dropout_add(x, x, 0.3, bias=bias, seed=1), [(Shard(0),), ()]),
        (_linear, [(Shard(1),), (Shard(1),)]),
        (_attend, [(Shard(0),), (R,)]),
    ):
        leaves = [spread(whole, *placed) for whole, placed in zip(wholes, placements, strict=True)]
        # These weights send back a gradient that is split in another way than the result.
        actual = _second_derivatives(function, leaves, spread(weights, Shard(1)))
        assert_close(actual, _second_derivatives(function, wholes, weights))


def check_a_write_to_what_backward_reads_is_an_error():
    def backward_after_writing(function, written):
        tensors = {"x": spread(randn(4, 4), Shard(0)) * 1, "other": spread(randn(4, 4), R) * 1}
        tensors["y"] = function(tensors["x"], tensors["other"])
        tensors[written].mul_(2)
        tensors["y"].sum().backward()

    for function, read in (
        (lambda x, bias: kt.masked_softmax(x, bias=bias), {"y"}),
        (lambda x, residual: kt.dropout_add(x, residual, 0.3), set()),
        (_linear, {"x", "other"}),
        (_attend, {"x", "other", "y"}),
    ):
        for written in ("x", "other", "y"):
            if written in read:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    backward_after_writing(function, written)
            else:
                backward_after_writing(function, written)
