"""The narrow linear layer's kernels. `keepbit._cpu.linear.plan` describes their blocks and strips.

A matrix is (pointer, elements from one row to the next), and so are the mask's words.
"""

from typing import Any

from keepbit._cpu.dropout.kernel import drop_word, load_word, prefetch_word
from keepbit._cpu.linear.plan import BLOCK_ROWS, FORWARD_STRIP, SUM_CHUNK, TILE_RANKS
from keepbit._cpu.philox import decide_words, list_words, no_errand, stream_planes
from keepbit._cpu.products import AS_IS, TRANSPOSED, Matrix, multiply
from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import add_lanes, item_size, lanes, minimum, multiply_add, splat
from keepbit._cpu.simd.memory import copy_bytes, fill_bytes, load, pointer, read, store, write
from keepbit._cpu.simd.values import I64, U32, Pointer, Value

_TILE_ROWS = 4 if target.REGISTERS == 32 else 3


@hot_routine
def _drop_strip(out: Any, x: Any, words: Any, rows: int, columns: int, keep_scale: float, ahead: Any) -> None:
    """Rows of a strip lie too far apart for the processor to foresee, so the matrix `ahead` is fetched."""
    scale = splat(keep_scale, x[0])
    for row in range(rows):
        source, destination, keep = x[0] + row * x[1], out[0] + row * out[1], words[0] + row * words[1]
        for word in range(columns >> 5):
            prefetch_word(ahead[0] + (row * ahead[1] + 32 * word))
            store(destination + 32 * word, drop_word(load_word(source + 32 * word), keep[word], scale))


@traced
def _empty_tile(model: Pointer) -> Value:
    return splat(0.0, model, _TILE_ROWS * TILE_RANKS)


@traced
def _add_step(tile: Value, dropped: Matrix, weight: Matrix, last: Value, column: Value) -> Value:
    """One vector of each row by one of each rank. Ranks past `last` repeat it."""
    rows = [load(dropped[0] + row * dropped[1] + column) for row in range(_TILE_ROWS)]
    sums, registers = iter(tile.split()), []
    for rank in range(TILE_RANKS):
        weights = load(weight[0] + minimum(last, rank) * weight[1] + column)
        for values in rows:
            registers += multiply_add(values, weights, next(sums)).registers
    return Value(tile.element, tile.width, registers)


@traced
def _add_tile(sums: Matrix, tile: Value) -> None:
    for number, register in enumerate(tile.split()):
        rank, row = divmod(number, _TILE_ROWS)
        place = sums[0] + row * sums[1]
        write(place, rank, read(place, rank) + add_lanes(register))


@hot_routine
def _add_dot_products(sums: Any, dropped: Any, weight: Any, rows: int, columns: int, ranks: int) -> None:
    """Lanes run along the rows, since a rank may not fill one vector."""
    for row in range(0, rows, _TILE_ROWS):
        left = dropped[0] + row * dropped[1], dropped[1]
        for rank in range(0, ranks, TILE_RANKS):
            tile, right, column = _empty_tile(left[0]), (weight[0] + rank * weight[1], weight[1]), 0
            while column < columns:
                tile = _add_step(tile, left, right, ranks - 1 - rank, column)
                column += lanes(left[0])
            _add_tile((sums[0] + (row * sums[1] + rank), sums[1]), tile)


@routine
def _after_strip(block: Any, column: int, strip: int, span: Any) -> Any:
    """The strip of the span that comes next, in this block or the one below."""
    start, pitch = block
    return start + (column + strip if column + strip < span[1] else BLOCK_ROWS * pitch + span[0]), pitch


