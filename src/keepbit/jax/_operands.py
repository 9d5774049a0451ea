"""A task's operands, and how their leading axes line up: their common sizes, and how they are split."""

from typing import Any

import jax
from jax.interpreters import ad

from keepbit._contract.arrays import Shape
from keepbit.jax._namespace import Operands

MeshAxes = tuple[str, ...]

WHERE_BITS = "where_bits"  # the operand `where`, if that is a `BitMask`
NUMBERS = ("seed", "first_index", "query_start")  # a kernel takes these in its call, and not as arrays
# These say which mask an example gets. Their last axis holds words or bytes; any before it are vmap's.
PER_EXAMPLE = frozenset({*NUMBERS, "bits", WHERE_BITS})


def known_as(name: str) -> str:
    """The name that the operator's definition has for an operand."""
    return "where" if name == WHERE_BITS else "seed" if name in NUMBERS else name


def types_of(operands: Operands) -> Operands:
    return {name: x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for name, x in operands.items()}


def aligned_shape(name: str, shape: Shape) -> Shape:
    """The axes that line up with the data's, from the left."""
    return shape[:-1] if name in PER_EXAMPLE else shape


def _leader(operands: Operands, axis: int) -> Any:
    """The first operand that does not broadcast along `axis`. If they all do, the first of all."""
    for name, array in operands.items():
        if aligned_shape(name, array.shape)[axis : axis + 1] not in ((), (1,)):
            return array
    return next(iter(operands.values()))


def common_shape(operands: Operands, rank: int) -> Shape:
    """The sizes of the first `rank` axes."""
    return tuple(_leader(operands, axis).shape[axis] for axis in range(rank))


def common_splits(operands: Operands, rank: int) -> list[MeshAxes]:
    """The mesh axes that split each of the first `rank` axes. A mesh axis can split only one."""
    splits: list[MeshAxes] = []
    for axis in range(rank):
        spec = tuple(_leader(operands, axis).sharding.spec)
        entry = spec[axis] if axis < len(spec) else None
        mesh_axes = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        is_free = all(name not in taken for name in mesh_axes for taken in splits)
        splits.append(mesh_axes if is_free else ())
    return splits
