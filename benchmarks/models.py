"""A whole training step of pretrained models: patched and stock, beside the model with its dropout off."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from ._training import (
    COLUMNS,
    TIME_TARGET,
    Batch,
    memory_cells,
    padded_text,
    sides_of,
    text_to_predict,
    time_cells,
    tokens,
    twin,
)
from .harness import Report, at_most

MINILM = partial(AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2")
DISTILGPT2 = partial(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
T5 = partial(AutoModelForSeq2SeqLM.from_pretrained, "google-t5/t5-small")
# Whisper ships with its dropout at 0.
WHISPER = partial(
    AutoModelForSpeechSeq2Seq.from_pretrained, "openai/whisper-tiny", dropout=0.1, attention_dropout=0.1
)


def text_to_translate(rows: int, length: int, decoded: int) -> Batch:
    return {"input_ids": tokens(rows, length), "labels": tokens(rows, decoded), "use_cache": False}


def speech(decoded: int) -> Batch:
    return {"input_features": torch.randn(1, 80, 3000), "labels": tokens(1, decoded), "use_cache": False}


class Work(NamedTuple):
    label: str
    load: Callable[..., Any]
    batch: Callable[[], Batch]
    rounds: int  # fewer for a long step, to bound the suite's time
    saved_limit: float | None  # None sets no targets


WORK = [
    Work("all-MiniLM-L6-v2, 4 x 512, padded", MINILM, partial(padded_text, 4, 512), 7, 1.05),
    Work("distilgpt2, 1 x 1024", DISTILGPT2, partial(text_to_predict, 1, 1024), 7, 1.05),
    Work("t5-small, 2 x 384, and 96 to decode", T5, partial(text_to_translate, 2, 384, 96), 15, 1.15),
    Work("whisper-tiny at p=0.1, 30 s, and 32 to decode", WHISPER, partial(speech, 32), 11, 1.05),
    Work("all-MiniLM-L6-v2, 16 x 128, padded", MINILM, partial(padded_text, 16, 128), 3, None),
    Work("distilgpt2, 16 x 128", DISTILGPT2, partial(text_to_predict, 16, 128), 1, None),
    Work("t5-small, 16 x 128, and 32 to decode", T5, partial(text_to_translate, 16, 128, 32), 1, None),
]


def run(report: Report) -> None:
    table = report.table(
        "A training step",
        ["model and batch", *COLUMNS],
        "Forward, backward and AdamW in float32. The yardstick is the stock model with its dropout off, and "
        "each ratio is to it. Saved means kept for backward, without the parameters.",
    )
    for work in WORK:
        if not table.wants(work.label):
            continue
        torch.manual_seed(0)
        stock, batch = work.load(dtype=torch.float32), work.batch()
        sides = sides_of(twin(stock).eval(), stock, batch)
        limit = work.saved_limit
        table.add(
            work.label,
            *time_cells(sides, batch, work.rounds, TIME_TARGET if limit else None),
            *memory_cells(sides, batch, at_most(limit) if limit else None),
        )
