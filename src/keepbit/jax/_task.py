"""What the one primitive needs to know about an operator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax

Operands = dict[str, Any]
Results = Sequence[Any]
Steps = Sequence[tuple[jax.Array, int, int]]

WHERE_BITS = "where_bits"  # the operand `where`, if that is a `BitMask`
# These say which mask an example gets. Their last axis holds words or bytes; any before it are vmap's.
PER_EXAMPLE = frozenset({"seed", "first_index", "query_start", "bits", WHERE_BITS})


def types_of(operands: Operands) -> Operands:
    return {name: jax.typeof(array) for name, array in operands.items()}


class Task(ABC):
    """An operator with its static options. A task is hashable, and its operands are arrays by name.

    The operands, but for `PER_EXAMPLE`, have one rank, and may broadcast along the leading axes. A task
    counts axes from the end and holds no local shape, so it stays the same when `vmap` adds an axis or a
    device gets only a part.
    """

    @abstractmethod
    def result_types(self, operands: Operands) -> Results:
        """The results' abstract values, from the operands'."""

    @abstractmethod
    def formula(self, operands: Operands) -> Results:
        """The results in plain JAX."""

    def kernel(self, operands: Operands) -> Results:
        """The results on the CPU, for operands that are not empty and hold one example's mask."""
        return self.formula(operands)

    def never_broadcast(self, operands: Operands) -> set[str]:
        """The operands to which `vmap` must give its axis at full size. By default, the first."""
        return {next(iter(operands))}

    def split_axes(self, rank: int) -> Sequence[int] | None:
        """The axes along which devices can work apart. None leaves the splitting of the formula to XLA."""
        return None

    def unpacked(self, operands: Operands) -> Operands:
        """The operands with `WHERE_BITS` as a bool `where`, which broadcasts and splits as the data does."""
        return operands

    def moved(self, operands: Operands, steps: Steps) -> Operands:
        """The operands of a part that lies `count * size` further on, for each `(count, size, axis)`."""
        return operands

    def tangents(self, operands: Operands, results: Results, tangents: Operands) -> Results | None:
        """The results' tangents, each None if zero. None has JAX differentiate the formula instead."""
        return None

    def cotangents(self, operands: Operands, cotangents: Results) -> Operands:
        """The transpose of a task that is linear in the operands that `tangents` gave it.

        Each result has a cotangent, which is None if zero. They are never all None.
        """
        raise NotImplementedError(f"{type(self).__name__} is not linear, so it has no transpose")
