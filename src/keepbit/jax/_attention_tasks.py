"""Attention's tasks. Forward and backward have kernels; other derivatives hold the scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from keepbit._contract.arrays import Shape
from keepbit._contract.attention import ATTENTION, ATTENTION_BACKWARD, NO_STATS, AttentionOptions
from keepbit._contract.kernel import Kernel
from keepbit._contract.masks import Band
from keepbit._formulas.attention import attention
from keepbit.jax._alignment import common_shape, common_splits
from keepbit.jax._launch import launch
from keepbit.jax._mask import Mask, from_words
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run
from keepbit.jax._task import PER_EXAMPLE, WHERE_BITS, Operands, Results, Steps, Task
from keepbit.jax._visibility import with_where_unpacked

_BY_HEAD = frozenset({"q", "k", "v", "out", "dy", "dq", "dk", "dv"})


def _lse_in(results: Operands) -> list[jax.Array]:
    return [results["lse"][..., None]] if "lse" in results else []


@dataclass(frozen=True)
class _Attention(Task):
    """`q` has a head axis. Any operand may broadcast along a batch axis.

    `lse` and its gradient keep a last axis of 1, so that they have the rank of the rest.
    """

    scale: float
    softcap: float | None
    band: Band
    where_shape: Shape | None
    mask: Mask
    with_lse: bool
    heads_last: bool  # the caller's arrays are (..., Q, H, D), and are to be read in place

    def options(self, operands: Operands) -> AttentionOptions:
        q, k = operands["q"], operands["k"]
        scores = (*common_shape(operands, q.ndim - 2), q.shape[-2], k.shape[-2])
        return AttentionOptions(
            scores,
            self.scale,
            self.band,
            query_start=0,
            p=self.mask.p,
            box=self.mask.box(scores),
            softcap=self.softcap,
            where_shape=self.where_shape if WHERE_BITS in operands else None,
            with_lse=self.with_lse,
        )

    def attend(self, operands: Operands) -> Operands:
        """The results by name, by the formula."""
        operands = self.unpacked(operands)
        options = self.options(operands)
        if "query_start" in operands:
            start = from_words(operands["query_start"])
            options = options._replace(
                query_start=jnp.expand_dims(start, range(start.ndim, len(options.scores)))
            )
        inputs = {
            name: operands[name] for name in ATTENTION.operands if name in operands.keys() - PER_EXAMPLE
        }
        keep = self.mask.keep(options.scores, operands)
        return attention(XP, options, keep, **inputs)

    def launch(self, kernel: Kernel, operands: Operands, **wanted: Any) -> Operands:
        options = self.options(operands)._replace(**wanted)
        return launch(kernel, options, operands, _BY_HEAD if self.heads_last else ())

    def unpacked(self, operands: Operands) -> Operands:
        return with_where_unpacked(operands, self.where_shape)

    def lse_types(self, stats: Any) -> Results:
        return [stats.update(shape=(*stats.shape[:-1], 1))] if self.with_lse else []

    def split_axes(self, rank: int) -> Sequence[int]:
        return range(rank - 2)

    def moved(self, operands: Operands, steps: Steps) -> Operands:
        return self.mask.moved(operands, steps)


@dataclass(frozen=True)
class Attention(_Attention):
    """Gives the output, two numbers a query that only the backward kernel reads, and perhaps `lse`."""

    def result_types(self, operands: Operands) -> Results:
        q = operands["q"]
        rows = self.options(operands).scores[:-1]
        splits = common_splits(operands, q.ndim - 1)
        # With one query, the split found for that axis is that of the keys in `k`.
        sharding = q.sharding.update(spec=jax.P(*splits[:-1], None if rows[-1] == 1 else splits[-1], None))
        out = q.update(shape=(*rows, operands["v"].shape[-1]), sharding=sharding)
        stats = q.update(shape=(*rows, 2), dtype=jnp.dtype(XP.compute_type(q)), sharding=sharding)
        return [out, stats, *self.lse_types(stats)]

    def never_broadcast(self, operands: Operands) -> set[str]:
        return set()

    def formula(self, operands: Operands) -> Results:
        # Backward may be lowered in a program of its own, and get the kernel, whose logits round otherwise.
        results = self.attend(operands)
        out = results["out"]
        return [
            out,
            jnp.full_like(out, NO_STATS, XP.compute_type(out), (*out.shape[:-1], 2)),
            *_lse_in(results),
        ]

    def kernel(self, operands: Operands) -> Results:
        results = self.launch(ATTENTION, operands)
        # An empty row's maximum is -inf, which `debug_infs` would report. Backward goes by its sum of 0.
        stats = jnp.where(results["stats"] == -jnp.inf, 0, results["stats"])
        return [results["out"], stats, *_lse_in(results)]

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        task = Tangent(**vars(self), inputs=tuple(tangents))
        saved = operands | {"out": results[0], "stats": results[1]}
        dout, *dlse = run(task, saved | {f"d{name}": tangent for name, tangent in tangents.items()})
        return [dout, None, *dlse]


@dataclass(frozen=True)
class _Derivative(_Attention):
    """The formulas start again from `q`, `k` and `v`, so derivatives through `out` are not missed."""

    inputs: tuple[str, ...]  # those that are differentiated

    def attend_at(self, operands: Operands, *inputs: jax.Array) -> list[jax.Array]:
        """The results that have derivatives."""
        results = self.attend(operands | dict(zip(self.inputs, inputs, strict=True)))
        return [results["out"], *_lse_in(results)]

    def never_broadcast(self, operands: Operands) -> set[str]:
        # Each example has gradients of its own, and they have their inputs' shapes.
        moving = {*self.inputs, *(f"d{name}" for name in self.inputs)}
        return {"q", "k", "v", "out", "stats", "dy", "dlse"} | moving


@dataclass(frozen=True)
class Tangent(_Derivative):
    """Forward mode. Under `grad` it is never run, only transposed."""

    def result_types(self, operands: Operands) -> Results:
        return [operands["out"], *self.lse_types(operands["stats"])]

    def formula(self, operands: Operands) -> Results:
        inputs = [operands[name] for name in self.inputs]
        tangents = [operands[f"d{name}"] for name in self.inputs]
        return jax.jvp(lambda *moved: self.attend_at(operands, *moved), inputs, tangents)[1]

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        linear = [f"d{name}" for name in self.inputs]
        saved = {name: array for name, array in operands.items() if name not in linear}
        given = {name: x for name, x in zip(("dy", "dlse"), cotangents, strict=False) if x is not None}
        if "dy" not in given:  # only `lse` was used
            given["dy"] = jnp.zeros_like(operands["out"])
        task = replace(Backward(**vars(self)), with_lse="dlse" in given)
        return dict(zip(linear, run(task, saved | given), strict=True))


@dataclass(frozen=True)
class Backward(_Derivative):
    def result_types(self, operands: Operands) -> Results:
        return [operands[name] for name in self.inputs]

    def formula(self, operands: Operands) -> Results:
        inputs = [operands[name] for name in self.inputs]
        cotangents = [operands[name] for name in ("dy", "dlse") if name in operands]
        return jax.vjp(lambda *moved: self.attend_at(operands, *moved), *inputs)[1](cotangents)

    def kernel(self, operands: Operands) -> Results:
        with_dbias, with_dsinks = "bias" in self.inputs, "sinks" in self.inputs
        gradients = self.launch(ATTENTION_BACKWARD, operands, with_dbias=with_dbias, with_dsinks=with_dsinks)
        if with_dsinks:  # the kernel gives each row's share
            shared = [axis for axis, size in enumerate(operands["sinks"].shape) if size == 1]
            gradients["dsinks"] = gradients["dsinks"].sum(shared, keepdims=True)
        return [gradients[f"d{name}"] for name in self.inputs]
