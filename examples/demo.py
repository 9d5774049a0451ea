"""Trains one small character-level transformer three ways, and compares them.

    python examples/demo.py [--steps N]

The text is Python's own documentation, so there is nothing to download. The three models start from the
same weights and see the same batches. They differ only in the operators of part 1.
"""

import argparse
import math
import random
import statistics
import textwrap
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import keepbit.torch as kb

P = 0.1  # The chance to drop, everywhere.
CONTEXT, WIDTH, HEADS, LAYERS = 128, 64, 4, 2
BATCH, LEARNING_RATE, STEPS = 16, 0.01, 500
ALPHABET = 128  # ASCII
PADDING = 0


# 1. The operators. q, k and v are (batch, heads, length, depth). `real` is (batch, 1, 1, length), and is
# False where a short paragraph was padded.


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, real: Tensor, training: bool) -> Tensor:
    """With any dropout, PyTorch's CPU attention holds every score, and a float32 mask as large."""
    causal = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, real & causal, dropout_p=P if training else 0.0)


def stepwise_attention(q: Tensor, k: Tensor, v: Tensor, real: Tensor, training: bool) -> Tensor:
    """One pass scales, masks and normalises the scores. Dropout then saves one bit for each."""
    weights = kb.masked_softmax(q @ k.mT, real, causal=True, scale=1 / math.sqrt(q.shape[-1]))
    return kb.dropout(weights, P, training) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, real: Tensor, training: bool) -> Tensor:
    """The same result, tile by tile. No score is saved, and backward makes the mask again from its seed."""
    return kb.attention(q, k, v, real, causal=True, dropout_p=P, training=training)


def pytorch_dropout_add(x: Tensor, residual: Tensor, p: float, training: bool) -> Tensor:
    return residual + F.dropout(x, p, training)


class Operators(NamedTuple):
    attention: Callable[..., Tensor]
    dropout_add: Callable[..., Tensor]


OPERATORS = {
    "PyTorch": Operators(pytorch_attention, pytorch_dropout_add),
    "keepbit, step by step": Operators(stepwise_attention, kb.dropout_add),
    "keepbit, fused": Operators(fused_attention, kb.dropout_add),
}


# 2. The model: an ordinary pre-norm transformer.


class Block(nn.Module):
    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators = operators
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        attention, dropout_add = self.operators
        q, k, v = (part.transpose(1, 2) for part in self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2))
        heads = attention(q, k, v, real, self.training).transpose(1, 2).flatten(2)
        x = dropout_add(self.from_heads(heads), x, P, self.training)
        return dropout_add(self.mlp(x), x, P, self.training)


class Transformer(nn.Module):
    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.letters = nn.Embedding(ALPHABET, WIDTH)
        # Waves of many lengths make "the letter before" easy to learn in a short run.
        angles = torch.arange(CONTEXT)[:, None] * torch.logspace(0.3, -1.7, WIDTH // 2)
        self.positions = nn.Parameter(2 * torch.cat([angles.sin(), angles.cos()], dim=1))
        self.blocks = nn.ModuleList(Block(operators) for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET))

    def forward(self, text: Tensor) -> Tensor:
        """The loss, in nats a letter, of predicting each letter of `text` from those before it."""
        seen, following = text[:, :-1], text[:, 1:]
        real = (seen != PADDING)[:, None, None, :]
        x = self.letters(seen) + self.positions
        for block in self.blocks:
            x = block(x, real)
        return F.cross_entropy(self.predict(x).flatten(0, 1), following.flatten(), ignore_index=PADDING)


# 3. The text, and the baseline to beat.


def load_text() -> tuple[Tensor, Tensor]:
    """Training and held-out text: a padded row for each paragraph, or for each piece of a long one."""
    paragraphs = {
        " ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")
    }
    # The set drops repeats, which would leak into the held-out text. Headings and tables go too.
    prose = sorted(text for text in paragraphs if len(text) >= 40 and "---" not in text and "===" not in text)
    random.Random(0).shuffle(prose)

    def encode(paragraphs: list[str]) -> Tensor:
        pieces = [piece for paragraph in paragraphs for piece in textwrap.wrap(paragraph, CONTEXT)]
        rows = [f"\n{piece}".ljust(1 + CONTEXT, chr(PADDING)) for piece in pieces]
        return torch.tensor([list(row.encode("ascii", "replace")) for row in rows])

    held_out = len(prose) // 20
    return encode(prose[held_out:]), encode(prose[:held_out])


def letter_pair_loss(training: Tensor, held_out: Tensor) -> float:
    """The loss of predicting each letter from the one before alone, by counting pairs."""
    pairs = (ALPHABET * training[:, :-1] + training[:, 1:])[training[:, 1:] != PADDING]
    counts = pairs.bincount(minlength=ALPHABET**2).view(ALPHABET, ALPHABET) + 0.01
    logits = counts.log()[held_out[:, :-1].flatten()]
    return F.cross_entropy(logits, held_out[:, 1:].flatten(), ignore_index=PADDING).item()


# 4. Training and measuring.


class Learner:
    def __init__(self, operators: Operators, steps: int) -> None:
        torch.manual_seed(0)
        self.model = Transformer(operators)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / 30, 1, 3 * (1 - step / steps))
        )
        self.step_seconds: list[float] = []

    def step(self, batch: Tensor) -> float:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.step_seconds.append(time.perf_counter() - start)
        return loss.item()

    def saved_bytes(self, batch: Tensor) -> int:
        """The memory that one training forward pass keeps for backward."""
        storages = {}

        def record(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self.model.train()(batch)
        return sum(storage.nbytes() for storage in storages.values())

    @torch.no_grad()
    def held_out_loss(self, held_out: Tensor) -> float:
        return self.model.eval()(held_out).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer with and without keepbit.")
    parser.add_argument("--steps", type=int, default=STEPS, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}; it must be 1 or more")

    training, held_out = load_text()
    learners = {name: Learner(operators, steps) for name, operators in OPERATORS.items()}
    print(
        f"Training on {training[:, 1:].count_nonzero():,} letters of Python's documentation, at dropout {P}."
    )
    print("keepbit compiles its kernels in the first step, and caches them for later runs.", flush=True)

    progress = trange(steps, unit="step", mininterval=1)
    for step in progress:
        batch = training[random.Random(step).sample(range(len(training)), BATCH)]
        losses = []
        for learner in learners.values():  # In turns, so that a busy machine slows all three alike.
            torch.manual_seed(step)  # keepbit draws its seeds here, so its two forms get the same masks.
            losses.append(learner.step(batch))
        progress.set_postfix_str("loss " + " | ".join(f"{loss:.2f}" for loss in losses), refresh=False)

    print(f"\n{'':22}{'held-out loss':>14}{'time a step':>14}{'saved for backward':>21}")
    print(f"{'letter pairs':22}{letter_pair_loss(training, held_out):14.3f}")
    for name, learner in learners.items():
        milliseconds = 1e3 * statistics.median(learner.step_seconds)
        megabytes = learner.saved_bytes(batch) / 1e6
        print(f"{name:22}{learner.held_out_loss(held_out):14.3f}{milliseconds:11.1f} ms{megabytes:18.1f} MB")
    print("\nThe loss is in nats a letter; lower is better. keepbit's masks are not PyTorch's, so the losses")
    print("differ by chance. Its own two forms share their masks, and differ only by rounding.")


if __name__ == "__main__":
    main()
