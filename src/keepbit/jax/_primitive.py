"""The JAX primitive that runs a `Task`, and its rules for `grad`, `jvp` and `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from keepbit.jax import _lowering
from keepbit.jax._derivatives import cotangents_of, tangents_of
from keepbit.jax._namespace import Operands, Results, one_step
from keepbit.jax._operands import types_of
from keepbit.jax._task import Task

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


def gathered(array: jax.Array, first_axis: int = 0) -> jax.Array:
    """Whole from `first_axis` on, where the mesh has explicit axes."""
    sharding = jax.typeof(array).sharding
    if all(entry is None for entry in sharding.spec[first_axis:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(*sharding.spec[:first_axis])))


def _named(names: Sequence[str], values: Sequence[Any]) -> Operands:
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
    listed = _primitive.bind(*primals, task=task, names=names)
    results, types = _named(task.result_names(types_of(operands)), listed), tuple(map(jax.typeof, listed))
    found = tangents_of(run, task, operands, results, nonzero)
    if found is None:
        return listed, _formula_tangents(primals, nonzero, task=task, names=names, types=types)
    return listed, [
        found[name] if name in found else ad.Zero(aval.to_tangent_aval())
        for name, aval in zip(results, types, strict=True)
    ]


def _transpose(cotangents: Results, *arrays: Any, task: Task, names: Names) -> Results:
    operands = _named(names, arrays)
    named = _named(task.result_names(types_of(operands)), cotangents)
    nonzero = {name: each for name, each in named.items() if not isinstance(each, ad.Zero)}
    found = cotangents_of(run, task, operands, nonzero) if nonzero else {}
    return [found.get(name) for name in names]


def _batch(
    axis: Any, arrays: Results, positions: Sequence[int | None], *, task: Task, names: Names
) -> tuple[Results, Sequence[int | None]]:
    if all(position is None for position in positions):
        results = _primitive.bind(*arrays, task=task, names=names)
        return results, [None] * len(results)
    task, given = task.batched(axis.size), _named(names, list(zip(arrays, positions, strict=True)))

    def with_axis(name: str, is_full: bool) -> jax.Array:
        array, position = given[name]
        if position is None and not is_full:
            return jnp.expand_dims(array, 0)
        return batching.bdim_at_front(array, position, axis.size, axis.explicit_mesh_axis)

    operands = {name: with_axis(name, False) for name in names}
    full = task.never_broadcast(types_of(operands))
    operands |= {name: with_axis(name, True) for name in names if name in full and given[name][1] is None}
    results = run(task, operands)
    return results, [0] * len(results)


# Not a `jit` of our own: on finding a NaN, `debug_nans` would run its body again, and so on for ever.
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
_lowering.register(_primitive)
