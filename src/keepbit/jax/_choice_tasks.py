"""The tasks that choose. What has a number for each row keeps a last axis, so that all have one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad

from keepbit._contract import choice as contract
from keepbit._contract.choice import STATS, ChoiceOptions
from keepbit._formulas import choice as formulas
from keepbit.jax._launch import launch
from keepbit.jax._namespace import XP
from keepbit.jax._primitive import run
from keepbit.jax._task import WHERE_BITS, Operands, Results, Task
from keepbit.jax._visibility import with_where_unpacked

_INPUTS = ("x", "where", WHERE_BITS, "index")


def _by_row(operands: Operands, size: int = 1, dtype: Any = None) -> Any:
    x = operands["x"]
    sharding = x.sharding.update(spec=x.sharding.spec.update(partitions=(*x.sharding.spec[:-1], None)))
    return x.update(
        shape=(*x.shape[:-1], size), dtype=jnp.dtype(dtype or XP.compute_type(x)), sharding=sharding
    )


def _differentiable(operands: Operands) -> list[str]:
    """The names of the results that have derivatives."""
    return ["log_prob", "entropy"] if "index" in operands else ["entropy"]


def _inputs(operands: Operands) -> Operands:
    return {name: operands[name] for name in _INPUTS if name in operands}


@dataclass(frozen=True)
class _OnRows(Task):
    options: ChoiceOptions

    def options_for(self, operands: Operands) -> ChoiceOptions:
        return self.options if WHERE_BITS in operands else self.options._replace(where_shape=None)

    def unpacked(self, operands: Operands) -> Operands:
        return with_where_unpacked(operands, self.options.where_shape)

    def for_formula(self, operands: Operands) -> tuple[ChoiceOptions, Operands]:
        operands = {name: each for name, each in self.unpacked(operands).items() if name != "stats"}
        return self.options_for(operands), operands

    def never_broadcast(self, operands: Operands) -> set[str]:
        return operands.keys() - {"where", WHERE_BITS}

    def split_axes(self, rank: int) -> Sequence[int]:
        return range(rank - 1)


@dataclass(frozen=True)
class Choice(_OnRows):
    """Gives the log-probability if there is an index, the entropy, and `stats`."""

    def result_types(self, operands: Operands) -> Results:
        return [*(_by_row(operands) for _ in _differentiable(operands)), _by_row(operands, len(STATS))]

    def _listed(self, operands: Operands, results: Operands) -> Results:
        return [*(results[name][..., None] for name in _differentiable(operands)), results["stats"]]

    def formula(self, operands: Operands) -> Results:
        options, operands = self.for_formula(operands)
        return self._listed(operands, formulas.choice(XP, options, **operands))

    def kernel(self, operands: Operands) -> Results:
        return self._listed(operands, launch(contract.CHOICE, self.options_for(operands), operands))

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        linear = operands | {"stats": results[-1], "dx": tangents["x"]}
        return [*run(ChoiceTangents(self.options), linear), None]


@dataclass(frozen=True)
class ChoiceTangents(_OnRows):
    """Linear in `dx`. It has no kernel, and carries `stats` for its transpose, which has."""

    def result_types(self, operands: Operands) -> Results:
        return [_by_row(operands) for _ in _differentiable(operands)]

    def formula(self, operands: Operands) -> Results:
        options, operands = self.for_formula(operands)
        tangents = formulas.choice_tangents(XP, options, **operands)
        return [tangents[name][..., None] for name in _differentiable(operands)]

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        pairs = zip(_differentiable(operands), cotangents, strict=True)
        given = {f"d{name}": each for name, each in pairs if each is not None}
        return {
            "dx": run(ChoiceBackward(self.options), _inputs(operands) | {"stats": operands["stats"]} | given)[
                0
            ]
        }


@dataclass(frozen=True)
class ChoiceBackward(_OnRows):
    """Linear in `dlog_prob` and `dentropy`."""

    def result_types(self, operands: Operands) -> Results:
        return [operands["x"]]

    def formula(self, operands: Operands) -> Results:
        options, operands = self.for_formula(operands)
        return [formulas.choice_backward(XP, options, **operands)]

    def kernel(self, operands: Operands) -> Results:
        return [launch(contract.CHOICE_BACKWARD, self.options_for(operands), operands)["out"]]

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        linear = _inputs(operands) | {"stats": operands["stats"], "dx": cotangents[0]}
        pairs = zip(_differentiable(operands), run(ChoiceTangents(self.options), linear), strict=True)
        return {f"d{name}": each for name, each in pairs if ad.is_undefined_primal(operands.get(f"d{name}"))}


@dataclass(frozen=True)
class Sample(_OnRows):
    def result_types(self, operands: Operands) -> Results:
        return [_by_row(operands, dtype=self.options.index_type)]

    def formula(self, operands: Operands) -> Results:
        options, operands = self.for_formula(operands)
        return [formulas.sample(XP, options, **operands)[..., None]]

    def kernel(self, operands: Operands) -> Results:
        return [launch(contract.SAMPLE, self.options_for(operands), operands)["index"][..., None]]

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results:
        return [None]
