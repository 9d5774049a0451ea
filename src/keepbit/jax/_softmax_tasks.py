"""Masked softmax's tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keepbit import _formulas
from keepbit._contract.masks import Band
from keepbit._contract.softmax import SOFTMAX, SOFTMAX_BACKWARD, SoftmaxOptions
from keepbit._formulas.softmax import times
from keepbit.jax._launch import launch
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run, spread
from keepbit.jax._task import WHERE_BITS, Operands, Results, Task
from keepbit.jax._visibility import with_where_unpacked


@dataclass(frozen=True)
class _AlongRows(Task):
    options: SoftmaxOptions  # but with `axis` counted from the end

    def options_for(self, operands: Operands) -> SoftmaxOptions:
        where_shape = self.options.where_shape if WHERE_BITS in operands else None
        return self.options._replace(axis=operands["x"].ndim + self.options.axis, where_shape=where_shape)

    def result_types(self, operands: Operands) -> Results:
        return [operands["x"]]

    def split_axes(self, rank: int) -> Sequence[int]:
        # A band counts queries from the first in hand, so they stay together too.
        banded = any(side is not None for side in self.options.band)
        return (
            range(rank - 2) if banded else [axis for axis in range(rank) if axis != rank + self.options.axis]
        )


@dataclass(frozen=True)
class Softmax(_AlongRows):
    def unpacked(self, operands: Operands) -> Operands:
        return with_where_unpacked(operands, self.options.where_shape)

    def formula(self, operands: Operands) -> Results:
        operands = self.unpacked(operands)
        return [_formulas.softmax(XP, self.options_for(operands), **operands)]

    def kernel(self, operands: Operands) -> Results:
        return [launch(SOFTMAX, self.options_for(operands), operands)["out"]]

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        y = results[0]
        options = self.options._replace(band=Band(), where_shape=None)
        if "bias" not in tangents:
            return run(Jacobian(options), {"x": tangents["x"], "y": y})
        compute = XP.compute_type(y)
        logits = spread(tangents["bias"].astype(compute), y)
        if "x" in tangents:
            logits += times(XP, tangents["x"].astype(compute), options.scale)
        (dy,) = run(Jacobian(options._replace(scale=1.0)), {"x": logits, "y": y.astype(compute)})
        return [dy.astype(y.dtype)]


@dataclass(frozen=True)
class Jacobian(_AlongRows):
    """Multiplies `x` by the Jacobian of the softmax that gave `y`, or by its transpose."""

    transposed: bool = False

    def formula(self, operands: Operands) -> Results:
        multiply = _formulas.softmax_backward if self.transposed else _formulas.softmax_tangent
        return [multiply(XP, self.options_for(operands), operands["x"], operands["y"])]

    def kernel(self, operands: Operands) -> Results:
        if self.options.log and not self.transposed:  # only the plain form's Jacobian is symmetric
            return self.formula(operands)
        named = {"dy": operands["x"], "y": operands["y"]}
        return [launch(SOFTMAX_BACKWARD, self.options_for(operands), named)["out"]]

    def never_broadcast(self, operands: Operands) -> set[str]:
        return {"x", "y"}

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        transpose = replace(self, transposed=not self.transposed)
        return {"x": run(transpose, {"x": cotangents[0], "y": operands["y"]})[0]}
