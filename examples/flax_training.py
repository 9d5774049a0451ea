"""Trains a small NNX transformer to reverse sequences, with keepbit's dropout and attention.

Run it with `python examples/flax_training.py`. It needs Flax, and downloads nothing.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import keepbit.flax

SYMBOLS, LENGTH, WIDTH, HEADS, RATE = 16, 12, 64, 4, 0.1


class Reverser(nnx.Module):
    """Plain Flax: nothing here knows of keepbit."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.symbols = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, dropout_rate=RATE, broadcast_dropout=False, decode=False, rngs=rngs
        )
        self.dropout = nnx.Dropout(RATE, rngs=rngs)
        self.classifier = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.symbols(tokens) + self.positions(jnp.arange(LENGTH))
        return self.classifier(x + self.dropout(self.attention(self.norm(x))))


def sequences(step: int | jax.Array) -> jax.Array:
    return jax.random.randint(jax.random.key(step), (64, LENGTH), 0, SYMBOLS)


@nnx.jit
def train_step(model: Reverser, optimizer: nnx.Optimizer, step: int) -> jax.Array:
    tokens = sequences(step)

    def loss_of(model: Reverser) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[:, ::-1]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def accuracy(model: Reverser) -> jax.Array:
    tokens = sequences(0)  # no training step has this number
    return (model(tokens).argmax(-1) == tokens[:, ::-1]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    model = keepbit.flax.patch(Reverser(nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    model.train()
    for step in range(1, steps + 1):
        loss = train_step(model, optimizer, step)
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")

    model.eval()
    print(f"accuracy with keepbit: {accuracy(model):.1%}")
    print(f"accuracy after unpatch: {accuracy(keepbit.flax.unpatch(model)):.1%}")


if __name__ == "__main__":
    main()
