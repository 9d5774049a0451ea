"""What reaches a kernel, or a tracer, by a way round the usual checks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import keepbit.torch as kb

CALLS = {
    "dropout": lambda x: kb.dropout(x, 0.5),
    "strided dropout": lambda x: kb.dropout(x.mT, 0.5),
    "dropout in place": lambda x: kb.dropout(x + 1, 0.5, inplace=True),
    "linear": lambda x: kb.dropout_linear(x, torch.ones(3, 8), p=0.5),
    "narrow linear": lambda x: kb.dropout_linear(x.repeat(1, 1024), torch.ones(3, 8192), p=0.5),
    "softmax": kb.masked_softmax,
    "attention": lambda x: kb.attention(x, x, x),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("pack", [torch.Tensor.double, lambda saved: saved[:1]], ids=["type", "shape"])
def test_a_hook_that_changes_a_saved_tensor_is_refused(name, pack):
    x = torch.randn(8, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: pack(saved.detach()), lambda saved: saved):
        y = CALLS[name](x)
    with pytest.raises(RuntimeError, match="type and shape"):
        y.sum().backward()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.bfloat16, lambda dy: dy[:1].clone(), lambda dy: dy.repeat(64, 1)],
    ids=["type", "shrunken", "grown"],
)
def test_a_hook_that_swaps_a_gradients_data_is_refused(name, change):
    def swap(dy):
        dy.data = change(dy.data)

    y = CALLS[name](torch.randn(8, 8, requires_grad=True))
    y.register_hook(swap)
    with pytest.raises(RuntimeError, match="got a gradient of"):
        y.backward(torch.ones_like(y))


def test_a_mask_that_was_shortened_in_a_pytree_is_refused():
    short = tree_map(lambda bits: bits[:1], kb.keep_mask((64,), 0.5, seed=0))
    with pytest.raises(ValueError, match="needs"):
        kb.apply_mask(torch.ones(64), short, 0.5)


@pytest.mark.parametrize("module", [kb.Dropout, kb.Dropout1d, kb.Dropout2d, kb.Dropout3d, kb.DropPath])
def test_a_model_traced_by_fx_follows_train_and_eval(module):
    x = torch.ones((64, 4, 2, 2, 2)[: {kb.Dropout1d: 3, kb.Dropout2d: 4}.get(module, 5)])
    traced = torch.fx.symbolic_trace(nn.Sequential(module(0.5)))
    assert torch.equal(traced.eval()(x), x)
    assert set(traced.train()(x).unique().tolist()) == {0, 2}


def test_a_window_may_be_symbolic():
    def windowed(x, width):
        return kb.masked_softmax(x, window=(width, x.shape[-1] // 2))

    compiled = torch.compile(windowed, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, width in ((5, 2), (9, 3)):
        x = torch.randn(3, size, size)
        assert torch.equal(compiled(x, width), windowed(x, width))


@pytest.mark.parametrize(
    ("lengths", "seen"), [([2**70, 1], [4, 1]), ([2**63, -(2**70)], [4, 0]), (np.int64(2), [2, 2]), ([], [])]
)
def test_every_integer_is_a_length(lengths, seen):
    assert kb.masked_softmax(torch.ones(len(seen), 4), lengths=lengths).count_nonzero(1).tolist() == seen


def test_shared_queries_must_lie_in_the_whole_only_under_a_band():
    x, outside = torch.ones(3, 4), kb.Shard((3, 3), (-7, 0))
    torch.testing.assert_close(kb.attention(x, x, x, shared_axes=0, shard=outside), x)
    with pytest.raises(ValueError, match="inside"):
        kb.attention(x, x, x, shared_axes=0, shard=outside, causal=True)
