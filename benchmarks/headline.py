"""The README's table: training on uneven batches, beside the best that a user could do without keepbit."""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch_geometric.nn import GATConv
from transformers import AutoModel, AutoTokenizer

import keepbit.pyg
import keepbit.torch
import keepbit.transformers

from ._training import twin
from .graphs import with_hubs
from .harness import Report, check_agreement, duration, held_bytes, race, times
from .harness.report import Cell
from .padding import MODELS, MOST_TOKENS, PASSAGES, ROWS, embed, embed_in_groups

SMOLLM2, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
NODES, DEGREE = (10_000, 20_000), 12
ROUNDS = 5
STEPS = ROUNDS + 2  # `race` calls each side twice before it times any
USUAL, COMPILED = "the usual code", "`torch.compile`"

Forward = Callable[[Any], Tensor]


def compare(stock: nn.Module, sides: Mapping[str, Forward], batches: list[Any], count: int) -> list[Cell]:
    """Each call trains on `count` batches. `race` repeats short calls, so those must take all the batches."""
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # All the work, on weights that stay put.

    def train(forward: Forward, stream: Iterator[Any]) -> None:
        for batch in islice(stream, count):
            forward(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    calls = {name: partial(train, forward, cycle(batches)) for name, forward in sides.items()}
    result = race(calls, rounds=ROUNDS)
    best = min(sides.keys() - {"keepbit"}, key=lambda name: result.ratio(name, "keepbit"))
    held, best_held = (held_bytes(partial(sides[name], batches[0])) for name in ("keepbit", best))
    return [
        duration(result.seconds("keepbit") / count),
        times(result.ratio(USUAL, "keepbit")),
        best,
        times(result.ratio(best, "keepbit")),
        times(held / best_held),
    ]


def text_row(name: str, stock: nn.Module) -> list[Cell]:
    tokenizer, chance = AutoTokenizer.from_pretrained(name, padding_side="right"), random.Random(0)
    encode = partial(tokenizer, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
    batches = [dict(encode(chance.sample(PASSAGES, ROWS))) for _ in range(STEPS)]
    stock.get_input_embeddings().requires_grad_(False)  # Or each group would make a whole gradient of them.
    ours = keepbit.transformers.patch(twin(stock), unpad=True)
    with torch.no_grad():
        sample = {key: value[:4] for key, value in batches[0].items()}
        check_agreement(name, embed(ours.eval(), sample), embed(stock.eval(), sample), 1e-4)
    sides = {"keepbit": partial(embed, ours.train()), USUAL: partial(embed, stock.train())}
    sides |= {f"{n} groups by length": partial(embed_in_groups, stock, count=n) for n in (4, 8)}
    sides["one text at a time"] = partial(embed_in_groups, stock, count=ROWS)
    return compare(stock, sides, batches, 1)


def minilm() -> list[Cell]:
    return text_row(MODELS["MiniLM"], AutoModel.from_pretrained(MODELS["MiniLM"]))


def smollm2(lora: bool) -> list[Cell]:
    model = AutoModel.from_pretrained(SMOLLM2, num_hidden_layers=LAYERS, use_cache=False, dtype=torch.float32)
    adapters = LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", init_lora_weights=False)
    return text_row(SMOLLM2, get_peft_model(model, adapters) if lora else model)


def layer_row(stock: nn.Module, ours: nn.Module, batches: list[tuple], dynamic: bool) -> list[Cell]:
    with torch.no_grad():
        check_agreement("the patched model", ours.eval()(*batches[0]), stock.eval()(*batches[0]))
    compiled = torch.compile(twin(stock.train()), dynamic=dynamic)
    models = {"keepbit": ours.train(), USUAL: stock, COMPILED: compiled}
    sides = {name: lambda batch, model=model: model(*batch) for name, model in models.items()}
    return compare(stock, sides, batches, len(batches))


def graph_layer() -> list[Cell]:
    stock, sizes = GATConv(128, 32, heads=4, dropout=0.6), random.Random(0).sample(range(*NODES), 3)
    graphs = [(torch.randn(nodes, 128), with_hubs(nodes, DEGREE * nodes)) for nodes in sizes]
    return layer_row(stock, keepbit.pyg.patch(twin(stock)), graphs, dynamic=True)


def small_mlp() -> list[Cell]:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1))]
    stock = nn.Sequential(*hidden, nn.Linear(64, 64))
    return layer_row(stock, keepbit.torch.patch(twin(stock)), [(torch.randn(32, 64),)], dynamic=False)


WORK = {
    "MiniLM, a text encoder": minilm,
    f"{LAYERS} layers of SmolLM2 with LoRA": partial(smollm2, lora=True),
    "the same with no LoRA or dropout": partial(smollm2, lora=False),
    "a graph attention layer": graph_layer,
    "a small MLP": small_mlp,
}


def run(report: Report) -> None:
    table = report.table(
        "Training steps on uneven batches",
        [
            "a training step of",
            "time with keepbit",
            "speed-up",
            "the best without keepbit",
            "speed-up over that",
            "memory against that",
        ],
        f"Forward, backward and AdamW. Each text batch is {ROWS} random passages of Python's help, of up to "
        f"{MOST_TOKENS} tokens, and keepbit is `patch(model, unpad=True)`. The usual code pads the batch and "
        'uses `"sdpa"`; it is also tried with the batch sorted by length and cut into 4 or 8 groups, and '
        "with one text at a time, which needs no padding. Token embeddings are frozen. SmolLM2-135M is cut "
        f"to {LAYERS} layers and has no head, and LoRA has rank 16 and `lora_dropout=0.05`.\n\n"
        "The graph layer is `GATConv` at p=0.6, on three random graphs in turn, "
        f"with {NODES[0]:,} to {NODES[1]:,} nodes and {DEGREE} edges per node. The MLP has three hidden "
        "layers of width 64, and a batch of 32. Those two are also tried under `torch.compile`.",
    )
    for label in filter(table.wants, WORK):
        torch.manual_seed(0)
        table.add(label, *WORK[label]())
