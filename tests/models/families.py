"""Small random models of many families, each with every dropout on, and a batch for it."""

from typing import Any, NamedTuple

import pytest
import torch
import transformers as hf
from torch import nn

VOCABULARY = 48
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SEQ2SEQ = {
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "dropout": 0.1,
    "attention_dropout": 0.2,
    "activation_dropout": 0.3,
    "decoder_start_token_id": 1,
}
RATES = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}


class Example(NamedTuple):
    model: Any
    batch: dict[str, Any]


def tokens(length=9):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    return {"input_ids": tokens(), "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}


def bert(**options):
    return hf.BertModel(hf.BertConfig(**TOKENS, **SIZES, **RATES, **options), add_pooling_layer=False), text()


def bert_eager():
    return bert(attn_implementation="eager")


def deberta():
    return hf.DebertaV2Model(hf.DebertaV2Config(**TOKENS, **SIZES, **RATES, relative_attention=True)), text()


def gpt2():
    config = hf.GPT2Config(**TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32, attn_pdrop=0.2)
    return hf.GPT2LMHeadModel(config), {"input_ids": tokens()}


def llama():
    config = hf.LlamaConfig(**TOKENS, **SIZES, num_key_value_heads=1, attention_dropout=0.2)
    return hf.LlamaForCausalLM(config), {"input_ids": tokens()}


def t5():
    config = hf.T5Config(
        **TOKENS, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config), {**text(), "decoder_input_ids": tokens(5)}


def bart(**options):
    config = hf.BartConfig(**TOKENS, **SEQ2SEQ, max_position_embeddings=32, **options)
    return hf.BartForConditionalGeneration(config), {**text(), "decoder_input_ids": tokens(5)}


def vit():
    config = hf.ViTConfig(**SIZES, **RATES, image_size=12, patch_size=4)
    return hf.ViTModel(config, add_pooling_layer=False), {"pixel_values": torch.randn(2, 3, 12, 12)}


def swin(drop_path_rate=0.0):
    sizes = {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    }
    config = hf.SwinConfig(**sizes, **RATES, drop_path_rate=drop_path_rate)
    return hf.SwinModel(config), {"pixel_values": torch.randn(2, 3, 16, 16)}


def whisper():
    config = hf.WhisperConfig(
        **TOKENS,
        **SEQ2SEQ,
        num_mel_bins=6,
        max_source_positions=10,
        max_target_positions=16,
        begin_suppress_tokens=None,
    )
    return hf.WhisperModel(config), {"input_features": torch.randn(2, 6, 20), "decoder_input_ids": tokens(5)}


def wav2vec2(layerdrop=0.0, mask_time_prob=0.0):
    convolutions = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
    config = hf.Wav2Vec2Config(
        **SIZES, **convolutions, layerdrop=layerdrop, mask_time_prob=mask_time_prob, mask_time_length=2
    )
    return hf.Wav2Vec2Model(config), {"input_values": torch.randn(2, 48)}


def torch_transformer():
    padding = torch.arange(9) >= torch.tensor([[9], [6]])
    batch = {
        "src": torch.randn(2, 9, 16),
        "tgt": torch.randn(2, 5, 16),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
        "tgt_is_causal": True,
    }
    return nn.Transformer(16, 2, 1, 1, 24, batch_first=True), batch


HUGGING_FACE = [bert, bert_eager, deberta, gpt2, llama, t5, bart, vit, swin, whisper, wav2vec2]
ALL = [*HUGGING_FACE, torch_transformer]


def each(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: family.__name__)


def build(family, **options):
    """The same weights and batch at every call, in training mode."""
    torch.manual_seed(0)
    model, batch = family(**options)
    if hasattr(model, "config"):
        model.config.use_cache = False
    return Example(model.train(), batch)
