"""`keepbit.transformers.patch(model, unpad=True)` on real text, with a new batch at each step."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pydoc_data.topics import topics
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import keepbit.transformers as kt

from ._training import Batch, twin
from .harness import Report, at_most, check_agreement, duration, held_bytes, megabytes, race, times

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "roberta-base": "FacebookAI/roberta-base",
    "all-mpnet-base-v2": "sentence-transformers/all-mpnet-base-v2",
}
TRAINING_TARGETS = {"MiniLM": (0.28, 0.22), "roberta-base": (0.36, 0.3), "all-mpnet-base-v2": (0.5, 0.4)}
SERVING_TARGETS = {"MiniLM": 0.42, "roberta-base": 0.42, "all-mpnet-base-v2": 0.6}
ROWS, MOST_TOKENS, REAL_SHARE = 16, 256, 0.38
PARAGRAPHS = sorted(
    {
        " ".join(each.split())
        for topic in topics.values()
        for each in topic.split("\n\n")
        if len(each.split()) >= 10
    }
)
PASSAGES = [" ".join(PARAGRAPHS[at : at + 1 + at % 3]) for at in range(len(PARAGRAPHS))]


def batches(name: str, are_long: bool = True) -> Iterator[Batch]:
    """Random ones, the same for every caller, of which about `REAL_SHARE` is no padding."""
    tokenizer, chance = AutoTokenizer.from_pretrained(MODELS[name]), random.Random(0)
    texts = PASSAGES if are_long else PARAGRAPHS
    encoded = tokenizer(texts, truncation=True, max_length=MOST_TOKENS)["input_ids"]
    while True:
        rows = chance.sample(encoded, ROWS)
        lengths = [len(row) for row in rows]
        is_wanted = (max(lengths) > 0.9 * MOST_TOKENS) == are_long
        if is_wanted and abs(sum(lengths) / ROWS / max(lengths) - REAL_SHARE) < 0.01:
            yield dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))


def embed(model: nn.Module, batch: Batch) -> Tensor:
    mask = batch["attention_mask"].float()
    return (mask[:, None] @ model(**batch).last_hidden_state)[:, 0] / mask.sum(1, keepdim=True)


def embed_in_groups(model: nn.Module, batch: Batch, count: int = 4) -> Tensor:
    lengths = batch["attention_mask"].sum(1)
    groups = lengths.argsort().chunk(count)
    parts = [{name: value[rows, : lengths[rows].max()] for name, value in batch.items()} for rows in groups]
    return torch.cat([embed(model, part) for part in parts])


def load(name: str) -> tuple[nn.Module, nn.Module]:
    stock = AutoModel.from_pretrained(MODELS[name], num_hidden_layers=6 if name == "MiniLM" else 4)
    stock.embeddings.requires_grad_(False)
    unpadded = kt.patch(twin(stock), unpad=True)
    sample = {key: value[:4] for key, value in next(batches(name)).items()}
    with torch.no_grad():
        check_agreement(name, embed(unpadded, sample), embed(stock, sample), 1e-4)
    return unpadded, stock


def on_new_batches(work: Callable[[Batch], object], stream: list[Batch], count: int) -> Callable[[], None]:
    """A call is long enough for `race` to make one a round, so every side meets the same batches in it."""
    remaining = iter(stream)

    def call() -> None:
        for _ in range(count):
            work(next(remaining))

    return call


def training_cells(name: str, unpadded: nn.Module, stock: nn.Module, are_long: bool = True) -> list[Any]:
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # All the work, on weights that stay put.

    def step(forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        forward(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    sides = {"keepbit": partial(embed, unpadded.train()), "stock": partial(embed, stock.train())}
    if name == "MiniLM":
        sides["groups"] = partial(embed_in_groups, stock)
    stream = list(islice(batches(name, are_long), 24))
    steps = {side: on_new_batches(partial(step, forward), stream, 1) for side, forward in sides.items()}
    result = race(steps, rounds=5 if name == "MiniLM" and are_long else 3)
    held, stock_held = (held_bytes(partial(sides[side], stream[0])) for side in ("keepbit", "stock"))
    time_target, held_target = map(at_most, TRAINING_TARGETS[name]) if are_long else (None, None)
    return [
        duration(result.seconds("stock")),
        times(result.ratio("keepbit", "stock"), time_target),
        times(result.ratio("keepbit", "groups"), at_most(0.85)) if "groups" in sides else None,
        megabytes(stock_held),
        times(held / stock_held, held_target),
    ]


@torch.inference_mode()
def serving_cells(name: str, unpadded: nn.Module, stock: nn.Module) -> list[Any]:
    count, rounds = (2, 5) if name == "MiniLM" else (1, 3)
    stream, sides = list(islice(batches(name), 20 * count)), {"keepbit": unpadded, "stock": stock}
    calls = {
        side: on_new_batches(partial(embed, model.eval()), stream, count) for side, model in sides.items()
    }
    result = race(calls, rounds=rounds)
    return [
        duration(result.seconds("stock") / count),
        times(result.ratio("keepbit", "stock"), at_most(SERVING_TARGETS[name])),
    ]


def encoding_cells() -> list[Any]:
    stock = SentenceTransformer(MODELS["MiniLM"], device="cpu")
    sides = {"keepbit": kt.patch(twin(stock), unpad=True), "stock": stock}
    texts = random.Random(0).sample(PARAGRAPHS, 200)
    calls = {side: partial(model.encode, texts, convert_to_tensor=True) for side, model in sides.items()}
    check_agreement("encode", calls["keepbit"](), calls["stock"](), 1e-4)
    result = race(calls, rounds=3)
    return [duration(result.seconds("stock")), times(result.ratio("keepbit", "stock"), at_most(0.75))]


@torch.inference_mode()
def overhead_cells(unpadded: nn.Module, patched: nn.Module, rows: int, length: int) -> list[Any]:
    ids = torch.randint(1000, 20_000, (rows, length))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    sides = {"unpad": unpadded, "without": patched}
    result = race({side: partial(model, **batch) for side, model in sides.items()}, rounds=25)
    return [duration(result.seconds("without")), times(result.ratio("unpad", "without"), at_most(1.03))]


def run(report: Report) -> None:
    training = report.table(
        "A training step without padding",
        ["model", "stock", "time / stock", "/ stock in four groups", "stock holds", "held / stock"],
        f"Forward, backward and AdamW in float32, with frozen embeddings. Each step has a new batch of "
        f"{ROWS} passages of Python's help, padded to about {MOST_TOKENS} tokens, of which about "
        f"{REAL_SHARE:.0%} are real. The groups are of like length. The base models keep 4 of 12 layers.",
    )
    serving = report.table(
        "Serving without padding",
        ["work", "stock", "time / stock"],
        "The same batches, in eval. `encode` sorts its texts by length, so it has less padding to lose.",
    )
    overhead = report.table(
        "With no padding to skip", ["MiniLM in eval", "patched without `unpad`", "with it"]
    )
    for name in MODELS:
        label = f"{ROWS} texts with {name}"
        if training.wants(name) or serving.wants(label):
            sides = load(name)
        if training.wants(name):
            training.add(name, *training_cells(name, *sides))
        if serving.wants(label):
            serving.add(label, *serving_cells(name, *sides))
    if training.wants(label := "MiniLM, on rows of about 150 tokens"):
        training.add(label, *training_cells("MiniLM", *load("MiniLM"), are_long=False))
    if serving.wants(label := "`SentenceTransformer.encode` of 200 paragraphs, with MiniLM"):
        serving.add(label, *encoding_cells())
    for label, shape in {"16 rows of 64 tokens": (16, 64), "one query of 8 tokens": (1, 8)}.items():
        if overhead.wants(label):
            unpadded, stock = load("MiniLM")
            overhead.add(label, *overhead_cells(unpadded, kt.patch(stock), *shape))
