"""Each row's delta: the sum of its weights times their gradients.

It equals `dy . out`. But an output of 8 or 11 bits would leave errors in dq and dk that are many times their
own rounding, so the half types sum it from the scores. Where the keys take several tiles, that needs a pass
of its own, in which each split of the keys leaves its share in the shared scratch.
"""

from keepbit._cpu.attention.blocks import Keep, drop, multiply_over_heads
from keepbit._cpu.attention.scratch import AttentionWork, Block, block_scratch, key_scratch, row_scratch
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.matrices import Matrix, dot, row_of
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import add_lanes, convert, select, splat
from keepbit._cpu.simd.loops import Variable, vector_steps
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import Pointer, Scalar


@traced
def takes_deltas_from_scores(work: AttentionWork) -> bool:
    return work.element != work.element.compute


@routine
def multiply_by_values(work: AttentionWork, block: Block) -> None:
    """`dscores = dy @ v.T`. A few rows sum it as they sum delta, so a lone key's two terms cancel exactly."""
    dy, keys = row_scratch(work, block.rows).dy, key_scratch(work, block.keys)
    dscores = block_scratch(work, block).dscores
    if work.plan.reads_in_place:
        for row in range(block.rows.size):
            for key in range(block.keys.size):
                row_of(dscores, row)[key] = dot(row_of(dy, row), row_of(keys.v, key), dy.columns)
    else:
        multiply_over_heads(work, dscores, dy, keys.v_transposed)


@traced
def sum_terms(logits: Pointer, ddropped: Pointer, count: int, row_max: Scalar, keep: Keep) -> Scalar:
    total = Variable(splat(0.0, logits))
    for step in vector_steps(logits, 0, count, registers=1):
        terms = drop(exp_below(step.load(logits), row_max) * step.load(ddropped), keep, step)
        total.value += select(step.load(logits) == HIDDEN, 0.0, terms)
    return add_lanes(total.value)


@hot_routine
def add_to_deltas(work: AttentionWork, block: Block, words: Pointer) -> None:
    """`scores` holds the block's logits, and `dscores` the gradients of its weights after dropout."""
    rows, own = row_scratch(work, block.rows), block_scratch(work, block)
    keep_scale = convert(work.call.keep_scale, work.element)
    for row in range(block.rows.size):
        count, keep = block.keys.size, Keep(words, own.first_bit[row])
        total = sum_terms(row_of(own.scores, row), row_of(own.dscores, row), count, rows.row_max[row], keep)
        if rows.row_sum[row] != 0:  # an empty row's delta still reaches its sink
            rows.delta[row] += total * keep_scale / rows.row_sum[row]


@traced
def delta_shares(work: AttentionWork, group: int, row_split: int) -> Matrix:
    """The deltas of a chunk's rows, as each split of the keys summed them: one split to a row."""
    plan, splits = work.plan, work.plan.splits
    first = (group * splits.rows + row_split) * splits.keys * plan.chunk_rows
    start = pointer(work.element.compute, work.shared + plan.deltas_offset) + first
    return Matrix(start, pitch=plan.chunk_rows, rows=splits.keys, columns=plan.chunk_rows)
