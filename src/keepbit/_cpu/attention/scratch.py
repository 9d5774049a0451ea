"""A chunk's scratch, and moving rows between it and the arrays."""

from typing import Any, NamedTuple

from keepbit._cpu.logits import visible_range
from keepbit._cpu.products import panel_width
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import item_size, lanes, splat
from keepbit._cpu.simd.memory import fill_bytes, load, pointer, pointers_in, prefetch, store
from keepbit._cpu.simd.values import FLAG, I64, Element, Pointer, Record, Value
from keepbit._cpu.stages import copy_run, is_float_type
from keepbit._cpu.walks import for_each_run, offset_of, run_stride

_ROWS_AHEAD = 8


class Rows(NamedTuple):
    """For each of the chunk's rows. The names that end in `_at` hold addresses, or a stream index."""

    q: Pointer
    dy: Pointer
    result: Pointer
    top: Pointer
    total: Pointer
    delta: Pointer
    start: Pointer
    end: Pointer
    where_at: Pointer
    bias_at: Pointer
    index_at: Pointer
    place_at: Pointer
    dbias_at: Pointer


class Keys(NamedTuple):
    """For each key of the tile."""

    k: Pointer
    k_transposed: Pointer
    v: Pointer
    v_transposed: Pointer
    dk: Pointer
    dv: Pointer
    key_at: Pointer


class Block(NamedTuple):
    """For each row of the block."""

    scores: Pointer
    dscores: Pointer
    where: Pointer
    bias: Pointer
    where_line: Pointer
    bias_line: Pointer
    first_bit: Pointer
    new_top: Pointer


_INTEGERS = "start end where_at bias_at index_at place_at dbias_at key_at where_line bias_line first_bit"
_ELEMENTS = dict.fromkeys(_INTEGERS.split(), I64) | {"where": FLAG}


@traced
def rows_in(buffers: Record, scratch: Value, element: Element) -> Any:
    return pointers_in(Rows, buffers, scratch, element.compute, _ELEMENTS)


@traced
def keys_in(buffers: Record, scratch: Value, element: Element) -> Any:
    return pointers_in(Keys, buffers, scratch, element.compute, _ELEMENTS)


@traced
def block_in(buffers: Record, scratch: Value, element: Element) -> Any:
    return pointers_in(Block, buffers, scratch, element.compute, _ELEMENTS)


@routine
def _list_run(context: Any, tally: int, offset: int, done: int, length: int) -> int:
    places, base, stride = context
    for number in range(length):
        places[done + number] = base + offset + number * stride
    return tally


@hot_routine
def locate(places: Any, operand: Any, base: int, span: Any) -> None:
    """List where rows begin. `span` is (group, first row, rows)."""
    group, first, count = span
    context = places, base + offset_of(operand.groups, group), run_stride(operand.rows)
    for_each_run(operand.rows, first, count, _list_run, context)


@routine
def clear(matrix: Any, rows: int) -> None:
    fill_bytes(matrix[0], 0, rows * matrix[1] * item_size(matrix[0]))


@hot_routine
def gather_rows(
    matrix: Any, places: Any, operand: Any, base: int, span: Any, size: int, element: Any
) -> None:
    """Copy rows of `size` elements into the matrix, with zeros after them to the end of a panel."""
    locate(places, operand, base, span)
    (first, pitch), stride, count = matrix, operand.stride, span[2]
    padded = (size | (size == 0)) + panel_width(first) - 1 & -panel_width(first)
    for row in range(count):
        if row + _ROWS_AHEAD < count:  # the rows of one head lie too far apart for the processor to foresee
            for offset in range(0, size * item_size(element), CACHE_LINE):
                prefetch(places[row + _ROWS_AHEAD] + offset)
        for at in range(size & -lanes(first), padded, lanes(first)):
            store(first + (row * pitch + at), splat(0.0, first))
        copy_run(first + row * pitch, item_size(first), pointer(element, places[row]), stride, size)


@routine
def rescale(row: Any, size: int, factor: float) -> None:
    for at in range(0, size, lanes(row)):
        store(row + at, load(row + at) * factor)


@hot_routine
def scatter_rows(
    matrix: Any, places: Any, operand: Any, base: int, span: Any, size: int, element: Any
) -> None:
    """The operand has the kernel's type or the compute type."""
    locate(places, operand, base, span)
    (first, pitch), stride, count = matrix, operand.stride, span[2]
    for row in range(count):
        if row + _ROWS_AHEAD < count:
            for offset in range(0, size * item_size(element), CACHE_LINE):
                prefetch(places[row + _ROWS_AHEAD] + offset)
        if is_float_type(operand.type_code, first):
            copy_run(pointer(first, places[row]), stride, first + row * pitch, item_size(first), size)
        else:
            copy_run(pointer(element, places[row]), stride, first + row * pitch, item_size(first), size)


@hot_routine
def describe_rows(plan: Any, call: Any, scratch: int, element: Any, at: int, span: Any) -> None:
    """Fill in the queries and the masks of the chunk's rows from `at`."""
    rows, count = rows_in(plan.buffers, scratch, element), span[2]
    queries = rows.q + at * plan.depth_pitch
    gather_rows((queries, plan.depth_pitch), rows.place_at, plan.q, call.q, span, plan.depth, element)
    clear((queries + count * plan.depth_pitch, plan.depth_pitch), count & 1)
    locate(rows.where_at + at, plan.where, call.where, span)
    locate(rows.bias_at + at, plan.bias, call.bias, span)
    locate(rows.index_at + at, plan.stream_index, call.first_index, span)
    locate(rows.start + at, plan.query, call.query_start, span)
    locate(rows.end + at, plan.lengths, 0, span)
    keys = plan.keys if call.keep_scale != 0 else 0  # at p=1 nothing counts, not even NaN
    for row in range(at, at + count):
        rows.start[row], rows.end[row] = visible_range(
            call, rows.start[row], rows.end[row], plan.lengths.type_code, keys
        )
