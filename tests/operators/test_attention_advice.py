"""The advice of each of attention's errors, followed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import keepbit
import keepbit.torch as kt
from tests import cases, reference
from tests.cases.attention import DROP, attention_case
from tests.cases.tensors import to_tensors


def test_pieces_of_the_keys_are_weighted_by_their_lse(front):
    q, k, v = attention_case(3, 8).arguments().values()

    def piece(start, **options):
        keys, shard = np.s_[..., start : start + 4, :], keepbit.Shard((2, 2, 3, 8), (0, 0, 0, start))
        return front.attention(q=q, k=k[keys], v=v[keys], shard=shard, **DROP, **options)[0]

    with pytest.raises(NotImplementedError, match="pass return_lse=True, and weight the pieces"):
        piece(0)
    outs, lses = map(np.stack, zip(piece(0, return_lse=True), piece(4, return_lse=True), strict=True))
    joined = (keepbit.masked_softmax(lses, axis=0)[..., None] * outs).sum(0)
    cases.check_attention(joined, {"q": q, "k": k, "v": v, **DROP})


def test_whole_queries_are_dropped_from_the_output(front):
    arguments = attention_case(9, 5).arguments()
    with pytest.raises(NotImplementedError, match=r"dropout\(..., shared_axes=-1\)"):
        front.attention(**arguments, **DROP, shared_axes=-1)
    out = front.dropout(x=front.attention(**arguments)[0], p=0.3, seed=42, shared_axes=-1)[0]
    cases.check_attention(out, arguments | DROP | {"shared_axes": -1})


@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_a_wanted_gradient_is_given_its_input(name):
    arguments = attention_case(3, 2, **{name: cases.Array((2,))}).arguments()
    dy, wanted = cases.output_gradient(arguments["q"]), {f"return_d{name}": True}
    with pytest.raises(ValueError, match=f"pass the forward call's {name}"):
        keepbit.attention_backward(dy, **arguments | {name: None}, **wanted)
    gradients = keepbit.attention_backward(dy, **arguments, **wanted)
    assert len(gradients) == 4
    cases.check_attention_backward(gradients, dy, arguments)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
def test_a_padding_mask_is_mended_under_its_own_name(dtype):
    inputs = to_tensors(attention_case(3, 5).arguments()).values()
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], dtype=dtype)
    with pytest.raises(RuntimeError, match=r"^attn_mask has shape \(2, 5\).*attn_mask\[:, None, None\]"):
        kt.scaled_dot_product_attention(*inputs, mask)
    mask = mask[:, None, None]
    if dtype == torch.int64:
        with pytest.raises(TypeError, match="attn_mask != 0"):
            kt.scaled_dot_product_attention(*inputs, mask)
        mask = mask != 0
    torch.testing.assert_close(*(module.scaled_dot_product_attention(*inputs, mask) for module in (kt, F)))


def test_grouped_heads_are_enabled():
    arguments = attention_case(5, 5, heads=(4,), groups=(2,)).arguments()
    inputs, offsets = to_tensors(arguments).values(), torch.tensor([0, 5])

    def packed(*inputs, **options):
        tokens = (each.transpose(0, 1) for each in inputs)
        return kt.varlen_attn(*tokens, offsets, offsets, 5, 5, **options).transpose(0, 1)

    for attend in (kt.scaled_dot_product_attention, packed):
        with pytest.raises(ValueError, match="pass enable_gqa=True"):
            attend(*inputs)
        cases.check_attention(attend(*inputs, enable_gqa=True).numpy(), arguments)


def test_a_paged_cache_is_packed_end_to_end():
    q, (keys, values) = torch.randn(1, 1, 4), torch.randn(2, 3, 2, 1, 4)
    table, sizes = torch.tensor([[2, 0]]), (torch.tensor([0, 1]), torch.tensor([0, 4]), 1, 4)
    with pytest.raises(NotImplementedError, match="pack the keys end to end"):
        kt.varlen_attn(q, keys, values, *sizes, block_table=table)
    k, v = (pages[table].flatten(0, 2) for pages in (keys, values))
    expected = reference.attention(*(each[:, 0].numpy() for each in (q, k, v)))
    np.testing.assert_allclose(kt.varlen_attn(q, k, v, *sizes)[:, 0], expected, atol=1e-6)
