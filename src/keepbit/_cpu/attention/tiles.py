"""Packing a tile of keys and values.

A hidden key has weight 0, but 0 times NaN is NaN. So a key or value that is not finite is cleared from the
factors of such products. It shows in the key's scores instead, where hiding removes it.
"""

import math

from keepbit._cpu.attention.rows import fetch_soon, load_rows
from keepbit._cpu.attention.scratch import AttentionWork, GroupSpan, Range, key_scratch
from keepbit._cpu.matrices import Matrix, clear, row_of, rows_of
from keepbit._cpu.products import panel_width, transpose
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import add_registers, any_lane, splat
from keepbit._cpu.simd.loops import Variable, count_up, vector_steps
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.simd.values import Pointer, Value


@traced
def _is_finite(matrix: Matrix) -> Value:
    zeros = Variable(splat(0.0, matrix.start))
    for row in count_up(0, matrix.rows):
        for step in vector_steps(matrix.start, 0, matrix.columns):
            zeros.value += add_registers(step.load(row_of(matrix, row)) * 0.0)  # 0 times infinity is NaN too
    return ~any_lane(zeros.value != 0)


@hot_routine
def _clear_non_finite_rows(matrix: Matrix, marks: Pointer) -> None:
    """Each row that is cleared leaves a NaN in `marks`, unless that is null."""
    if not _is_finite(matrix):
        for key in range(matrix.rows):
            if not _is_finite(rows_of(matrix, key, 1)):
                clear(rows_of(matrix, key, 1))
                if address(marks) != 0:
                    marks[key] = math.nan


@routine
def fetch_keys_soon(work: AttentionWork, tile: GroupSpan) -> None:
    fetch_soon(work, work.plan.v, work.call.v, tile, work.plan.value_dim)
    fetch_soon(work, work.plan.k, work.call.k, tile, work.plan.head_dim)


@hot_routine
def pack_tile(work: AttentionWork, tile: GroupSpan, backward: bool) -> None:
    plan, call, keys = work.plan, work.call, key_scratch(work, Range(0, tile.size))
    panel = panel_width(keys.k.start)
    load_rows(work, keys.k, plan.k, call.k, tile, panel)
    transpose(keys.k_transposed, keys.k)
    load_rows(work, keys.v, plan.v, call.v, tile, panel if backward else 1)
    _clear_non_finite_rows(keys.v, row_of(keys.k_transposed, 0))
    if backward:
        _clear_non_finite_rows(keys.k, pointer(keys.k.start, 0))  # `k_transposed` still shows them
        if not plan.reads_in_place:
            transpose(keys.v_transposed, keys.v)
