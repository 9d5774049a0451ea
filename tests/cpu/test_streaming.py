"""Outputs large enough to be stored past the caches take their own paths, which must give the same bits."""

import numpy as np
import pytest
import torch

import keepbit.torch as kb
from keepbit._cpu.schedule import STREAMING_BYTES


def _large(dtype, length):
    rows = STREAMING_BYTES // (length * dtype.itemsize) + 3
    return torch.randn(rows, length, generator=torch.Generator().manual_seed(0)).to(dtype)


def _in_pieces(function, *tensors):
    return torch.cat(
        [function(*pieces) for pieces in zip(*(tensor.chunk(4) for tensor in tensors), strict=True)]
    )


def _assert_same(actual, expected):
    np.testing.assert_array_equal(actual.detach().double(), expected.detach().double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [pytest.param(128, marks=pytest.mark.stress), 336])
@pytest.mark.parametrize("form", [kb.masked_softmax, kb.masked_log_softmax])
def test_softmax(dtype, length, form):
    x, where = _large(dtype, length), torch.arange(length) % 5 != 0
    x[3, 1], x[700, 2], x[900], x[1000] = torch.nan, torch.inf, -torch.inf, x[1000] + 1e4
    dy = x.roll(1, 0).nan_to_num(0, 0, 0)

    def both_ways(x, dy):
        y = form(x := x.detach().requires_grad_(), where)
        return torch.stack([y, *torch.autograd.grad(y, x, dy)], 1)

    _assert_same(both_ways(x, dy), _in_pieces(both_ways, x, dy))


def test_softmax_with_lengths():
    x = _large(torch.float32, 128)
    lengths = torch.arange(len(x)) % 140
    _assert_same(
        kb.masked_softmax(x, lengths=lengths),
        _in_pieces(lambda x, own: kb.masked_softmax(x, lengths=own), x, lengths),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_dropout(dtype):
    x = _large(dtype, 77)
    y, keep = kb.dropout(x, 0.1, seed=5, return_mask=True)
    expected = _in_pieces(lambda x, own: kb.apply_mask(x, own, 0.1), x, keep.to_bool())
    _assert_same(y, expected)
    _assert_same(kb.apply_mask(x, keep, 0.1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_add(dtype):
    x = _large(dtype, 77)
    residual, bias = x.roll(1, 0), x[5]
    expected = residual.float() + kb.dropout(x.float() + bias.float(), 0.1, seed=5)
    _assert_same(kb.dropout_add(x, residual, 0.1, bias=bias, seed=5), expected.to(dtype))
