"""A language model's training step with `attn_implementation="keepbit"`, beside its usual attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers import AutoConfig, AutoModel

import keepbit.transformers

from ._training import Batch, loss_of, tokens, twin
from .harness import (
    Report,
    Target,
    at_least,
    at_most,
    check_agreement,
    duration,
    held_bytes,
    megabytes,
    race,
    times,
)

SMALL = {
    "vocab_size": 20_000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
}


def smollm2() -> nn.Module:
    return AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=4)


def small(kind: str, **settings: int) -> nn.Module:
    return AutoModel.from_config(AutoConfig.for_model(kind, **SMALL, **settings))


def documents(count: int, length: int) -> Batch:
    positions = torch.arange(length).repeat(count)[None]
    return {"input_ids": tokens(1, count * length), "position_ids": positions, "use_cache": False}


GEMMA2 = partial(small, "gemma2", sliding_window=1024)
GPT_OSS = partial(small, "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
WORK: dict[str, tuple[Callable[[], nn.Module], tuple[int, int], str, Target | None]] = {
    "4 layers of SmolLM2-135M, 32 packed documents of 128": (smollm2, (32, 128), "sdpa", None),
    "a small Gemma 2, 2,048 tokens": (GEMMA2, (1, 2048), "eager", at_most(0.5)),
    "a small gpt-oss, 2,048 tokens": (GPT_OSS, (1, 2048), "eager", at_most(0.5)),
}


def step(model: nn.Module, batch: Batch) -> None:
    loss_of(model, batch).backward()
    model.zero_grad()


def run(report: Report) -> None:
    keepbit.transformers.register()
    table = report.table(
        'A step with `attn_implementation="keepbit"`',
        ["model and batch", "peer", "keepbit", "peer / keepbit", "keepbit holds", "/ the peer's"],
        "Forward plus backward in float32, with no head and no dropout. The small models are random: one "
        "layer with a window and one without, 256 wide, with 8 heads of 64 in 2 groups.",
    )
    for label in filter(table.wants, WORK):
        load, shape, peer, held_target = WORK[label]
        torch.manual_seed(0)
        stock, batch = load().float().train(), documents(*shape)
        sides = {"keepbit": twin(stock), peer: stock}
        for name, model in sides.items():
            model.set_attn_implementation(name)
        with torch.no_grad():
            check_agreement(label, *(model(**batch)[0] for model in sides.values()), 1e-4)
        result = race({name: partial(step, model, batch) for name, model in sides.items()}, rounds=5)
        held, peer_held = (held_bytes(partial(loss_of, model, batch)) for model in sides.values())
        table.add(
            label,
            f'`"{peer}"`',
            duration(result.seconds("keepbit")),
            times(result.ratio(peer, "keepbit"), at_least(1.5)),
            megabytes(held),
            times(held / peer_held, held_target),
        )
