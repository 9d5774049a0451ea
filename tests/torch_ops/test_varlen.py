"""`varlen_attn` is attention on the packed whole, in which each sequence sees only its own keys."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest

import keepbit.torch as kt
from tests import cases

QUERIES, KEYS = [0, 5, 5, 6, 140, 150], [0, 9, 12, 12, 300, 303]


def inputs(queries=153, keys=310, groups=2):
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, 4, 16), (keys, groups, 16), (keys, groups, 8)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def visible(window, used):
    shown = np.zeros((1, 153, 310), bool)
    for number, ((first, end), (first_key, end_key)) in enumerate(
        zip(pairwise(QUERIES), pairwise(KEYS), strict=True)
    ):
        end_key = end_key if used is None else min(end_key, first_key + used[number])
        for query in range(first, end):
            for key in range(first_key, end_key):
                distance = (key - end_key) - (query - end)
                left, right = (np.inf if side < 0 else side for side in window)
                shown[0, query, key] = -left <= distance <= right
    return shown


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (7, 0), (2, 3), (0, -1)])
@pytest.mark.parametrize("used", [None, [4, 0, 1, 200, 99]])
def test_values_and_gradients(window, used):
    tensors, offsets = inputs(), [torch.tensor(each, dtype=torch.int32) for each in (QUERIES, KEYS)]
    options = {"window_size": window, "enable_gqa": True, "seqused_k": used and torch.tensor(used)}
    out, lse = kt.varlen_attn(
        *tensors, *offsets, 134, 288, return_aux=AuxRequest(lse=True), dropout_p=0.2, seed=5, **options
    )
    assert out.is_contiguous() and not out[150:].any()

    def heads_first(tensor):
        return tensor.detach().transpose(0, 1).numpy()

    arguments = dict(zip("qkv", map(heads_first, tensors), strict=True))
    arguments |= {"where": visible(window, used), "dropout_p": 0.2, "seed": 5, "return_lse": True}
    results = heads_first(out), lse.detach().numpy()
    cases.check_attention(results, arguments)
    dy, dlse = cases.output_gradient(results)
    gradients = torch.autograd.grad(
        (out, lse), tensors, (torch.tensor(dy).transpose(0, 1), torch.tensor(dlse))
    )
    cases.check_attention_backward(list(map(heads_first, gradients)), (dy, dlse), arguments)


def test_each_sequence_gets_what_pytorch_gives_it_alone():
    tensors, offsets = inputs(150, 150, 4), torch.tensor(QUERIES)
    out = kt.varlen_attn(*tensors, offsets, None, 134, 134, window_size=(-1, 0))
    for first, end in pairwise(QUERIES):
        alone = F.scaled_dot_product_attention(
            *(each[first:end].transpose(0, 1) for each in tensors), is_causal=True
        )
        torch.testing.assert_close(out[first:end], alone.transpose(0, 1))


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"cu_seq_q": torch.tensor([0, 9, 5])}, ValueError, "cu_seq_q is .* never fall"),
        ({"cu_seq_q": torch.tensor([1, 5, 9])}, ValueError, "start at 0"),
        ({"cu_seq_k": torch.tensor([0, 5, 11])}, ValueError, "cu_seq_k is .* 10 tokens"),
        ({"cu_seq_k": torch.tensor([0, 9])}, ValueError, r"must be \(3,\)"),
        ({"cu_seq_q": torch.zeros(0, dtype=torch.int32)}, ValueError, "sequences"),
        ({"cu_seq_q": torch.tensor([0.0, 5.0, 9.0])}, TypeError, "integer"),
        ({"cu_seq_q": [0, 5, 9]}, TypeError, "cu_seq_q is a list"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"return_aux": True}, TypeError, "AuxRequest"),
        ({"key": torch.ones(10, 2, 16)}, ValueError, "enable_gqa"),
        ({"query": torch.ones(1, 10, 4, 16)}, ValueError, "tokens, heads"),
        ({"block_table": torch.zeros(2, 1)}, NotImplementedError, "paged"),
    ],
)
def test_bad_arguments_are_refused_before_a_seed_is_drawn(change, error, text):
    arguments = dict(zip(("query", "key", "value"), inputs(10, 10, 4), strict=True))
    arguments |= dict.fromkeys(("cu_seq_q", "cu_seq_k"), torch.tensor([0, 5, 9])) | change
    state = torch.get_rng_state()
    with pytest.raises(error, match=text):
        kt.varlen_attn(**arguments, max_q=5, max_k=5, dropout_p=0.1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "transform", [torch.func.grad, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)]
)
def test_falling_offsets_are_refused_under_a_transform(transform):
    def loss(q, offsets):
        return kt.varlen_attn(q, q, q, offsets, offsets, 0, 0).sum()

    with pytest.raises(ValueError, match="never fall"):
        transform(loss)(torch.ones(8, 1, 4), torch.tensor([0, 7, 3]))
