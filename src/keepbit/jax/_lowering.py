"""Chooses, when a program is lowered, between a task's kernel and its formula."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from keepbit.jax._internals import lower_with_devices
from keepbit.jax._namespace import XP, Operands, Results, standard_promotion
from keepbit.jax._operands import PER_EXAMPLE, types_of
from keepbit.jax._partitioning import partitioned
from keepbit.jax._task import Task


def by_formula(task: Task, operands: Operands) -> Results:
    return task.formula(operands)


def by_kernel(task: Task, operands: Operands) -> Results:
    """Call the kernel, once for each example to which `vmap` gave a mask of its own."""
    if any(array.size == 0 for array in (*operands.values(), *task.result_types(types_of(operands)))):
        return task.formula(operands)
    own_axes = [
        axis
        for name in PER_EXAMPLE & operands.keys()
        for axis, size in enumerate(operands[name].shape[:-1])
        if size > 1
    ]
    return _example_by_example(task, operands, min(own_axes)) if own_axes else task.kernel(operands)


def _example_by_example(task: Task, operands: Operands, axis: int) -> Results:
    """A result that lacks the axis is the gradient of what the examples share, and so their sum."""
    types = task.result_types(types_of(operands))

    def add_example(index: jax.Array, totals: Results) -> Results:
        example = {
            name: array if array.shape[axis] == 1 else jax.lax.dynamic_index_in_dim(array, index, axis)
            for name, array in operands.items()
        }
        return [
            total + result
            if total.shape[axis] == 1
            else jax.lax.dynamic_update_index_in_dim(total, result, index, axis)
            for total, result in zip(totals, by_kernel(task, example), strict=True)
        ]

    first = next(iter(operands.values()))  # under shard_map, the zeros must vary as the operands do
    zeros = [
        jnp.zeros_like(first, XP.compute_type(aval) if aval.shape[axis] == 1 else aval.dtype, aval.shape)
        for aval in types
    ]
    totals = jax.lax.fori_loop(0, max(array.shape[axis] for array in operands.values()), add_example, zeros)
    return [total.astype(aval.dtype) for total, aval in zip(totals, types, strict=True)]


def leniently(function: Callable[..., Results], result_types: Results) -> Callable[..., Results]:
    """Free `function` from strict promotion rules, and from stating any sharding but its results'."""
    mesh = result_types[0].sharding.mesh

    @standard_promotion()
    def call(*arguments: Any) -> Results:
        if not mesh.explicit_axes:
            return function(*arguments)
        specs = [aval.sharding.spec for aval in result_types]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arguments)

    return call


def _choose(context: mlir.ModuleContext, task: Task, rank: int, locally: Callable) -> Callable[..., Results]:
    # An exported program must run where keepbit is not installed.
    if context.lowering_parameters.for_export:
        return by_formula
    axes = context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # inside shard_map
        left_to_xla = any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
        return by_formula if left_to_xla else locally
    if axes.num_devices == 1:
        return locally
    can_split = task.operator.split_axes(task.options, rank) is not None
    if axes.abstract_mesh is None or axes.device_assignment is None or not can_split:
        return by_formula
    return functools.partial(partitioned, locally)


def _lower(
    locally: Callable, context: mlir.LoweringRuleContext, *values: Any, task: Task, names: tuple[str, ...]
) -> Any:
    def body(*arrays: jax.Array) -> Results:
        evaluate = _choose(context.module_context, task, arrays[0].ndim, locally)
        return list(evaluate(task, dict(zip(names, arrays, strict=True))))

    return mlir.lower_fun(leniently(body, context.avals_out))(context, *values)


def register(primitive: Primitive) -> None:
    mlir.register_lowering(primitive, functools.partial(_lower, by_formula))
    mlir.register_lowering(primitive, functools.partial(_lower, by_kernel), platform="cpu")
    # custom_partitioning needs the devices, and JAX cannot see that a lowering rule will call it.
    lower_with_devices(primitive)
