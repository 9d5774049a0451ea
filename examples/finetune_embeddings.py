"""Fine-tune all-MiniLM-L6-v2 on text of uneven lengths, as it is and with one line that skips the padding.

The model learns to find a passage of Python's own help from the words that come just before it. It needs
sentence-transformers, and downloads 90 MB.

    python examples/finetune_embeddings.py [--steps 30]
"""

import argparse
import random
import time
from pydoc_data.topics import topics

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import keepbit.torch as kb
import keepbit.transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, QUERY_WORDS = 16, 10

Pairs = list[tuple[str, str]]


def pairs() -> Pairs:
    """Each distinct paragraph's first words, and the rest of it."""
    paragraphs = {tuple(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    found = {
        " ".join(words[:QUERY_WORDS]): " ".join(words[QUERY_WORDS:])
        for words in sorted(paragraphs)
        if len(words) >= 2 * QUERY_WORDS
    }
    return random.Random(0).sample(sorted(found.items()), len(found))


def accuracy(model: SentenceTransformer, held_out: Pairs) -> float:
    """How often a query's own passage is the nearest."""
    queries, passages = (model.encode(list(texts)) for texts in zip(*held_out, strict=True))
    nearest = model.similarity(queries, passages).argmax(1)
    return (nearest == torch.arange(len(held_out))).float().mean().item()


def train(model: SentenceTransformer, training: Pairs, steps: int) -> tuple[float, int]:
    """The median seconds a step, and the bytes that the first batch of passages keeps for backward."""
    torch.manual_seed(0)
    chance, seconds = random.Random(0), []
    loss_of = MultipleNegativesRankingLoss(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    held = kb.coverage(model, model.preprocess([passage for _, passage in training[:BATCH]])).saved_bytes
    for _ in range(steps):
        batch = [model.preprocess(list(texts)) for texts in zip(*chance.sample(training, BATCH), strict=True)]
        start = time.perf_counter()
        loss_of(batch, None).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[steps // 2], held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    data = pairs()
    held_out, training = data[:200], data[200:]
    lines = [f"{'':10}{'found before':>14}{'found after':>14}{'a step':>10}{'held':>10}"]
    for name in ("stock", "unpadded"):
        model = SentenceTransformer(MODEL, device="cpu")
        if name == "unpadded":
            keepbit.transformers.patch(model, unpad=True)  # The only change.
        before = accuracy(model, held_out)
        seconds, held = train(model, training, steps)
        after = accuracy(model, held_out)
        lines.append(f"{name:10}{before:14.1%}{after:14.1%}{seconds:8.2f} s{held / 1e6:7.0f} MB")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
