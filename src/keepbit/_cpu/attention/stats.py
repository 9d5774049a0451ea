"""Each row's maximum, sum and `dy . out`, as backward needs them.

A logit of 1e9 is rounded by up to 32, so forward's numbers serve only if backward's logits have the same
bits. They do not if a formula ran forward, or if only one pass reads the keys in place: `vmap`, a split over
devices or a saved-tensor hook may change the layouts between them. Then backward works out all three again.
"""

from keepbit._cpu.attention.blocks import Keep, compute_logits, draw_mask
from keepbit._cpu.attention.deltas import multiply_by_values, sum_terms
from keepbit._cpu.attention.masks import visible_block
from keepbit._cpu.attention.results import join_sinks, shift_of, signed_sum
from keepbit._cpu.attention.rows import load_rows, locate, read_sinks
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    Block,
    GroupSpan,
    Range,
    address_list,
    block_scratch,
    row_scratch,
)
from keepbit._cpu.attention.tiles import pack_tile
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.matrices import Matrix, dot, row_of
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import add_lanes, convert, maximum, minimum, splat
from keepbit._cpu.simd.loops import Variable, vector_steps
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import Pointer, Scalar


@traced
def _sum_weights(logits: Pointer, count: int, shift: Scalar) -> Scalar:
    total = Variable(splat(0.0, logits))
    for step in vector_steps(logits, 0, count, registers=1):
        total.value += exp_below(step.load(logits), shift)
    return add_lanes(total.value)


@routine
def _add_block(work: AttentionWork, group: int, block: Block) -> None:
    """One step of the online softmax, with `delta` in the place of the output."""
    rows, own = row_scratch(work, block.rows), block_scratch(work, block)
    words = draw_mask(work, block)
    compute_logits(work, group, block)
    multiply_by_values(work, block)
    for row in range(block.rows.size):
        count, logits = block.keys.size, row_of(own.scores, row)
        new_max = maximum(own.block_max[row], rows.row_max[row])
        shift = shift_of(new_max)
        correction = exp_below(rows.row_max[row], shift)
        terms = sum_terms(logits, row_of(own.dscores, row), count, shift, Keep(words, own.first_bit[row]))
        rows.row_max[row] = new_max
        rows.row_sum[row] = rows.row_sum[row] * correction + _sum_weights(logits, count, shift)
        rows.delta[row] = rows.delta[row] * correction + terms


@routine
def _remake_stats(work: AttentionWork, block_rows: Range, span: GroupSpan) -> None:
    plan, call, rows = work.plan, work.call, row_scratch(work, block_rows)
    for row in range(span.size):
        rows.row_max[row], rows.row_sum[row], rows.delta[row] = HIDDEN, 0.0, 0.0
    for first_key in range(0, plan.keys, plan.tile_keys):
        tile = GroupSpan(span.group, first_key, minimum(plan.tile_keys, plan.keys - first_key))
        block = visible_block(work, block_rows, tile)
        if block.keys.size > 0:
            pack_tile(work, tile, True)
            _add_block(work, span.group, block)
    if call.sinks != 0:
        read_sinks(work, rows.sink, span)
        join_sinks(rows, span.size)
        for row in range(span.size):
            rows.delta[row] *= rows.sink[row]  # now the row's correction
    for row in range(span.size):
        if rows.row_sum[row] != 0:
            rows.delta[row] = rows.delta[row] * convert(call.keep_scale, work.element) / rows.row_sum[row]


@hot_routine
def find_stats(work: AttentionWork, block_rows: Range, span: GroupSpan) -> None:
    """Fill in `row_max`, `row_sum`, and `dy . out` as `delta`, for rows whose `q` and `dy` are loaded."""
    plan, call, rows, addresses = work.plan, work.call, row_scratch(work, block_rows), address_list(work)
    # `dscores` is unused until the first tile, so it holds the output's rows until then.
    spare = block_scratch(work, Block(block_rows, Range(0, 0), 0)).dscores.start
    out = Matrix(spare, plan.value_pitch, span.size, plan.value_dim)
    load_rows(work, out, plan.out, call.out, span, 1)
    locate(addresses, plan.stats, call.stats, span)
    for row in range(span.size):
        stats = pointer(rows.row_max, addresses[row])
        row_sum = signed_sum(work, stats[1])
        if row_sum < 1 and row_sum != 0:  # the other sign, or `NO_STATS`
            _remake_stats(work, block_rows, span)
            return
        rows.row_max[row], rows.row_sum[row] = stats[0], row_sum
        rows.delta[row] = dot(row_of(rows.dy, row), row_of(out, row), out.columns)
