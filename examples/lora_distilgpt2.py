"""Fine-tune distilgpt2 with LoRA on Python's own help, with no dropped copies kept for backward.

It needs transformers and peft, and downloads 350 MB.

    python examples/lora_distilgpt2.py [--steps 30]
"""

import argparse
from collections import Counter
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import keepbit.torch as kb

MODEL = "distilbert/distilgpt2"
LENGTH = 128
BATCH = 2
HELD_OUT = 16


def split_text() -> tuple[Tensor, Tensor]:
    """Rows of tokens to train on, and others to hold out. Topics repeat paragraphs, so each counts once."""
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for text in topics.values() for part in text.split("\n\n")
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0]
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


@torch.no_grad()
def perplexity(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    losses = [model(batch, labels=batch).loss for batch in rows.split(BATCH)]
    return torch.stack(losses).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    training, held_out = split_text()
    config = LoraConfig(
        r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", fan_in_fan_out=True
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)
    kb.patch(model)  # After the adapters are in.

    sites = Counter((site.op, site.served_by) for site in kb.coverage(model, training[:1]))
    for (op, served_by), count in sites.items():
        print(f"{count:3} sites of {op}, served by {served_by}")

    print(f"Held-out perplexity before: {perplexity(model, held_out):.1f}")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    model.train()
    for _ in range(steps):
        batch = training[torch.randint(len(training), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"Held-out perplexity after {steps} steps: {perplexity(model, held_out):.1f}")


if __name__ == "__main__":
    main()
