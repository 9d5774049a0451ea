"""keepbit.jax's operators beside JAX's own, under `jit`."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch

import keepbit.jax as kb

from ._peers import jitted
from .dropout import P, check_drops, jax_dropout, nonzero
from .harness import Report, at_least, check_agreement, duration, race, times


def as_tensor(array: jax.Array) -> torch.Tensor:
    return torch.from_numpy(np.array(array))


def keepbit_dropout(key: jax.Array, x: jax.Array) -> jax.Array:
    return kb.dropout(x, P, seed=key)


def run(report: Report) -> None:
    table = report.table(
        "JAX operators",
        ["work", "keepbit", "keepbit / floor", "JAX / keepbit"],
        "float32 under `jit`. JAX is `jax.random.bernoulli` with `where`, `jax.nn.softmax(where=)` under a "
        "padding mask, or `jax.nn.dot_product_attention`, which has no dropout. The floor is `x * s`.",
    )

    def add(label: str, contenders: dict, x: torch.Tensor | None, target: float | None) -> None:
        floor = {} if x is None else {"floor": jitted(lambda x: x * 1.1, x)}
        result = race(contenders | floor)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor")) if floor else None,
            times(result.ratio("JAX", "keepbit"), None if target is None else at_least(target)),
        )

    for label, size, target in [("dropout, 64K, p=0.1", 2**16, None), ("dropout, 4M, p=0.1", 2**22, 10)]:
        if table.wants(label):
            x, key = nonzero(size), jax.random.key(0)
            contenders = {"keepbit": jitted(keepbit_dropout, key, x), "JAX": jitted(jax_dropout, key, x)}
            for name, contender in contenders.items():
                check_drops(name, as_tensor(contender()), x)
            add(label, contenders, x, target)

    if table.wants(label := "masked softmax, (32, 12, 128, 128)"):
        x = torch.randn(32, 12, 128, 128)
        where = torch.arange(128) < torch.randint(96, 129, (32, 1, 1, 1))
        contenders = {
            "keepbit": jitted(kb.masked_softmax, x, where),
            "JAX": jitted(lambda x, where: jax.nn.softmax(x, where=where), x, where),
        }
        check_agreement("keepbit", *(as_tensor(contender()) for contender in contenders.values()))
        add(label, contenders, x, 3)

    if table.wants(label := "attention with its backward, (4, 512, 12, 64), keepbit at p=0.1"):
        arrays = [torch.randn(4, 512, 12, 64) for _ in range(4)]

        def step(attention: Callable, q: jax.Array, k: jax.Array, v: jax.Array, dy: jax.Array) -> jax.Array:
            out, backward = jax.vjp(attention, q, k, v)
            return sum(backward(dy), out)

        def stepping(attention: Callable, **options: object) -> Callable[[], jax.Array]:
            return jitted(partial(step, partial(attention, **options)), *arrays)

        theirs = stepping(jax.nn.dot_product_attention)
        check_agreement("keepbit", as_tensor(stepping(kb.dot_product_attention)()), as_tensor(theirs()))
        ours = stepping(kb.dot_product_attention, dropout_rate=P, dropout_rng=0, broadcast_dropout=False)
        add(label, {"keepbit": ours, "JAX": theirs}, None, None)
