"""Gradients that several chunks add to: clearing dbias, the shares of dsinks, and summing copies."""

from keepbit._cpu.attention.plan import SUM_CHUNK
from keepbit._cpu.attention.records import Gradient
from keepbit._cpu.attention.rows import locate, read_sinks
from keepbit._cpu.attention.scratch import AttentionWork, GroupSpan, Range, address_list, row_scratch
from keepbit._cpu.logits import HIDDEN
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import exp_below
from keepbit._cpu.simd.lanes import compute_type, convert, item_size, lanes, minimum, select, splat
from keepbit._cpu.simd.memory import fill_bytes, load, on_stack, pointer, store
from keepbit._cpu.stages import scatter_floats
from keepbit._cpu.walks import first_run, next_run

_SUMS_ON_STACK = 1024


@traced
def target_of(work: AttentionWork, gradient: Gradient, array: int, split: int) -> int:
    """The address that one split writes a gradient to."""
    return select(gradient.in_scratch, work.shared + gradient.offset + split * gradient.split_stride, array)


@traced
def clear_dbias(work: AttentionWork, chunk: int) -> None:
    dbias, start = work.plan.dbias, chunk * SUM_CHUNK
    target = pointer(work.element.compute, target_of(work, dbias, work.call.dbias, 0))
    fill_bytes(
        target + start, 0, minimum(SUM_CHUNK, dbias.copies * dbias.elements - start) * item_size(target)
    )


@routine
def store_row_gradients(work: AttentionWork, first_row: int, span: GroupSpan) -> None:
    """Each row's share of dsinks, and of the gradient of a bias that is constant along the keys.

    The span is the chunk's rows from `first_row` on.
    """
    plan, call, addresses = work.plan, work.call, address_list(work)
    rows = row_scratch(work, Range(first_row, span.size))
    if call.sinks != 0:
        read_sinks(work, rows.sink, span)
    dsinks = rows.sink
    for row in range(span.size):
        sink, row_sum = rows.sink[row], rows.row_sum[row]
        weight = exp_below(sink, rows.row_max[row]) / row_sum if row_sum != 0 else convert(1.0, work.element)
        dsinks[row] = select((call.sinks == 0) | (sink == HIDDEN), 0.0, -weight * rows.delta[row])
    if call.dsinks != 0:
        locate(addresses, plan.row_numbers, call.dsinks, span)
        for row in range(span.size):
            pointer(dsinks, addresses[row])[0] = dsinks[row]
    if call.dbias != 0 and plan.dbias.target.column_stride == 0:
        # The gradients of all of a row's logits, its sink's included, sum to that of its lse.
        locate(addresses, plan.row_numbers, call.dlse, span)
        for row in range(span.size):
            if rows.row_sum[row] != 0:
                dbias = pointer(dsinks, rows.dbias_address[row])
                dbias[0] -= dsinks[row]
                if call.dlse != 0:
                    dbias[0] += pointer(dsinks, addresses[row])[0]


@hot_routine
def sum_copies(work: AttentionWork, gradient: Gradient, array: int, chunk: int) -> None:
    """Do nothing unless `chunk` is this gradient's. The order of the sum is fixed."""
    first, compute = (chunk - gradient.first_chunk) * SUM_CHUNK, compute_type(work.element)
    if not gradient.in_scratch or first < 0:
        return
    copies, sums = pointer(compute, work.shared + gradient.offset), on_stack(compute, _SUMS_ON_STACK)
    for start in range(first, minimum(first + SUM_CHUNK, gradient.elements), _SUMS_ON_STACK):
        count = minimum(_SUMS_ON_STACK, gradient.elements - start)
        for at in range(0, count, lanes(sums)):
            total = splat(0.0, sums)
            for copy in range(gradient.copies):
                total += load(copies + (copy * gradient.elements + start + at))
            store(sums + at, total)
        run = first_run(gradient.walk, start, count)
        while run.length > 0:
            scatter_floats(array + run.offset, gradient.type_code, run.stride, sums + run.done, run.length)
            run = next_run(gradient.walk, run)
