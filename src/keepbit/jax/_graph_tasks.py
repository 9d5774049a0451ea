"""The tasks on graphs. Each is linear in what it is differentiated by, or has a derivative that is."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from keepbit._contract import graph as contract
from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.graph import EdgeOptions, SegmentOptions
from keepbit._contract.kernel import Kernel
from keepbit._formulas import graph as formulas
from keepbit.jax._launch import launch
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import gathered, run
from keepbit.jax._task import Operands, Results, Task


@dataclass(frozen=True)
class _OnGraph(Task):
    """Unlike other tasks' operands, these have their own ranks. Each has all of `vmap`'s axes first."""

    options: Any
    declaration: ClassVar[Kernel]

    @abstractmethod
    def one_example(self, **operands: jax.Array) -> jax.Array:
        """The formula, with no axis of `vmap`'s."""

    def _mapped_axes(self, operands: Operands) -> int:
        return operands["index" if "index" in operands else "sources"].ndim - 1

    def _like_a_result(self, operands: Operands, tangent: jax.Array) -> jax.Array:
        """Its cotangent will be a task's result, and on explicit axes the two must be split alike."""
        return gathered(tangent, self._mapped_axes(operands))

    def never_broadcast(self, operands: Operands) -> set[str]:
        return set(operands)

    def result_types(self, operands: Operands) -> Results:
        axes, first = self._mapped_axes(operands), next(iter(operands.values()))
        infos = {name: ArrayInfo(each.shape[axes:], each.dtype.name) for name, each in operands.items()}
        result = self.declaration.describe(self.options, **infos)["out"]
        # Any edge may lead anywhere, so the result is split only along `vmap`'s axes.
        whole = first.sharding.update(spec=jax.P(*first.sharding.spec[:axes]))
        return [
            first.update(
                shape=first.shape[:axes] + result.shape, dtype=jnp.dtype(result.dtype), sharding=whole
            )
        ]

    def formula(self, operands: Operands) -> Results:
        function: Callable[..., jax.Array] = self.one_example
        for _ in range(self._mapped_axes(operands)):
            function = jax.vmap(function)
        return [function(**operands)]

    def kernel(self, operands: Operands) -> Results:
        if self._mapped_axes(operands) > 0:
            return jax.lax.map(self.kernel, operands)
        return [launch(self.declaration, self.options, operands)["out"]]


@dataclass(frozen=True)
class SegmentSoftmax(_OnGraph):
    options: SegmentOptions
    declaration = contract.SEGMENT_SOFTMAX

    def one_example(self, **operands: jax.Array) -> jax.Array:
        return formulas.segment_softmax(XP, self.options, **operands)

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        dy = self._like_a_result(operands, tangents["x"])
        return run(SegmentJacobian(self.options), {"dy": dy, "y": results[0], "index": operands["index"]})


@dataclass(frozen=True)
class SegmentJacobian(_OnGraph):
    """Multiplies `dy` by the Jacobian of the softmax that gave `y`, which is symmetric."""

    options: SegmentOptions
    declaration = contract.SEGMENT_SOFTMAX_BACKWARD

    def one_example(self, **operands: jax.Array) -> jax.Array:
        return formulas.segment_softmax_backward(XP, self.options, **operands)

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        return {"dy": run(self, operands | {"dy": cotangents[0]})[0]}


@dataclass(frozen=True)
class _AlongEdges(_OnGraph):
    """Linear in each of its two float operands."""

    options: EdgeOptions

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        first, *rest = (
            run(self, operands | {name: self._like_a_result(operands, tangent)})[0]
            for name, tangent in tangents.items()
        )
        return [sum(rest, first)]

    def _to_sources(self, operands: Operands, rows: jax.Array, weights: jax.Array) -> Operands:
        """The cotangent of `values`: the weighted sum of the targets' `rows`, along the edges reversed."""
        count = operands["values"].aval.shape[-3]
        edges = {"sources": operands["targets"], "targets": operands["sources"]}
        return {"values": run(EdgeSum(EdgeOptions(count)), {"values": rows, "weights": weights} | edges)[0]}


def _edges(operands: Operands) -> Operands:
    return {"sources": operands["sources"], "targets": operands["targets"]}


@dataclass(frozen=True)
class EdgeSum(_AlongEdges):
    declaration = contract.EDGE_SUM

    def one_example(self, **operands: jax.Array) -> jax.Array:
        return formulas.edge_sum(XP, self.options, **operands).astype(operands["values"].dtype)

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        if ad.is_undefined_primal(operands["values"]):
            return self._to_sources(operands, cotangents[0], operands["weights"])
        rows = {"values": operands["values"], "queries": cotangents[0]}
        return {"weights": run(EdgeDot(self.options), rows | _edges(operands))[0]}


@dataclass(frozen=True)
class EdgeDot(_AlongEdges):
    declaration = contract.EDGE_DOT

    def one_example(self, **operands: jax.Array) -> jax.Array:
        return formulas.edge_dot(XP, self.options, **operands)

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        if ad.is_undefined_primal(operands["values"]):
            return self._to_sources(operands, operands["queries"], cotangents[0])
        terms = {"values": operands["values"], "weights": cotangents[0]}
        return {"queries": run(EdgeSum(self.options), terms | _edges(operands))[0]}
