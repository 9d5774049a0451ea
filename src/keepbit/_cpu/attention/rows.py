"""Moving rows between the arrays, whatever their strides, and scratch."""

from keepbit._cpu.attention.records import Layout
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    GroupSpan,
    Range,
    address_list,
    lookahead,
    row_scratch,
)
from keepbit._cpu.logits import read_bound, visible_range
from keepbit._cpu.lookahead import look_ahead_to
from keepbit._cpu.matrices import Matrix, clear, row_of, rows_of
from keepbit._cpu.products import panel_width
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import compute_type, item_size, lanes, minimum
from keepbit._cpu.simd.loops import count_up, vector_steps
from keepbit._cpu.simd.memory import pointer, prefetch, read_fields
from keepbit._cpu.simd.values import U8, Element, Pointer
from keepbit._cpu.stages import add_run, copy_run, flags_origin, gather_floats, is_float_type
from keepbit._cpu.walks import first_run, next_run, offset_of

_PREFETCH_ROWS = 8


@hot_routine
def locate(addresses: Pointer, layout: Layout, base: int, span: GroupSpan) -> None:
    """List where the span's rows begin, in an array that begins at `base`."""
    origin, run = base + offset_of(layout.groups, span.group), first_run(layout.rows, span.first, span.size)
    while run.length > 0:
        for number in range(run.length):
            addresses[run.done + number] = origin + run.offset + number * run.stride
        run = next_run(layout.rows, run)


@hot_routine
def fetch_soon(work: AttentionWork, layout: Layout, base: int, span: GroupSpan, columns: int) -> None:
    """Have the products fetch the span's rows, as far as those are contiguous and evenly spaced."""
    if span.size > 0 and layout.column_stride == item_size(work.element):
        run = first_run(layout.rows, span.first, span.size)
        start = pointer(U8, base + offset_of(layout.groups, span.group) + run.offset)
        look_ahead_to(lookahead(work), Matrix(start, run.stride, run.length, columns * layout.column_stride))


@traced
def _prefetch_later_row(addresses: Pointer, row: int, rows: int, row_bytes: int) -> None:
    """The rows of one head lie too far apart for the processor to foresee."""
    later = addresses[minimum(row + _PREFETCH_ROWS, rows - 1)]
    for offset in count_up(0, row_bytes, CACHE_LINE):
        prefetch(later + offset)


@traced
def _copy_vectors(destination: Pointer, source: Pointer, count: int) -> None:
    for step in vector_steps(source, 0, count, limit=count):
        step.store(destination, step.load(source))


@traced
def _fills_vectors(element: Element, layout: Layout, columns: int) -> bool:
    return (layout.column_stride == item_size(element)) & (columns >= lanes(element))


@hot_routine
def load_rows(
    work: AttentionWork, matrix: Matrix, layout: Layout, base: int, span: GroupSpan, row_multiple: int
) -> None:
    """Copy the span's rows into the matrix. Zeros pad it to whole panels, and to a multiple of rows."""
    addresses, stride, columns = address_list(work), layout.column_stride, matrix.columns
    locate(addresses, layout, base, span)
    if columns == 0 or columns & (panel_width(matrix.start) - 1) != 0:
        clear(rows_of(matrix, 0, span.size))
    if _fills_vectors(work.element, layout, columns):
        for row in range(span.size):
            _prefetch_later_row(addresses, row, span.size, columns * item_size(work.element))
            _copy_vectors(row_of(matrix, row), pointer(work.element, addresses[row]), columns)
    else:
        for row in range(span.size):
            source = pointer(work.element, addresses[row])
            copy_run(row_of(matrix, row), item_size(matrix.start), source, stride, columns)
    padding = -span.size & (row_multiple - 1)
    if padding != 0:
        clear(rows_of(matrix, span.size, padding))


@routine
def _store_rows_as(element: Element, addresses: Pointer, matrix: Matrix, layout: Layout, count: int) -> None:
    stride, columns = layout.column_stride, matrix.columns
    if _fills_vectors(element, layout, columns):
        for row in range(count):
            _prefetch_later_row(addresses, row, count, columns * item_size(element))
            _copy_vectors(pointer(element, addresses[row]), row_of(matrix, row), columns)
    else:
        for row in range(count):
            destination = pointer(element, addresses[row])
            copy_run(destination, stride, row_of(matrix, row), item_size(matrix.start), columns)


@hot_routine
def store_rows(work: AttentionWork, matrix: Matrix, layout: Layout, base: int, span: GroupSpan) -> None:
    """Copy the matrix to the span's rows, in an array of the kernel's type or of the compute type."""
    addresses = address_list(work)
    locate(addresses, layout, base, span)
    if is_float_type(layout.type_code, matrix.start):
        _store_rows_as(compute_type(work.element), addresses, matrix, layout, span.size)
    else:
        _store_rows_as(work.element, addresses, matrix, layout, span.size)


@routine
def add_to_rows(work: AttentionWork, matrix: Matrix, layout: Layout, base: int, span: GroupSpan) -> None:
    """Add the matrix to the span's rows, which are contiguous and of the compute type."""
    addresses = address_list(work)
    locate(addresses, layout, base, span)
    for row in range(span.size):
        add_run(pointer(matrix.start, addresses[row]), row_of(matrix, row), 0, matrix.columns)


@hot_routine
def load_queries(work: AttentionWork, first_row: int, span: GroupSpan) -> None:
    """Make the span the chunk's rows from `first_row` on: load its queries, and find its masks."""
    plan, call, rows = work.plan, read_fields(work.call), row_scratch(work, Range(first_row, span.size))
    load_rows(work, rows.q, plan.q, call.q, span, 2)
    if call.where != 0:
        locate(rows.where_address, plan.where, flags_origin(call.where, plan.where.type_code), span)
    if call.bias != 0:
        locate(rows.bias_address, plan.bias, call.bias, span)
    if call.threshold != 0:
        locate(rows.stream_index, plan.stream_index, call.first_index, span)
    # These lists are read before they are overwritten.
    queries, start_offsets, length_offsets = address_list(work), rows.start, rows.end
    locate(queries, plan.query, call.query_start, span)
    if call.starts != 0:
        locate(start_offsets, plan.starts, 0, span)
    if call.lengths != 0:
        locate(length_offsets, plan.lengths, 0, span)
    # At p=1 nothing counts, not even NaN. But lse precedes dropout.
    keys = plan.keys if call.keep_scale != 0 or call.lse != 0 or call.dlse != 0 else 0
    for row in range(span.size):
        start, length = 0, keys
        if call.starts != 0:
            start = read_bound(call.starts, start_offsets[row], plan.starts.type_code, start)
        if call.lengths != 0:
            length = read_bound(call.lengths, length_offsets[row], plan.lengths.type_code, length)
        rows.start[row], rows.end[row] = visible_range(call, queries[row], start, length, keys)


@routine
def read_sinks(work: AttentionWork, sinks: Pointer, span: GroupSpan) -> None:
    """List each row's sink."""
    addresses, layout = address_list(work), work.plan.sinks
    locate(addresses, layout, work.call.sinks, span)
    for row in range(span.size):
        gather_floats(sinks + row, addresses[row], layout.type_code, 0, 1)
