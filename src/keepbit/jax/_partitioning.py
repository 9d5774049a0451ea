"""Runs a task on each device's own part. Left alone, XLA would gather a kernel's operands."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from keepbit._contract.arrays import Shape
from keepbit._cpu.cache import fingerprint
from keepbit.jax._mask import moved
from keepbit.jax._namespace import Operands, Results
from keepbit.jax._operands import MeshAxes, aligned_shape, common_shape, common_splits, types_of
from keepbit.jax._task import Task

Splits = dict[int, MeshAxes]  # the mesh axes that split each axis of the data


def _sharding_rule(axes: Sequence[int], operands: Operands, results: Results) -> SdyShardingRule:
    """Tells XLA which axes go together, so that shardings pass through the call."""

    def factors(name: str, shape: Shape) -> ArrayMapping:
        lined_up = len(aligned_shape(name, shape))
        return ArrayMapping(
            *(
                f"axis{axis}_of_{size}" if axis in axes and axis < lined_up and size > 1 else f"{name}_{axis}"
                for axis, size in enumerate(shape)
            )
        )

    return SdyShardingRule(
        (*(factors(name, array.shape) for name, array in operands.items()), ArrayMapping("digest")),
        tuple(factors(f"result{number}", result.shape) for number, result in enumerate(results)),
    )


def _count_parts(mesh: Mesh, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def _usable_splits(mesh: Mesh, wanted: list[MeshAxes], axes: Sequence[int], shapes: list[Shape]) -> Splits:
    """The wanted splits, less those that some operand cannot follow."""
    splits = {}
    for axis in axes:
        sizes = [shape[axis] for shape in shapes if axis < len(shape) and shape[axis] > 1]
        if wanted[axis] and sizes and all(size % _count_parts(mesh, wanted[axis]) == 0 for size in sizes):
            splits[axis] = wanted[axis]
    return splits


def _sharding(mesh: Mesh, splits: Splits, shape: Shape) -> NamedSharding:
    return NamedSharding(
        mesh, PartitionSpec(*(splits.get(axis) if size > 1 else None for axis, size in enumerate(shape)))
    )


def _on_a_part(locally: Callable, task: Task, splits: Splits, wholes: Results, operands: Operands) -> Results:
    part = common_shape(operands, next(iter(operands.values())).ndim)
    if (draw := task.operator.draw(task.options)) is not None:
        steps = [(jax.lax.axis_index(names), part[axis], axis - len(part)) for axis, names in splits.items()]
        operands = moved(draw, operands, steps)
    results = []
    for result, whole in zip(locally(task, operands), wholes, strict=True):
        # The gradient of an operand that broadcasts along a split axis is a sum over the devices.
        summed = tuple(name for axis, names in splits.items() if whole.shape[axis] == 1 for name in names)
        results.append(jax.lax.psum(result, summed) if summed else result)
    return results


def _digest(task: Task, names: tuple[str, ...]) -> np.ndarray:
    """An unread last operand. Without it, JAX's compilation cache could take one task for another.

    The program that the cache hashes knows a partitioned function only by an address, which may recur. So
    it could take another release's kernels for this one's, too.
    """
    return np.frombuffer(hashlib.sha256(repr((task, names, fingerprint())).encode()).digest()[:8], np.uint32)


def partitioned(locally: Callable[[Task, Operands], Results], task: Task, operands: Operands) -> Results:
    operands = task.unpacked(operands)
    names = tuple(operands)
    shapes = [aligned_shape(name, array.shape) for name, array in operands.items()]
    rank = len(shapes[0])
    axes = task.operator.split_axes(task.options, rank) or ()
    results = task.result_types(types_of(operands))

    def named(arrays: Results) -> Operands:
        return dict(zip(names, arrays[:-1], strict=True))

    def partition(mesh: Mesh, arguments: Results, wholes: Results) -> tuple[Any, ...]:
        splits = _usable_splits(mesh, common_splits(named(arguments), rank), axes, shapes)

        def on_a_part(*arrays: jax.Array) -> Results:
            # The caller's mesh is still set, and its constraints mean nothing in a program already split.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return _on_a_part(locally, task, splits, wholes, named(arrays))

        return (
            mesh,
            on_a_part,
            [_sharding(mesh, splits, whole.shape) for whole in wholes],
            tuple(_sharding(mesh, splits, shape) for shape in (*shapes, ())),
        )

    # custom_partitioning refuses a function with constants, and jit keeps a formula's out of its sight.
    call = custom_partitioning(jax.jit(lambda *arrays: list(locally(task, named(arrays)))))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=_sharding_rule(axes, operands, results),
    )
    return call(*operands.values(), _digest(task, names))
