"""Packing a tile of keys and values.

A hidden key has weight 0, but 0 times NaN is NaN. So whatever is not finite is cleared from the factors of
such products, and shows in the key's scores instead, where hiding removes it.
"""

import math
from typing import Any

from keepbit._cpu.attention.scratch import clear, gather_rows, keys_in
from keepbit._cpu.products import panel_width, transpose_matrix
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.lanes import any_lane, lanes, maximum, splat
from keepbit._cpu.simd.memory import load


@routine
def _is_finite(matrix: Any, rows: int, size: int) -> bool:
    first, pitch = matrix
    found = splat(0.0, first) != 0
    for row in range(rows):
        for at in range(0, size, lanes(first)):
            found |= load(first + (row * pitch + at)) * 0.0 != 0
    return not any_lane(found)


@hot_routine
def _clear_spoiled(matrix: Any, count: int, size: int, first_factors: Any, marks: bool) -> None:
    if not _is_finite(matrix, count, size):
        for key in range(count):
            row = matrix[0] + key * matrix[1], matrix[1]
            if not _is_finite(row, 1, size):
                clear(row, 1)
                if marks:
                    first_factors[key] = math.nan


@hot_routine
def pack_keys(plan: Any, call: Any, scratch: int, element: Any, span: Any, backward: bool) -> None:
    """`span` is (group, first key, keys)."""
    keys, count = keys_in(plan.buffers, scratch, element), span[2]
    k, v, padding = (keys.k, plan.depth_pitch), (keys.v, plan.width_pitch), -count & panel_width(keys.k) - 1
    gather_rows(k, keys.key_at, plan.k, call.k, span, plan.depth, element)
    clear((keys.k + count * k[1], k[1]), padding)
    transpose_matrix((keys.k_transposed, plan.key_pitch), k, count + padding, maximum(plan.depth, 1))
    gather_rows(v, keys.key_at, plan.v, call.v, span, plan.width, element)
    _clear_spoiled(v, count, plan.width, keys.k_transposed, True)
    if backward:
        _clear_spoiled(k, count, plan.depth, keys.k_transposed, False)
        clear((keys.v + count * v[1], v[1]), padding)
        transpose_matrix((keys.v_transposed, plan.key_pitch), v, count + padding, plan.width)
