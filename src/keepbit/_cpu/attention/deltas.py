"""Each row's delta, the sum of its weights times their gradients, for the half types.

It equals `dy . out`, which is how the other types get it. But an output of 8 or 11 bits would leave errors
in dq and dk that are many times their own rounding, so here it is summed from the scores. Where the keys
take several tiles, that needs a pass of its own.
"""

from typing import Any

from keepbit._cpu.attention.blocks import row_span
from keepbit._cpu.bits import kept
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import hot_routine, routine
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import add_lanes, convert, lanes, select, splat
from keepbit._cpu.simd.memory import load, pointer


@hot_routine
def add_to_deltas(plan: Any, call: Any, rows: Any, own: Any, block: Any, reach: Any, words: Any) -> None:
    """`own` holds the block's logits, and the gradients of its weights after dropout."""
    for row in range(block[1]):
        (first, _, end), line, number = (
            row_span(rows, block, row, reach),
            row * plan.key_pitch,
            block[0] + row,
        )
        top, first_bit, total = rows.top[number], own.first_bit[row], splat(0.0, rows.top)
        for at in range(first, end, lanes(total)):
            logits = load(own.scores + (line + at))
            terms = kept(exp_below(logits, top) * load(own.dscores + (line + at)), words, first_bit + at)
            total += select(logits == HIDDEN, 0.0, terms)
        rows.delta[number] += add_lanes(total) * convert(call.keep_scale, total) / rows.total[number]


@routine
def shared_deltas(plan: Any, rows: Any, shared: int, group: int, own_slice: int) -> Any:
    """Where the parts of one slice leave their shares, `chunk_rows` apart."""
    first = (group * plan.slices + own_slice) * plan.parts * plan.chunk_rows
    return pointer(rows.delta, shared + plan.deltas_offset) + first


@routine
def join_deltas(plan: Any, rows: Any, count: int, shares: Any) -> None:
    for part in range(plan.parts):
        for row in range(count):
            rows.delta[row] += shares[part * plan.chunk_rows + row]
