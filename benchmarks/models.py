"""A whole training step: patched and stock, beside the model with its dropout off."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    DebertaV2Config,
)

import keepbit.torch as kb

from ._small_models import NanoGPT, relu_mlp
from ._training import (
    COLUMNS,
    Batch,
    loss_of,
    memory_cells,
    padded_text,
    sides_of,
    text_to_predict,
    time_cells,
    tokens,
    twin,
)
from .architectures import small_model
from .harness import Report, at_most, held_bytes, megabytes, times

MINILM = partial(AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2")
MPNET = partial(AutoModel.from_pretrained, "sentence-transformers/all-mpnet-base-v2")
DISTILGPT2 = partial(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
T5 = partial(AutoModelForSeq2SeqLM.from_pretrained, "google-t5/t5-small")
# Whisper ships with its dropout at 0.
WHISPER = partial(
    AutoModelForSpeechSeq2Seq.from_pretrained, "openai/whisper-tiny", dropout=0.1, attention_dropout=0.1
)


NARROW_MLP, FEW_ROWS = partial(relu_mlp, 512), lambda: {"input": torch.randn(256, 512)}
MLP, ROWS = partial(relu_mlp, 1024), lambda: {"input": torch.randn(2048, 1024)}
LAYER, SEQUENCES = (
    partial(nn.TransformerEncoderLayer, 256, 4, batch_first=True),
    lambda: {"src": torch.randn(16, 128, 256)},
)


def deberta() -> nn.Module:
    """Random, with half the layers of deberta-v3-xsmall."""
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1536}
    positions = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    return AutoModel.from_config(DebertaV2Config(vocab_size=20_000, **sizes, **positions))


def small(kind: str, **settings: Any) -> Callable[[], nn.Module]:
    """Random, with two layers of width 128. Its own vocabulary would take most of a step."""
    return partial(small_model, kind, vocab_size=20_000, bos_token_id=1, eos_token_id=2, **settings)


def small_batch() -> Batch:
    return {"input_ids": tokens(4, 128)}


def letters() -> Batch:
    return {"input_ids": torch.randint(65, (2, 512))}


def text_to_translate(rows: int, length: int, decoded: int) -> Batch:
    return {"input_ids": tokens(rows, length), "labels": tokens(rows, decoded), "use_cache": False}


def speech(decoded: int) -> Batch:
    return {"input_features": torch.randn(1, 80, 3000), "labels": tokens(1, decoded), "use_cache": False}


class Work(NamedTuple):
    label: str
    load: Callable[..., Any]
    batch: Callable[[], Batch]
    rounds: int  # fewer for a long step, to bound the suite's time
    time_limit: float | None = None
    held_limit: float | None = None


GPT_NEO = small("gpt_neo", attention_types=[[["global", "local"], 1]])
WORK = [
    Work("all-MiniLM-L6-v2, 4 x 512, padded", MINILM, partial(padded_text, 4, 512), 7, 1.08, 1.05),
    Work("distilgpt2, 1 x 1024", DISTILGPT2, partial(text_to_predict, 1, 1024), 5, 1.08, 1.05),
    Work("t5-small, 2 x 384, and 96 to decode", T5, partial(text_to_translate, 2, 384, 96), 9, 1.08, 1.05),
    Work("whisper-tiny at p=0.1, 30 s, and 32 to decode", WHISPER, partial(speech, 32), 7, 1.08, 1.05),
    Work("all-mpnet-base-v2, 2 x 256, padded", MPNET, partial(padded_text, 2, 256), 7, 1.1, 1.05),
    Work("DeBERTa-v2, 2 x 384, padded", deberta, partial(padded_text, 2, 384), 7, 1.1, 1.05),
    Work("nanoGPT with its attention written out, 2 x 512", NanoGPT, letters, 7, 1.1, 1.05),
    Work("a ReLU MLP of width 1,024, 2,048 rows", MLP, ROWS, 15, 1.15, 1.05),
    Work("a ReLU MLP of width 512, 256 rows", NARROW_MLP, FEW_ROWS, 31, 1.12, 1.05),
    Work("a small BLOOM, 4 x 128", small("bloom"), small_batch, 31, 1.08, 1.05),
    Work("a small XLNet, 4 x 128", small("xlnet"), small_batch, 31, 1.08, 1.05),
    Work("a small GPT-Neo, 4 x 128", GPT_NEO, small_batch, 31, 1.08, 1.05),
    Work("`nn.TransformerEncoderLayer(256, 4)`, 16 x 128", LAYER, SEQUENCES, 15, 1.15, 1.05),
    Work("all-MiniLM-L6-v2, 16 x 128, padded", MINILM, partial(padded_text, 16, 128), 3),
    Work("distilgpt2, 16 x 128", DISTILGPT2, partial(text_to_predict, 16, 128), 1),
    Work("t5-small, 16 x 128, and 32 to decode", T5, partial(text_to_translate, 16, 128, 32), 1),
]
COMPILED = {
    "the ReLU MLP": (MLP, ROWS),
    "the encoder layer": (LAYER, SEQUENCES),
    "two layers of the nanoGPT": (partial(NanoGPT, depth=2), letters),
}


def steps(report: Report) -> None:
    table = report.table(
        "A training step",
        ["model and batch", *COLUMNS],
        "Forward, backward and AdamW in float32. The yardstick is the stock model with its dropout off, and "
        "each ratio is to it.",
    )
    for work in WORK:
        if not table.wants(work.label):
            continue
        torch.manual_seed(0)
        stock, batch = work.load().float(), work.batch()
        sides = sides_of(twin(stock).eval(), stock, batch)
        table.add(
            work.label,
            *time_cells(sides, batch, work.rounds, work.time_limit and at_most(work.time_limit)),
            *memory_cells(sides, batch, work.held_limit and at_most(work.held_limit)),
        )


def compiled(report: Report) -> None:
    table = report.table("Held under `torch.compile`", ["model", *COLUMNS[3:]], "Every side is compiled.")
    for label in filter(table.wants, COMPILED):
        load, make_batch = COMPILED[label]
        stock, batch = load(), make_batch()
        sides = sides_of(twin(stock).eval(), stock, batch)
        table.add(
            label,
            *memory_cells({name: torch.compile(each) for name, each in sides.items()}, batch, at_most(1.05)),
        )


def fused(report: Report) -> None:
    table = report.table("Moving attention to keepbit", ["model", "held", "/ with attention written out"])
    if table.wants(label := "the nanoGPT, patched, with `keepbit.torch.attention`"):
        model = kb.patch(NanoGPT())
        before = held_bytes(partial(loss_of, model, letters()))
        after = held_bytes(partial(loss_of, model.fuse(), letters()))
        table.add(label, megabytes(after), times(after / before))


def run(report: Report) -> None:
    steps(report)
    compiled(report)
    fused(report)
