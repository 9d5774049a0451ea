"""Each keyword is honoured, or is an error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.masking_utils import bidirectional_mask_function

import keepbit
from keepbit.transformers._attention import attention_forward
from keepbit.transformers._mask_builder import build_mask
from tests.transformers_backend.zoo import build, tokens

Q, K, V = torch.randn(3, 1, 2, 6, 4, generator=torch.Generator().manual_seed(0))
ROW, KEY = torch.arange(6)[:, None], torch.arange(6)


def offsets(of_queries, of_keys=None):
    return {"cu_seq_lens_q": torch.tensor(of_queries), "cu_seq_lens_k": torch.tensor(of_keys or of_queries)}


def attend(q=Q, mask=None, module=None, **keywords):
    return attention_forward(module or nn.Module(), q, K, V, mask, **keywords)[0].transpose(1, 2)


class Layer(nn.Module):
    is_causal = True


def eager_attention_forward(module, query, key, value, attention_mask, gate=None, **kwargs):
    """`Layer`'s, as far as the back end can tell."""
    return gate, kwargs.get("head_mask")


@pytest.mark.parametrize(
    ("keywords", "visible"),
    [
        ({}, torch.ones(6, 6).bool()),
        ({"module": Layer()}, KEY <= ROW),
        ({"module": Layer(), "is_causal": False}, torch.ones(6, 6).bool()),
        ({"is_causal": True}, (KEY <= ROW)[:4]),
        ({"is_causal": True, "sliding_window": 2}, (KEY >= 4)[None]),
        ({"is_causal": True, "sliding_window": 2}, (KEY <= ROW) & (KEY > ROW - 2)),
        ({"sliding_window": 2}, (KEY - ROW).abs() < 2),
        (offsets([0, 2, 2, 6]), (KEY < 2) == (ROW < 2)),
        (offsets([0, 1, 3], [0, 4, 6]), ((KEY < 4) == (ROW < 1))[:3]),
        (offsets([0, 4]) | {"is_causal": True}, (KEY <= ROW) & (ROW < 4)),
    ],
)
def test_without_a_mask_the_flags_decide(keywords, visible):
    q = Q[:, :, : len(visible)]
    torch.testing.assert_close(attend(q, **keywords), F.scaled_dot_product_attention(q, K, V, visible))


def test_a_learned_scale_and_mixed_types():
    torch.testing.assert_close(attend(scaling=torch.tensor(0.3)), attend(scaling=0.3))
    torch.testing.assert_close(attend(Q.double()), attend())


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"module": Layer(), "gate": Q}, NotImplementedError, "Layer asks for gate="),
        ({"module": Layer(), "head_mask": Q}, NotImplementedError, "head_mask="),
        ({"module": Layer(), "block_indices": KEY}, NotImplementedError, "block_indices="),
        ({"unheard_of": 1}, NotImplementedError, "unheard_of="),  # no eager function says that it is harmless
        ({"module": Layer(), "cache": object.__new__(PagedAttentionCache)}, NotImplementedError, "paged"),
        ({"mask": torch.ones(1, 1, 6, 6, dtype=torch.int64)}, TypeError, "int64"),
        ({"mask": build_mask(1, 6, 7)}, ValueError, "for 7 keys"),
        ({"cu_seq_lens_q": torch.tensor([0, 6])}, TypeError, "cu_seq_lens_k is a NoneType"),
        (offsets([0, 4, 3, 6]), ValueError, "start at 0, never fall"),
        (offsets([1, 6]), ValueError, "start at 0, never fall"),
        (offsets([0, 7]) | {"is_causal": True}, ValueError, "within the 6 tokens"),
        ({"module": Layer(), "indices": KEY}, NotImplementedError, "indices="),  # and no mask says the same
        (offsets([0, 6], [0, 3, 6]), ValueError, r"must be \(2,\)"),
        (offsets([0, 4, 12]) | {"q": Q.expand(2, -1, -1, -1)}, ValueError, "into the next"),
        (offsets([0, 2, 6], [0, 3, 6]) | {"is_causal": True}, NotImplementedError, "differently"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(keywords, error, message):
    with pytest.raises(error, match=message):
        attend(**keywords)


def test_a_model_passes_over_what_eager_does():
    model, ids = build("llama"), tokens(1, 5)
    assert torch.equal(model(ids, token_type_ids=ids, output_attentions=False).logits, model(ids).logits)


@pytest.mark.stress
def test_nothing_happens_before_register():
    program = """
import sys, keepbit, keepbit.torch
assert "transformers" not in sys.modules
import keepbit.transformers, transformers
tables = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
assert not any("keepbit" in table for table in tables)
keepbit.transformers.register()
assert all("keepbit" in table for table in tables)
"""
    settings = os.environ | {"PYTHONPATH": str(Path(keepbit.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, timeout=200)


def test_a_mask_that_hides_nothing_overrules_a_layers_flag():
    mask = build_mask(1, 6, 6, mask_function=bidirectional_mask_function, allow_is_bidirectional_skip=True)
    torch.testing.assert_close(attend(mask=mask, module=Layer()), F.scaled_dot_product_attention(Q, K, V))
