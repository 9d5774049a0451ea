"""A LoRA training step with `lora_dropout`: patched and stock, beside the stock model without it."""

from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from ._training import (
    COLUMNS,
    TIME_TARGET,
    memory_cells,
    padded_text,
    sides_of,
    text_to_predict,
    time_cells,
    twin,
)
from .harness import Report, at_most

# The encoder's own dropout is off on every side, so that the adapters' is all that differs.
WORK = {
    "SmolLM2-135M, 1 x 256": (
        partial(AutoModelForCausalLM.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        partial(text_to_predict, 1, 256),
    ),
    "distilbert, 4 x 128, padded": (
        partial(
            AutoModel.from_pretrained,
            "distilbert/distilbert-base-uncased",
            dropout=0.0,
            attention_dropout=0.0,
        ),
        partial(padded_text, 4, 128),
    ),
}


def without_lora_dropout(model: nn.Module) -> nn.Module:
    """As PEFT builds it at `lora_dropout=0`, but on the same parameters."""
    model = twin(model)
    for module in model.modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = nn.Identity()
    return model.train()


def run(report: Report) -> None:
    table = report.table(
        "A LoRA training step",
        ["model, batch and base type", *COLUMNS],
        "Rank 16 on all linear layers, at `lora_dropout=0.05`: forward, backward and AdamW. The yardstick is "
        "the stock model at `lora_dropout=0`, and each ratio is to it. "
        "A bfloat16 base is not timed, since most CPUs only emulate its products.",
    )
    for name, (load, make_batch) in WORK.items():
        for dtype in (torch.float32, torch.bfloat16):
            if not table.wants(label := f"{name}, {str(dtype).removeprefix('torch.')}"):
                continue
            torch.manual_seed(0)
            config = LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", init_lora_weights=False)
            stock, batch = get_peft_model(load(dtype=dtype), config), make_batch()
            sides = sides_of(without_lora_dropout(stock), stock, batch)
            if dtype == torch.float32:
                cells = [
                    *time_cells(sides, batch, 25, TIME_TARGET),
                    *memory_cells(sides, batch, at_most(1.03)),
                ]
            else:
                cells = [None, None, None, *memory_cells(sides, batch, at_most(1))]
            table.add(label, *cells)
