"""Dropout's tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from keepbit import _formulas
from keepbit._contract.arrays import Shape, compute_type
from keepbit._contract.bitmask import packed_size
from keepbit._contract.dropout import APPLY_MASK, DROPOUT, KEEP_MASK, DropoutOptions, MaskOptions
from keepbit.jax._launch import launch
from keepbit.jax._mask import Mask
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run, spread
from keepbit.jax._task import PER_EXAMPLE, Operands, Results, Steps, Task
from keepbit.jax._visibility import unpack


def _on_other_data(task: Task, operands: Operands, x: jax.Array) -> jax.Array:
    """Apply the same mask to `x`. That is both the derivative of applying it and the transpose."""
    return run(task, {"x": x} | {name: array for name, array in operands.items() if name in PER_EXAMPLE})[0]


def _unfused(addend: jax.Array) -> jax.Array:
    """The same values. A selection keeps a caller's product out of a fused multiply-add; a fence does not."""
    return jnp.where(jnp.isnan(addend), jnp.nan, addend)


@dataclass(frozen=True)
class Dropout(Task):
    """`residual + dropout(x + bias)`, with a mask that is made again wherever it is needed."""

    mask: Mask
    dtype: str

    def result_types(self, operands: Operands) -> Results:
        return [operands["x"].update(dtype=jnp.dtype(self.dtype))]

    def formula(self, operands: Operands) -> Results:
        x, residual, bias = operands["x"], operands.get("residual"), operands.get("bias")
        if residual is not None or bias is not None:
            x, residual, bias = jax.tree.map(_unfused, (x, residual, bias))
        keep = self.mask.keep(x.shape, operands)
        return [_formulas.dropout_add(XP, x, residual, bias, keep, self.mask.p)]

    def kernel(self, operands: Operands) -> Results:
        options = DropoutOptions(self.mask.box(operands["x"].shape), self.mask.p)
        return [launch(DROPOUT, options, operands)["out"]]

    def split_axes(self, rank: int) -> Sequence[int]:
        return range(rank)

    def moved(self, operands: Operands, steps: Steps) -> Operands:
        return self.mask.moved(operands, steps)

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        y = results[0]
        # In the compute type, so that the sum for a broadcast operand's gradient is too.
        dtype = self.dtype if tangents.keys() == {"x"} else compute_type(self.dtype)
        wide = {name: spread(tangent.astype(dtype), y) for name, tangent in tangents.items()}
        terms = [wide.pop("residual")] if "residual" in wide else []
        if wide:
            first, *others = wide.values()
            terms.append(_on_other_data(Dropout(self.mask, dtype), operands, sum(others, first)))
        return [sum(terms[1:], terms[0]).astype(y.dtype)]

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        (cotangent,) = cotangents
        data = {name: array for name, array in operands.items() if name not in PER_EXAMPLE}
        if data.keys() == {"x"}:
            return {"x": _on_other_data(self, operands, cotangent)}
        # `tangents` never gives this form, but `jax.linear_transpose` can. Its transpose is its gradient.
        zeros = {
            name: ad.zeros_like_aval(array.aval) if ad.is_undefined_primal(array) else array
            for name, array in data.items()
        }
        return jax.vjp(lambda moved: run(self, operands | moved)[0], zeros)[1](cotangent)[0]


@dataclass(frozen=True)
class ApplyBits(Task):
    """Dropout with a packed mask of `shape`."""

    shape: Shape
    p: float

    def result_types(self, operands: Operands) -> Results:
        return [operands["x"]]

    def formula(self, operands: Operands) -> Results:
        keep = unpack(operands["bits"], self.shape, operands["x"].ndim)
        return [_formulas.apply_mask(XP, operands["x"], keep, self.p)]

    def kernel(self, operands: Operands) -> Results:
        options = MaskOptions(operands["bits"].shape[:-1] + self.shape, self.p)
        return [launch(APPLY_MASK, options, operands)["out"]]

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        return [_on_other_data(self, operands, tangents["x"])]

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        return {"x": _on_other_data(self, operands, cotangents[0])}


@dataclass(frozen=True)
class KeepBits(Task):
    """The packed box of `shape`."""

    mask: Mask
    shape: Shape

    def result_types(self, operands: Operands) -> Results:
        seed = operands["seed"]
        return [seed.update(shape=(*seed.shape[:-1], packed_size(self.shape)), dtype=jnp.dtype("uint8"))]

    def formula(self, operands: Operands) -> Results:
        examples = operands["seed"].shape[:-1]
        keep = self.mask.keep(self.shape, operands)
        keep = jnp.ones(examples + self.shape, bool) if keep is None else keep
        return [jnp.packbits(keep.reshape(*examples, math.prod(self.shape)), axis=-1, bitorder="little")]

    def kernel(self, operands: Operands) -> Results:
        if 0 in self.shape:
            return self.formula(operands)
        bits = launch(KEEP_MASK, DropoutOptions(self.mask.box(self.shape), self.mask.p), operands)["bits"]
        return [bits.reshape(*operands["seed"].shape[:-1], -1)]
