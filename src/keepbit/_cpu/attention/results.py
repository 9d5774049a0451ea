"""Finishing forward's rows: the sink, `lse`, the numbers that backward needs, and the output."""

from keepbit._cpu.attention.rows import locate, read_sinks, store_rows
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    GroupSpan,
    Range,
    RowScratch,
    address_list,
    row_scratch,
)
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.matrices import clear, scale_row
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.exp import exp_below, log
from keepbit._cpu.simd.lanes import convert, maximum, select
from keepbit._cpu.simd.loops import vector_steps
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.values import F64, Pointer, Scalar, Vector


@traced
def shift_of(row_max: Vector) -> Vector:
    """What comes off the logits. A row that has seen nothing takes 0, since -inf less -inf is NaN."""
    return select(row_max == HIDDEN, 0.0, row_max)


@traced
def signed_sum(work: AttentionWork, row_sum: Scalar) -> Scalar:
    """To or from `stats`. The two ways to multiply `q` by `k` round apart, so the sign says which it was."""
    return select(work.plan.reads_in_place, -row_sum, row_sum)


@traced
def join_sinks(rows: RowScratch, count: int) -> None:
    """One more step of the online softmax. A row that sees no key keeps its sum of 0.

    Each sink is replaced by the correction that its row's output needs.
    """
    for step in vector_steps(rows.row_max, 0, count, registers=1):
        sink, old_max, old_sum = step.load(rows.sink), step.load(rows.row_max), step.load(rows.row_sum)
        new_max = maximum(old_max, sink)
        correction, weight = (exp_below(logit, shift_of(new_max)) for logit in (old_max, sink))
        step.store(rows.row_max, new_max)
        step.store(rows.row_sum, select(old_sum == 0, 0.0, old_sum * correction + weight))
        step.store(rows.sink, correction)


@traced
def _log_sum_exp(rows: RowScratch, lse: Pointer, count: int) -> None:
    for step in vector_steps(F64, 0, count, registers=1):
        row_max, row_sum = (step.load(numbers).to(F64) for numbers in (rows.row_max, rows.row_sum))
        step.store(lse, row_max + select(row_sum > 0, log(row_sum), row_sum))  # 0 and NaN stand


@routine
def finish(work: AttentionWork, span: GroupSpan) -> None:
    plan, call, rows = work.plan, work.call, row_scratch(work, Range(0, span.size))
    addresses, keep_scale = address_list(work), convert(call.keep_scale, work.element)
    if call.sinks != 0:
        read_sinks(work, rows.sink, span)
        join_sinks(rows, span.size)
    corrections = rows.sink
    locate(addresses, plan.stats, call.stats, span)
    for row in range(span.size):
        stats = pointer(rows.row_max, addresses[row])
        stats[0], stats[1] = rows.row_max[row], signed_sum(work, rows.row_sum[row])
        # With no maximum, the row is empty or every logit is NaN, and `out` is the answer as it stands.
        if rows.row_max[row] != HIDDEN and rows.row_sum[row] != 0:
            factor = keep_scale * corrections[row] if call.sinks != 0 else keep_scale
            scale_row(rows.out, row, factor / rows.row_sum[row])
    if keep_scale == 0:
        clear(rows.out)
    store_rows(work, rows.out, plan.out, call.out, span)
    if call.lse != 0:
        lse = rows.sink  # free again
        _log_sum_exp(rows, lse, span.size)
        locate(addresses, plan.row_numbers, call.lse, span)
        for row in range(span.size):
            pointer(lse, addresses[row])[0] = lse[row]
