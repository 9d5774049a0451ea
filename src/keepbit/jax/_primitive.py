"""The JAX primitive that runs a `Task`, and its rules for `grad`, `jvp` and `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from keepbit.jax import _lowering
from keepbit.jax._namespace import one_step
from keepbit.jax._task import Operands, Results, Task

Names = tuple[str, ...]

_primitive = Primitive("keepbit")
_primitive.multiple_results = True


def run(task: Task, operands: Operands) -> Results:
    arrays = list(operands.values())
    # Under shard_map, a result varies over every mesh axis that some operand varies over.
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if everywhere := frozenset().union(*varying):
        arrays = [
            jax.lax.pcast(array, tuple(everywhere - own), to="varying")
            for array, own in zip(arrays, varying, strict=True)
        ]
    return _primitive.bind(*arrays, task=task, names=tuple(operands))


def spread(array: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcast to the shape of `like`, and to its sharding where the mesh has explicit axes."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return jnp.broadcast_to(array, like.shape)
    # A broadcast cannot also move an array that is split in another way.
    spec = (None if size == 1 else entry for size, entry in zip(array.shape, sharding.spec, strict=True))
    moved = jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))
    return jnp.broadcast_to(moved, like.shape, out_sharding=sharding)


def gathered(array: jax.Array, first_axis: int = 0) -> jax.Array:
    """Whole from `first_axis` on, where the mesh has explicit axes."""
    sharding = jax.typeof(array).sharding
    if all(entry is None for entry in sharding.spec[first_axis:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(*sharding.spec[:first_axis])))


def _named(names: Names, values: Sequence[Any]) -> Operands:
    return dict(zip(names, values, strict=True))


@_primitive.def_abstract_eval
def _result_types(*avals: Any, task: Task, names: Names) -> Results:
    # Where no mesh is set, an array that was never split has none, even beside one that was.
    mesh = next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), None)
    if mesh is not None:
        avals = tuple(aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals)
    return [aval.update(weak_type=False) for aval in task.result_types(_named(names, avals))]


@one_step("task", "names", "types")
def _formula_tangents(
    arrays: Results, tangents: Operands, *, task: Task, names: Names, types: tuple[Any, ...]
) -> Results:
    def differentiate(arrays: Results, tangents: Operands) -> Results:
        operands = _named(names, arrays)
        moving = {name: operands[name] for name in tangents}
        return jax.jvp(lambda moved: list(task.formula(operands | moved)), (moving,), (tangents,))[1]

    return _lowering.leniently(differentiate, types)(arrays, tangents)


def _jvp(primals: Results, tangents: Results, *, task: Task, names: Names) -> tuple[Results, Results]:
    operands = _named(names, primals)
    nonzero = {name: t for name, t in _named(names, tangents).items() if not isinstance(t, ad.Zero)}
    results = _primitive.bind(*primals, task=task, names=names)
    out = task.tangents(operands, results, nonzero) if nonzero else [None] * len(results)
    if out is None:
        out = _formula_tangents(
            primals, nonzero, task=task, names=names, types=tuple(map(jax.typeof, results))
        )
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, out, strict=True)
    ]


def _transpose(cotangents: Results, *arrays: Any, task: Task, names: Names) -> Results:
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in nonzero):
        return [None] * len(arrays)
    operands = _named(names, arrays)
    found = task.cotangents(operands, nonzero)
    return [found[name] if ad.is_undefined_primal(array) else None for name, array in operands.items()]


def _batch(
    axis: Any, arrays: Results, positions: Sequence[int | None], *, task: Task, names: Names
) -> tuple[Results, Sequence[int | None]]:
    if all(position is None for position in positions):
        results = _primitive.bind(*arrays, task=task, names=names)
        return results, [None] * len(results)
    full = task.never_broadcast(_named(names, arrays))
    operands = {
        name: jnp.expand_dims(array, 0)
        if position is None and name not in full
        else batching.bdim_at_front(array, position, axis.size, axis.explicit_mesh_axis)
        for name, array, position in zip(names, arrays, positions, strict=True)
    }
    results = run(task, operands)
    return results, [0] * len(results)


# Not a `jit` of our own: on finding a NaN, `debug_nans` would run its body again, and so on for ever.
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
_lowering.register(_primitive)
