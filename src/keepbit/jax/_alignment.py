"""How the leading axes of a task's operands line up: their common sizes, and how they are split."""

from typing import Any

from keepbit._contract.arrays import Shape
from keepbit.jax._task import PER_EXAMPLE, Operands

MeshAxes = tuple[str, ...]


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
