"""JAX's reading of an operator's definition: its results' types, its formula and its kernel."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.kernel import Result
from keepbit._contract.masks import MASKS
from keepbit._operators.definition import Definition
from keepbit.jax._launch import launch
from keepbit.jax._mask import from_words, keep_mask
from keepbit.jax._namespace import XP, Operands, Results
from keepbit.jax._operands import NUMBERS, PER_EXAMPLE, WHERE_BITS, common_shape, common_splits, known_as

_BY_HEAD = frozenset({"q", "k", "v", "out", "dy", "dq", "dk", "dv"})


@dataclass(frozen=True)
class Task:
    """An operator with its static options. Its operands are arrays by name, and the data comes first.

    Each has all of `vmap`'s axes first, and may have size 1 along them. A device may get only a part, so
    sizes come from the operands. The results are those that are wanted, in the definition's order.
    """

    operator: Definition
    options: Any
    mapped: int = 0  # how many axes `vmap` has added
    heads_last: bool = False  # the caller's arrays are (..., Q, H, D), and are to be read in place

    @property
    def looped(self) -> int:
        """The leading axes along which it runs one example at a time."""
        return 0 if self.operator.is_batched else self.mapped

    def options_for(self, operands: Operands) -> Any:
        shape = common_shape(operands, next(iter(operands.values())).ndim)
        options = self.operator.resized(self.options, shape)
        is_unpacked = getattr(options, "where_shape", None) is not None and WHERE_BITS not in operands
        return options._replace(where_shape=None) if is_unpacked else options

    def described(self, operands: Operands) -> dict[str, Result]:
        infos = {
            known_as(name): ArrayInfo(array.shape[self.looped :], array.dtype.name)
            for name, array in operands.items()
            if name not in NUMBERS
        }
        wanted = self.operator.describe(self.options_for(operands), **infos)
        return {name: wanted[name] for name in self.operator.results if name in wanted}

    def result_names(self, operands: Operands) -> list[str]:
        return list(self.described(operands))

    def result_types(self, operands: Operands) -> Results:
        """The results' abstract values, from the operands'."""
        data = next(iter(operands.values()))
        # A result is split as the data's rows are. But on a graph any edge may lead anywhere.
        splits = common_splits(operands, data.ndim - 1 if self.operator.is_batched else self.mapped)

        def type_of(result: Result) -> Any:
            if result.like is not None:
                return operands[result.like].update(dtype=jnp.dtype(result.dtype))
            shape = data.shape[: self.looped] + tuple(result.shape)
            # Where the rows have an axis of 1, another operand's may mean something else, as `k`'s does.
            spec = [data.sharding.spec[axis] if shape[axis] == 1 else at for axis, at in enumerate(splits)]
            sharding = data.sharding.update(spec=jax.P(*spec))
            return data.update(shape=shape, dtype=jnp.dtype(result.dtype), sharding=sharding)

        return [type_of(result) for result in self.described(operands).values()]

    def formula(self, operands: Operands) -> Results:
        """The results in plain JAX."""
        if self.looped:
            return jax.vmap(functools.partial(self._one_example, Task.formula, list(operands)))(operands)
        operands = self.unpacked(operands)
        options, arrays = self.options_for(operands), {n: x for n, x in operands.items() if n not in NUMBERS}
        if "query_start" in operands:
            start = from_words(operands["query_start"]) + options.query_start
            options = options._replace(
                query_start=jnp.expand_dims(start, range(start.ndim, operands["q"].ndim))
            )
        if (draw := self.operator.draw(options)) is not None:
            arrays["keep"] = keep_mask(draw, operands)
        results = self.operator.formula(XP, options, **arrays)
        if draw is not None and draw.with_bits:
            keep = jnp.ones(draw.box.shape, bool) if arrays["keep"] is None else arrays["keep"]
            results["bits"] = jnp.packbits(keep, axis=None, bitorder="little")
        return [results[name] for name in self.result_names(operands)]

    def kernel(self, operands: Operands) -> Results:
        """The results on the CPU, where no array is empty and the operands hold one example's mask."""
        if self.looped:
            return jax.lax.map(functools.partial(self._one_example, Task.kernel, list(operands)), operands)
        results = launch(
            self.operator, self.options_for(operands), operands, _BY_HEAD if self.heads_last else ()
        )
        if "stats" in results:
            # An empty row's maximum is -inf, which `debug_infs` would report. Backward goes by its sum of 0.
            results["stats"] = jnp.where(results["stats"] == -jnp.inf, 0, results["stats"])
        return [results[name] for name in self.operator.results if name in results]

    def _one_example(self, evaluate: Any, names: list[str], example: Operands) -> Results:
        return evaluate(replace(self, mapped=self.mapped - 1), {name: example[name] for name in names})

    def batched(self, size: int) -> "Task":
        return replace(self, options=self.operator.batched(self.options, size), mapped=self.mapped + 1)

    def never_broadcast(self, operands: Operands) -> set[str]:
        """The operands to which `vmap` must give its axis at full size."""
        if not self.operator.is_batched:
            return set(operands)
        modelled = {result.like for result in self.described(operands).values() if result.like}
        return operands.keys() - {*PER_EXAMPLE, *MASKS, *self.operator.broadcasts} | modelled

    def unpacked(self, operands: Operands) -> Operands:
        """The operands with `WHERE_BITS` as a bool `where`, which broadcasts and splits as the data does."""
        if WHERE_BITS not in operands:
            return operands
        others = {name: array for name, array in operands.items() if name != WHERE_BITS}
        shape = (1,) * (next(iter(others.values())).ndim - len(self.options.where_shape))
        return others | {"where": XP.unpack(operands[WHERE_BITS], shape + self.options.where_shape)}
