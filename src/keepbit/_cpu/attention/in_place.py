"""Two products for a few rows, as in decoding. They read the keys and values where those lie."""

from keepbit._cpu.attention.records import Layout
from keepbit._cpu.attention.scratch import AttentionWork, Block, block_scratch, row_scratch
from keepbit._cpu.matrices import dot, row_of
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import multiply_add, select
from keepbit._cpu.simd.loops import Variable, count_up, vector_steps
from keepbit._cpu.simd.memory import pointer, shifted
from keepbit._cpu.simd.values import Pointer
from keepbit._cpu.walks import offset_of

_KEYS_AHEAD = 16


@routine
def _first_key(
    work: AttentionWork, layout: Layout, array: int, group: int, block: Block
) -> tuple[Pointer, int]:
    """Where the block's keys or values start, and the bytes from each to the next."""
    stride = layout.rows.strides[1]
    return pointer(work.element, array + offset_of(layout.groups, group) + block.first_key * stride), stride


@hot_routine
def multiply_by_keys(work: AttentionWork, group: int, block: Block) -> None:
    """`products = q @ k.T`."""
    q, products = row_scratch(work, block.rows).q, block_scratch(work, block).products
    keys, stride = _first_key(work, work.plan.k, work.call.k, group, block)
    for column in range(block.keys.size):
        key = shifted(keys, column * stride)
        for row in range(block.rows.size):
            later_key = shifted(key, _KEYS_AHEAD * stride)
            row_of(products, row)[column] = dot(row_of(q, row), key, q.columns, later_key)


@traced
def _add_weighted(
    out: Pointer, size: int, weights: Pointer, count: int, values: Pointer, stride: int
) -> None:
    for step in vector_steps(out, 0, size):
        total = Variable(step.splat(0.0))
        for key in count_up(0, count):
            value, weight = values.shifted(key * stride), weights[key]
            step.prefetch(value.shifted(_KEYS_AHEAD * stride))
            # A hidden key has weight 0, but may hold NaN.
            total.value = select(
                step.splat(weight) != 0, multiply_add(weight, step.load(value), total.value), total.value
            )
        step.store(out, step.load(out) + total.value)


@hot_routine
def add_weighted_values(work: AttentionWork, group: int, block: Block) -> None:
    """`out += weights @ v`."""
    out, weights = row_scratch(work, block.rows).out, block_scratch(work, block).scores
    values, stride = _first_key(work, work.plan.v, work.call.v, group, block)
    for row in range(block.rows.size):
        _add_weighted(row_of(out, row), out.columns, row_of(weights, row), block.keys.size, values, stride)
