"""Attention's tasks. Forward and backward have kernels; other derivatives hold the scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from keepbit import _formulas
from keepbit._contract.attention import ATTENTION, ATTENTION_BACKWARD, AttentionOptions
from keepbit._contract.kernel import Kernel
from keepbit._contract.masks import Band
from keepbit.jax._alignment import common_shape, common_splits
from keepbit.jax._launch import launch
from keepbit.jax._mask import Mask, from_words
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run
from keepbit.jax._task import PER_EXAMPLE, Operands, Results, Steps, Task

_BY_HEAD = frozenset({"q", "k", "v", "out", "dy", "dq", "dk", "dv"})


@dataclass(frozen=True)
class _Attention(Task):
    """`q` has a head axis. Any operand may broadcast along a batch axis."""

    scale: float
    band: Band
    mask: Mask
    heads_last: bool  # the caller's arrays are (..., Q, H, D), and are to be read in place

    def options(self, operands: Operands) -> AttentionOptions:
        q, k = operands["q"], operands["k"]
        scores = (*common_shape(operands, q.ndim - 2), q.shape[-2], k.shape[-2])
        return AttentionOptions(scores, self.scale, self.band, 0, self.mask.p, self.mask.box(scores))

    def attend(self, operands: Operands) -> jax.Array:
        options = self.options(operands)
        if "query_start" in operands:
            start = from_words(operands["query_start"])
            options = options._replace(
                query_start=jnp.expand_dims(start, range(start.ndim, len(options.scores)))
            )
        inputs = {
            name: operands[name] for name in ATTENTION.operands if name in operands.keys() - PER_EXAMPLE
        }
        return _formulas.attention(XP, options, self.mask.keep(options.scores, operands), **inputs)["out"]

    def launch(self, kernel: Kernel, operands: Operands, with_dbias: bool = False) -> Operands:
        options = self.options(operands)._replace(with_dbias=with_dbias)
        return launch(kernel, options, operands, _BY_HEAD if self.heads_last else ())

    def split_axes(self, rank: int) -> Sequence[int]:
        return range(rank - 2)

    def moved(self, operands: Operands, steps: Steps) -> Operands:
        return self.mask.moved(operands, steps)


@dataclass(frozen=True)
class Attention(_Attention):
    """Gives the output, and two numbers a query that only the backward kernel reads."""

    def result_types(self, operands: Operands) -> Results:
        q = operands["q"]
        rows = self.options(operands).scores[:-1]
        splits = common_splits(operands, q.ndim - 1)
        # With one query, the split found for that axis is that of the keys in `k`.
        sharding = q.sharding.update(spec=jax.P(*splits[:-1], None if rows[-1] == 1 else splits[-1], None))
        return [
            q.update(shape=(*rows, operands["v"].shape[-1]), sharding=sharding),
            q.update(shape=(*rows, 2), dtype=jnp.dtype(XP.compute_type(q)), sharding=sharding),
        ]

    def never_broadcast(self, operands: Operands) -> set[str]:
        return set()

    def formula(self, operands: Operands) -> Results:
        out = self.attend(operands)
        return [out, jnp.zeros((*out.shape[:-1], 2), XP.compute_type(out))]

    def kernel(self, operands: Operands) -> Results:
        out, stats = self.launch(ATTENTION, operands).values()
        # An empty row's maximum is -inf, which `debug_infs` would report. Backward goes by its sum of 0.
        return [out, jnp.where(stats == -jnp.inf, 0, stats)]

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        task = Tangent(self.scale, self.band, self.mask, self.heads_last, tuple(tangents))
        saved = operands | {"out": results[0], "stats": results[1]}
        return [run(task, saved | {f"d{name}": tangent for name, tangent in tangents.items()})[0], None]


@dataclass(frozen=True)
class _Derivative(_Attention):
    """The formulas start again from `q`, `k` and `v`, so derivatives through `out` are not missed."""

    inputs: tuple[str, ...]  # those that are differentiated

    def attend_at(self, operands: Operands, *inputs: jax.Array) -> jax.Array:
        return self.attend(operands | dict(zip(self.inputs, inputs, strict=True)))

    def never_broadcast(self, operands: Operands) -> set[str]:
        # Each example has gradients of its own, and they have their inputs' shapes.
        return {"q", "k", "v", "out", "stats", "dy", *self.inputs, *(f"d{name}" for name in self.inputs)}


@dataclass(frozen=True)
class Tangent(_Derivative):
    """Forward mode. Under `grad` it is never run, only transposed."""

    def result_types(self, operands: Operands) -> Results:
        return [operands["out"]]

    def formula(self, operands: Operands) -> Results:
        inputs = [operands[name] for name in self.inputs]
        tangents = [operands[f"d{name}"] for name in self.inputs]
        return [jax.jvp(lambda *moved: self.attend_at(operands, *moved), inputs, tangents)[1]]

    def cotangents(self, operands: Operands, cotangent: jax.Array) -> Operands:
        linear = [f"d{name}" for name in self.inputs]
        saved = {name: array for name, array in operands.items() if name not in linear}
        task = Backward(self.scale, self.band, self.mask, self.heads_last, self.inputs)
        return dict(zip(linear, run(task, saved | {"dy": cotangent}), strict=True))


@dataclass(frozen=True)
class Backward(_Derivative):
    def result_types(self, operands: Operands) -> Results:
        return [operands[name] for name in self.inputs]

    def formula(self, operands: Operands) -> Results:
        inputs = [operands[name] for name in self.inputs]
        return jax.vjp(lambda *moved: self.attend_at(operands, *moved), *inputs)[1](operands["dy"])

    def kernel(self, operands: Operands) -> Results:
        gradients = self.launch(ATTENTION_BACKWARD, operands, with_dbias="bias" in self.inputs)
        return [gradients[f"d{name}"] for name in self.inputs]
