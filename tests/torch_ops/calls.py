"""One small call of each public operator, which every test of PyTorch's machinery runs."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import keepbit.torch as kt


class Call(NamedTuple):
    name: str
    function: Callable  # (*inputs, seed, training)
    shapes: Callable  # of the float inputs, for a size n of 2 or more
    drops: bool = True

    def inputs(self, n=3, dtype=torch.float64, batch=(), requires_grad=True):
        generator = torch.Generator().manual_seed(n)
        return tuple(
            torch.randn(*batch, *shape, dtype=dtype, generator=generator).requires_grad_(requires_grad)
            for shape in self.shapes(n)
        )

    def bound(self, seed=7, training=True):
        function = self.function
        return lambda *inputs: function(*inputs, seed=seed, training=training)


def _every_other(count):
    return torch.arange(count) % 3 != 1


def _dropout(x, *, seed, training):
    return kt.dropout(x, 0.4, training, seed=seed)


def _shared(x, *, seed, training):
    return kt.dropout(x.mT, 0.4, training, seed=seed, shared_axes=-2)


def _in_place(x, *, seed, training):
    y = x + 1
    kt.dropout(y, 0.4, training, inplace=True, seed=seed)
    return y


def _mask_reused(x, other, *, seed, training):
    y, keep = kt.dropout(x, 0.4, training, seed=seed, return_mask=True)
    return y + kt.apply_mask(other, keep, 0.2)


def _own_mask(x, *, seed, training):
    keep = kt.keep_mask(x.shape, 0.4, seed=seed, shared_axes=0) if training else None
    return kt.apply_mask(x, keep, 0.4)


def _bool_mask(x, *, seed, training):
    return kt.apply_mask(x, _every_other(x.numel()).view(x.shape), 0.4)


def _channels(x, *, seed, training):
    return kt.dropout2d(x, 0.4, training, seed=seed)


def _drop_path(x, *, seed, training):
    return kt.drop_path(x, 0.4, training, scale_by_keep=False, seed=seed)


def _add(x, residual, bias, *, seed, training):
    return kt.dropout_add(x, residual, 0.4, training, bias=bias, seed=seed)


def _linear(x, weight, bias=None, *, seed, training):
    return kt.dropout_linear(x, weight, bias, p=0.4, training=training, seed=seed)


def _softmax(x, bias, *, seed, training):
    where = _every_other(x.shape[-1])
    return kt.masked_softmax(x, where, causal="lower_right", bias=bias, scale=0.7, temperature=1.3)


def _log_softmax(x, bias, *, seed, training):
    y = kt.masked_log_softmax(x, dim=0, lengths=torch.arange(x.shape[1]), bias=bias, temperature=0.8)
    return y.clamp(min=-50.0)  # finite differences of -inf are NaN


def _attention(q, k, v, bias, *, seed, training):
    options = {"causal": "lower_right", "window": (2, None), "dropout_p": 0.3, "training": training}
    return kt.attention(q, k, v, _every_other(k.shape[-2]), bias=bias, seed=seed, **options)


def _headless(q, k, v, *, seed, training):
    lengths = torch.arange(q.shape[0])  # the first query sees nothing
    return kt.attention(q, k, v, lengths=lengths, dropout_p=0.3, training=training, seed=seed)


def _capped(q, k, v, sinks, *, seed, training):
    where = kt.BitMask.from_bool(_every_other(k.shape[-2]))
    options = {"starts": torch.arange(q.shape[-2])[None], "softcap": 1.5, "sinks": sinks, "return_lse": True}
    out, lse = kt.attention(q, k, v, where, dropout_p=0.3, training=training, seed=seed, **options)
    return out + lse[..., None]


def _packed_softmax(x, *, seed, training):
    return kt.masked_softmax(
        x, kt.BitMask.from_bool(_every_other(x.shape[-1])), starts=torch.arange(x.shape[0])
    )


def _varlen(q, k, v, *, seed, training):
    offsets, p = torch.arange(3) * (q.shape[0] // 2), 0.3 if training else 0.0
    return kt.varlen_attn(q, k, v, offsets, offsets, 0, 0, window_size=(1, 0), dropout_p=p, seed=seed)


def _segments(x, *, seed, training):
    return kt.segment_softmax(x, torch.arange(x.shape[0]) % 3, num_segments=4)


def _graph(scores, values, *, seed, training):
    numbers = torch.arange(scores.shape[0])
    edges = torch.stack([numbers * 2 % 3, numbers % 2])
    return kt.graph_attention(scores, values, edges, dropout_p=0.3, seed=seed, training=training)


def _log_prob(x, *, seed, training):
    index = torch.arange(x.shape[0]) % 4 - 1  # ignored, visible, hidden and visible
    log_prob, entropy = kt.masked_log_prob(
        x, index, _every_other(x.shape[-1]), temperature=0.8, return_entropy=True
    )
    return log_prob.clamp(min=-50.0) + 2 * entropy


def _entropy(x, *, seed, training):
    return kt.masked_entropy(x, kt.BitMask.from_bool(_every_other(x.shape[-1])))


def _sdpa(q, k, v, *, seed, training):
    p = 0.3 if training else 0.0
    return kt.scaled_dot_product_attention(q.transpose(1, 2), k, v, dropout_p=p, is_causal=True, seed=seed)


CALLS = [
    Call("dropout", _dropout, lambda n: [(n, 7)]),
    Call("shared_axes", _shared, lambda n: [(n, 4, 2)]),
    Call("inplace", _in_place, lambda n: [(n, 7)]),
    Call("return_mask", _mask_reused, lambda n: [(n, 5), (n, 5)]),
    Call("keep_mask", _own_mask, lambda n: [(2, 4 * n)]),
    Call("apply_mask", _bool_mask, lambda n: [(n, 4)], drops=False),
    Call("dropout2d", _channels, lambda n: [(n, 5, 1, 2)]),
    Call("drop_path", _drop_path, lambda n: [(4 * n, 2)]),
    Call("dropout_add", _add, lambda n: [(n, 5), (n, 1), (5,)]),
    Call("dropout_linear", _linear, lambda n: [(2, n, 4), (2, 4), (2,)]),
    Call("no_bias", _linear, lambda n: [(2, n, 4), (2, 4)]),
    Call("masked_softmax", _softmax, lambda n: [(2, n, n + 1), (n + 1,)], drops=False),
    Call("masked_log_softmax", _log_softmax, lambda n: [(n, n + 2), (n, 1)], drops=False),
    Call("attention", _attention, lambda n: [(1, 4, n, 2), (2, 2, n + 1, 2), (1, 2, n + 1, 3), (n, n + 1)]),
    Call("headless", _headless, lambda n: [(n + 2, 2), (n + 2, 2), (n + 2, 2)]),
    Call("capped", _capped, lambda n: [(2, n, 2), (1, n + 7, 2), (1, n + 7, 2), (2,)]),
    Call("packed_softmax", _packed_softmax, lambda n: [(n, n + 7)], drops=False),
    Call("varlen", _varlen, lambda n: [(2 * n + 1, 2, 2)] * 3),
    Call("segments", _segments, lambda n: [(n + 4, 2)], drops=False),
    Call("graph", _graph, lambda n: [(n + 4, 2), (n + 1, 2, 2)]),
    Call("log_prob", _log_prob, lambda n: [(n + 2, n + 3)], drops=False),
    Call("entropy", _entropy, lambda n: [(2, n, n + 7)], drops=False),
    Call("sdpa", _sdpa, lambda n: [(2, n, 2, 2), (2, 1, n, 2), (n, 2)]),
]

# For tests that take a second a call
ONE_OF_EACH_OPERATOR = (
    *("dropout", "return_mask", "dropout_add", "dropout_linear", "packed_softmax"),
    *("attention", "varlen", "graph", "log_prob"),
)


def each(*names, drops=None, quick=None):
    """Run a test on the named calls, or on all. With `quick`, the others are left to `make stress`."""
    assert set(names) <= {call.name for call in CALLS}
    chosen = [call for call in CALLS if (not names or call.name in names) and drops in (None, call.drops)]
    marked = [
        pytest.param(
            call, id=call.name, marks=[pytest.mark.stress] * (quick is not None and call.name not in quick)
        )
        for call in chosen
    ]
    return pytest.mark.parametrize("call", marked)


def with_gradients(function, inputs):
    """The output, and its gradients under a fixed cotangent."""
    y = function(*inputs)
    dy = torch.arange(y.numel()).view(y.shape).cos().to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, dy)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def saved_by(function):
    """The result, and the tensors that backward keeps."""
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(), saved
