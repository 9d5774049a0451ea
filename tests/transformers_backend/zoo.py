"""Tiny random models, each in its "keepbit" and its "eager" form, and batches for them."""

import copy

import torch
import transformers
from transformers import AutoConfig

VOCABULARY = 50
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 1}
_SIDES = {"layers": 1, "attention_heads": 4, "ffn_dim": 24}
_CHUNKS = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 24, "moe_layers": []}

DECODERS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gpt_oss": _GROUPED | _MIXED | _EXPERTS,
    "llama4_text": _GROUPED | _CHUNKS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SIZES,
    "doge": _SIZES | {"num_key_value_heads": 2},  # slices its mask, and compares it
}
ENCODERS = {
    "bert": _SIZES,
    "modernbert": _SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
ENCODER_DECODERS = {
    "t5": _SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 4},
    "bart": _SEQ2SEQ
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDES.items()},
}
ALL = DECODERS | ENCODERS | ENCODER_DECODERS
OWN_ATTENTION = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mpnet": _SIZES | {"pad_token_id": 1},
    "deberta-v2": _SIZES
    | {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "pooler_hidden_size": 32,
    },
}
MIX_TOKENS = {
    "fnet": {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 24},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mobilebert": _SIZES | {"embedding_size": 16, "intra_bottleneck_size": 16},
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_INDEXER = {"index_topk": 3, "index_n_heads": 16, "index_head_dim": 16}
OTHERS = {
    "opt": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 24},
    "stablelm": _SIZES | {"num_key_value_heads": 2},  # keeps its keywords from its layers
    "deepseek_v32": _SIZES | _LATENT | _INDEXER | {"num_key_value_heads": 4},
    "llava": {
        "text_config": _TOKENS | _GROUPED | {"model_type": "llama"},
        "vision_config": _SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        "image_token_index": VOCABULARY - 1,
    },
}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4}
MORE = {
    **dict.fromkeys(("roberta", "electra", "roformer", "phi", "falcon", "convbert", "yoso"), _SIZES),
    "albert": _SIZES | {"embedding_size": 16},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 24},
    "qwen3": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 4}
    | {"attention_types": [[["global", "local"], 1]]},
    "clip_text_model": _SIZES,
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_head": 8, "d_inner": 24},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1},
    "switch_transformers": ENCODER_DECODERS["t5"] | {"expert_capacity": 2, "num_sparse_encoder_layers": 1},
}
_SETTINGS = ALL | OWN_ATTENTION | MIX_TOKENS | OTHERS | MORE


def build(name, implementation="keepbit", head=None, **settings):
    """In eval, with the same weights at every call, and large enough ones that attention is uneven."""
    config = AutoConfig.for_model(name, **copy.deepcopy(_TOKENS | _SETTINGS[name] | settings))
    auto = "ForCausalLM" if name in DECODERS else "ForSeq2SeqLM" if name in ENCODER_DECODERS else ""
    model = getattr(transformers, f"AutoModel{auto if head is None else head}").from_config(
        config, attn_implementation=implementation
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0.0, 0.25, generator=generator)
    return model.eval()


def pair(name, **settings):
    return build(name, **settings), build(name, "eager", **settings)


def exact_pair(name):
    """In float64 where some gradients nearly cancel, so that float32 would show "eager"'s own rounding."""
    return [each.double() if name in ("bert", "bart", "mobilebert") else each for each in pair(name)]


def tokens(rows, length):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))


def padded(*rows):
    """From pictures such as "..xxx", where a dot is padding."""
    mask = torch.tensor([[int(mark == "x") for mark in row] for row in rows])
    return {"input_ids": tokens(*mask.shape), "attention_mask": mask}


def packed(*rows):
    """From each row's document lengths."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": tokens(*positions.shape), "position_ids": positions, "use_cache": False}


def step(model, batch, seed=1):
    """The output where it is not padding, and each parameter's gradient."""
    torch.manual_seed(seed)
    y = model(**batch)[0].float()
    mask = batch.get("decoder_attention_mask", batch.get("attention_mask"))
    if mask is not None and mask.ndim == 2:
        y = y[:, -mask.shape[1] :][mask.bool()]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = (y * torch.arange(y.numel()).cos().view(y.shape)).sum()
    return y.detach(), torch.autograd.grad(loss, trained, materialize_grads=True)