@routine
def linear(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    first, columns, rank, size = chunk * BLOCK_ROWS, plan.columns, plan.rank, item_size(element)
    rows, stream = minimum(BLOCK_ROWS, plan.rows - first), scratch.own + plan.buffers.stream
    words = pointer(U32, stream + plan.stream.words)
    listed = list_words(pointer(I64, stream + plan.stream.indices), 0, first * columns, rows * columns)
    decide_words(words, listed, call, plan.stream, stream, no_errand, 0, stream_planes)
    if call.bits != 0:
        copy_bytes(call.bits + (first * columns >> 3), words, 4 * listed)

    x, weight = pointer(element, call.x) + first * columns, pointer(element, call.weight)
    dropped = pointer(element, scratch.own + plan.buffers.dropped), minimum(columns, FORWARD_STRIP)
    sums = pointer(element, scratch.own + plan.buffers.sums), plan.padded_rank
    fill_bytes(sums[0], 0, BLOCK_ROWS * sums[1] * size)
    for column in range(0, columns, FORWARD_STRIP):
        width, keep = minimum(FORWARD_STRIP, columns - column), (words + (column >> 5), columns >> 5)
        ahead = _after_strip((x, columns), column, FORWARD_STRIP, (0, columns))
        _drop_strip(dropped, (x + column, columns), keep, rows, width, call.keep_scale, ahead)
        _add_dot_products(sums, dropped, (weight + column, columns), rows, width, rank)
    for row in range(rows):
        copy_bytes(call.y + (first + row) * rank * size, sums[0] + row * sums[1], rank * size)


@routine
def _backward_block(
    plan: Any, call: Any, own: int, dweight: Any, first: int, rows: int, span: Any, adding: bool
) -> None:
    columns, rank, scale, size = plan.columns, plan.rank, call.keep_scale, item_size(dweight)
    x, dx = pointer(dweight, call.x) + first * columns, pointer(dweight, call.dx) + first * columns
    words = pointer(U32, call.bits + (first * columns >> 3))
    stage = pointer(dweight, own + plan.buffers.stage), plan.strip
    dy = pointer(dweight, own + plan.buffers.dy), rank  # a copy, which the products may read past
    copy_bytes(dy[0], call.dy + first * rank * size, rows * rank * size)
    for column in range(span[0], span[1], plan.strip):
        width, keep = minimum(plan.strip, span[1] - column), (words + (column >> 5), columns >> 5)
        if call.dweight != 0:
            ahead = _after_strip((x, columns), column, plan.strip, span)
            _drop_strip(stage, (x + column, columns), keep, rows, width, scale, ahead)
            multiply((dweight + column, columns), dy, stage, rank, (width, rows, adding), TRANSPOSED)
        if call.dx != 0:
            weight = pointer(dweight, call.weight) + column, columns
            multiply(stage, dy, weight, rows, (width, rank, False), AS_IS)
            ahead = _after_strip((dx, columns), column, plan.strip, span)
            _drop_strip((dx + column, columns), stage, keep, rows, width, scale, ahead)


@routine
def _sum_parts(plan: Any, dweight: Any, parts: Any, first: int) -> None:
    end = minimum(first + SUM_CHUNK, plan.rank * plan.columns)
    for at in range(first, end, 32):
        total = load_word(parts + at)
        for part in range(1, plan.parts):
            total += load_word(parts + (part * plan.part_size + at))
        store(dweight + at, total)


@routine
def linear_backward(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    parts, count = pointer(element, scratch.shared), plan.schedule.pass_ends[0]
    if chunk < count:
        part = chunk // plan.spans
        left = (chunk - part * plan.spans) * plan.span
        span = left, minimum(left + plan.span, plan.columns)
        start, own_dweight = part * plan.part_rows, parts + part * plan.part_size
        end = minimum(start + plan.part_rows, plan.rows)
        for first in range(start, end, BLOCK_ROWS):
            rows = minimum(BLOCK_ROWS, end - first)
            _backward_block(plan, call, scratch.own, own_dweight, first, rows, span, first != start)
    else:
        _sum_parts(plan, pointer(element, call.dweight), parts, (chunk - count) * SUM_CHUNK)
