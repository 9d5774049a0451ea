"""One NNX transformer block, forward plus backward, patched and stock."""

from collections.abc import Callable

import jax
from flax import nnx

import keepbit.flax

from .harness import Report, at_most, check_agreement, duration, megabytes, race, times
from .jax_kernels import as_tensor

BATCH, LENGTH, WIDTH, HEADS, P = 4, 512, 768, 12, 0.1


class Block(nnx.Module):
    def __init__(self, p: float, broadcast_dropout: bool = False) -> None:
        rngs = nnx.Rngs(params=0, dropout=1)
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, dropout_rate=p, broadcast_dropout=broadcast_dropout, decode=False, rngs=rngs
        )
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(p, rngs=rngs)
        self.train()

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


def compile_step(model: Block, x: jax.Array) -> tuple[Callable[[], jax.Array], int]:
    """A call that works out every gradient and returns the input's, and the bytes of its temporaries."""
    structure, weights, rest = nnx.split(model, nnx.Param, ...)

    def loss(x: jax.Array, weights: nnx.State, rest: nnx.State) -> jax.Array:
        return (nnx.merge(structure, weights, rest, copy=True)(x) ** 2).mean()

    step = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights, rest).compile()
    return lambda: jax.block_until_ready(step(x, weights, rest))[0], step.memory_analysis().temp_size_in_bytes


def run(report: Report) -> None:
    table = report.table(
        "An NNX transformer block",
        ["block", "forward plus backward", "/ stock with no dropout", "XLA's temporaries"],
        f"float32 under `jit`: {BATCH} x {LENGTH} tokens, width {WIDTH}, {HEADS} heads. Attention has a "
        "mask for each head, unless the row says that it has Flax's default of one for all.",
    )
    baseline, patched = "stock, p=0", f"patched, p={P}"
    if not table.wants(patched):
        return
    x = jax.random.normal(jax.random.key(0), (BATCH, LENGTH, WIDTH))
    models = {
        baseline: Block(0.0),
        f"stock, p={P}": Block(P),
        f"stock, p={P}, one mask": Block(P, broadcast_dropout=True),
        "patched, p=0": keepbit.flax.patch(Block(0.0)),
        patched: keepbit.flax.patch(Block(P)),
    }
    steps, temporaries = {}, {}
    for name, model in models.items():
        steps[name], temporaries[name] = compile_step(model, x)
    check_agreement("patched", as_tensor(steps["patched, p=0"]()), as_tensor(steps[baseline]()), 1e-4)
    result = race(steps, rounds=7)
    for name in models:
        ratio = times(result.ratio(name, baseline), at_most(1.1) if name == patched else None)
        table.add(name, duration(result.seconds(name)), ratio, megabytes(temporaries[name]))
