"""What small random models of many Hugging Face architectures hold after forward."""

import re
from functools import partial
from typing import Any

import torch
import transformers

import keepbit.torch as kb

from ._training import Batch, twin
from .harness import Report, held_bytes, times

WORST = 5
TEXT = """albert bert bloom convbert deberta-v2 distilbert electra falcon gpt2 gpt_neox gptj llama
megatron-bert mobilebert modernbert mpnet opt qwen2 roberta roformer squeezebert xlm xlnet
big_bird ctrl gemma2 longformer nystromformer"""
TRANSLATION = "bart marian pegasus t5"
VISION = "beit deit dinov2 vit"
SPEECH = "hubert wav2vec2 wav2vec2-conformer wavlm"

# Each configuration has its own names for these.
SIZES = {
    128: "hidden_size d_model dim n_embd emb_dim embedding_size",
    512: "intermediate_size hidden_dim d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads "
    "encoder_attention_heads decoder_attention_heads",
    2: "num_hidden_layers num_layers num_decoder_layers n_layer n_layers encoder_layers decoder_layers",
    32: "d_kv d_head head_dim rotary_dim",
    0.0: "layerdrop mask_time_prob drop_path_rate",  # they would make the two sides different models
}
DROPOUT_RATE = re.compile(r"dropout|pdrop")


def small_model(kind: str, **settings: Any) -> Any:
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    options: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split()}
    options |= {
        name: 0.1 for name, value in defaults.items() if DROPOUT_RATE.search(name) and type(value) is float
    }
    options |= {"conv_dim": [64] * 7, "use_cache": False, "word_embed_proj_dim": 128, "attention_window": 64}
    config = transformers.AutoConfig.for_model(
        kind, **{name: options[name] for name in options.keys() & defaults} | settings
    )
    return transformers.AutoModel.from_config(config)


def batches() -> dict[str, Batch]:
    text = {"input_ids": torch.randint(10, 1000, (4, 128))}
    inputs = {
        TEXT: text,
        TRANSLATION: text | {"decoder_input_ids": text["input_ids"]},
        VISION: {"pixel_values": torch.randn(2, 3, 224, 224)},
        SPEECH: {"input_values": torch.randn(2, 48_000)},
    }
    return {kind: batch for kinds, batch in inputs.items() for kind in kinds.split()}


def _loss(model: Any, batch: Batch) -> torch.Tensor:
    return model(**batch)[0].sum()


def run(report: Report) -> None:
    table = report.table(
        "The architectures that gain least",
        ["architecture", "held: keepbit", "held: stock"],
        "Two layers of width 128, with every dropout at 0.1, on 512 tokens, two images or 6 s of sound. Each "
        "ratio is to the model with its dropout off.",
    )
    ratios = {}
    for kind, batch in batches().items():
        if table.wants(kind):
            stock = small_model(kind).train()
            sides = kb.patch(twin(stock)), stock, twin(stock).eval()
            *held, base = (held_bytes(partial(_loss, model, batch)) for model in sides)
            ratios[kind] = [each / base for each in held]
            print(kind, *(f"{ratio:.2f}" for ratio in ratios[kind]))
    ranked = sorted(ratios, key=ratios.__getitem__, reverse=True)
    for kind in ranked[:WORST]:
        table.add(kind, *map(times, ratios[kind]))
    if rest := ranked[WORST:]:
        worst_of_rest = (max(ratios[kind][side] for kind in rest) for side in (0, 1))
        table.add(f"the other {len(rest)}, at most", *map(times, worst_of_rest))
