"""A formula over attention's scores, in a loop over blocks of queries."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from keepbit._formulas.blocks import OF_KEYS, queries_in_block
from keepbit.jax._mask import moved
from keepbit.jax._namespace import Operands, Results
from keepbit.jax._operands import PER_EXAMPLE
from keepbit.jax._task import Task


def by_blocks(task: Task, operands: Operands) -> Results:
    """For results that have a row for each query. A loop's blocks are alike, so the last one moves back."""
    operands = task.unpacked(operands)
    *heads, queries, keys = task.options_for(operands).scores
    if any(map(jax.export.is_symbolic_dim, (*heads, queries, keys))):
        return task.formula(operands)
    size, axis = queries_in_block(queries, math.prod(heads) * keys), len(heads)
    if size >= queries:
        return task.formula(operands)

    def add_block(number: jax.Array, wholes: Results) -> Results:
        start = jnp.minimum(number * size, queries - size)
        rows = {
            name: jax.lax.dynamic_slice_in_dim(array, start, size, axis)
            for name, array in operands.items()
            if name not in (*OF_KEYS, *PER_EXAMPLE) and array.shape[axis] == queries
        }
        block = replace(task, options=task.options._replace(scores=(*heads, size, keys), query_start=start))
        parts = block.formula(moved(task.options.dropout, operands | rows, [(start, 1, axis)]))
        return [
            jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)
            for whole, part in zip(wholes, parts, strict=True)
        ]

    # Under shard_map, the zeros must vary as the operands do.
    zeros = [
        jnp.zeros_like(operands["q"], each.dtype, each.shape) for each in task.described(operands).values()
    ]
    return jax.lax.fori_loop(0, -(-queries // size), add_block, zeros)
