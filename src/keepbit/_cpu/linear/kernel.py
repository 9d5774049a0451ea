"""The narrow linear layer's kernels. `keepbit._cpu.linear.plan` describes their blocks and strips.

y       = drop(x) @ weight.T
dweight = dy.T @ drop(x)
dx      = drop(dy @ weight)
"""

from keepbit._cpu.bits import drop_word, load_word, prefetch_word
from keepbit._cpu.linear.plan import (
    BLOCK_ROWS,
    FORWARD_STRIP,
    SUM_CHUNK,
    TILE_RANKS,
    BackwardPlan,
    ForwardPlan,
    LinearCall,
)
from keepbit._cpu.matrices import Matrix, clear, columns_of, row_of, rows_of
from keepbit._cpu.philox import draw_words, list_words, stream_in
from keepbit._cpu.products import SET, Transposed, matmul
from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import add_lanes, divide, item_size, minimum, multiply_add, select, splat
from keepbit._cpu.simd.loops import Variable, vector_steps
from keepbit._cpu.simd.memory import copy_bytes, pointer, store
from keepbit._cpu.simd.values import F32, I64, U32, Element, Pointer
from keepbit._cpu.threads.records import Scratch

_TILE_ROWS = 4 if target.REGISTERS == 32 else 3


@traced
def _dense(place: int, rows: int, columns: int) -> Matrix:
    return Matrix(pointer(F32, place), columns, rows, columns)


@traced
def _mask_strip(words: Pointer, columns: int, first: int, width: int) -> Matrix:
    """The mask words for one strip of a block that has `columns` in all."""
    return Matrix(words + (first >> 5), columns >> 5, BLOCK_ROWS, width >> 5)


@traced
def _next_strip(block: Matrix, column: int, left: int, right: int) -> Matrix:
    """The block from `column` on. Once that reaches `right`, the block below it from `left` on."""
    return block._replace(start=block.start + select(column < right, column, BLOCK_ROWS * block.pitch + left))


@hot_routine
def _drop_strip(out: Matrix, x: Matrix, keep: Matrix, keep_scale: float, to_prefetch: Matrix) -> None:
    """Rows of a strip lie too far apart for the processor to foresee, so the next strip is prefetched."""
    scale = splat(keep_scale, x.start)
    for row in range(x.rows):
        source, destination, words = row_of(x, row), row_of(out, row), row_of(keep, row)
        for word in range(keep.columns):
            prefetch_word(row_of(to_prefetch, row) + 32 * word)
            store(destination + 32 * word, drop_word(load_word(source + 32 * word), words[word], scale))


@traced
def _add_tile(y: Matrix, x: Matrix, weight: Matrix, first_row: int, first_rank: int) -> None:
    """Add one tile of `x @ weight.T` to `y`, which is padded. Ranks past the last repeat it."""
    x_rows = [row_of(x, first_row + row) for row in range(_TILE_ROWS)]
    weight_rows = [row_of(weight, minimum(first_rank + rank, weight.rows - 1)) for rank in range(TILE_RANKS)]
    sums = [[Variable(splat(0.0, x.start)) for _ in x_rows] for _ in weight_rows]
    for step in vector_steps(x.start, 0, x.columns, registers=1):
        inputs = [step.load(row) for row in x_rows]
        for weight_row, totals in zip(weight_rows, sums, strict=True):
            weights = step.load(weight_row)
            for values, total in zip(inputs, totals, strict=True):
                total.value = multiply_add(values, weights, total.value)
    for rank, totals in enumerate(sums):
        for row, total in enumerate(totals):
            row_of(y, first_row + row)[first_rank + rank] += add_lanes(total.value)


@hot_routine
def _add_dot_products(y: Matrix, x: Matrix, weight: Matrix) -> None:
    """`y += x @ weight.T`. Lanes run along the rows, since a rank may not fill one vector."""
    for row in range(0, x.rows, _TILE_ROWS):
        for rank in range(0, weight.rows, TILE_RANKS):
            _add_tile(y, x, weight, row, rank)


@routine
def linear(plan: ForwardPlan, call: LinearCall, chunk: int, scratch: Scratch, element: Element) -> None:
    """A chunk is one block of rows."""
    first_row, columns, rank = chunk * BLOCK_ROWS, plan.columns, plan.rank
    rows = minimum(BLOCK_ROWS, plan.rows - first_row)
    x = rows_of(_dense(call.x, plan.rows, columns), first_row, rows)
    y, weight = rows_of(_dense(call.y, plan.rows, rank), first_row, rows), _dense(call.weight, rank, columns)

    stream = stream_in(plan.stream, scratch.own + plan.buffers.stream)
    words = list_words(stream, 0, first_row * columns, rows * columns)
    draw_words(stream, words, call)
    if call.bits != 0:
        copy_bytes(call.bits + (first_row * columns >> 3), stream.words, 4 * words)

    stage = _dense(scratch.own + plan.buffers.dropped, rows, minimum(columns, FORWARD_STRIP))
    sums = _dense(scratch.own + plan.buffers.sums, BLOCK_ROWS, plan.padded_rank)
    clear(sums)
    for column in range(0, columns, FORWARD_STRIP):
        width = minimum(FORWARD_STRIP, columns - column)
        dropped, keep = columns_of(stage, 0, width), _mask_strip(stream.words, columns, column, width)
        next_x = _next_strip(x, column + width, 0, columns)
        _drop_strip(dropped, columns_of(x, column, width), keep, call.keep_scale, next_x)
        _add_dot_products(sums, dropped, columns_of(weight, column, width))
    for row in range(rows):
        copy_bytes(row_of(y, row), row_of(sums, row), rank * item_size(element))


@routine
def _backward_part(plan: BackwardPlan, call: LinearCall, scratch: Scratch, part: int, left: int) -> None:
    """Work through one part's rows, in the span of columns that starts at `left`."""
    columns, rank, right = plan.columns, plan.rank, minimum(left + plan.span, plan.columns)
    start, end = part * plan.part_rows, minimum((part + 1) * plan.part_rows, plan.rows)
    weight, no_lookahead = _dense(call.weight, rank, columns), pointer(I64, 0)
    dweight = _dense(scratch.shared + part * plan.part_size * item_size(F32), rank, columns)
    for first_row in range(start, end, BLOCK_ROWS):
        rows = minimum(BLOCK_ROWS, end - first_row)
        x = rows_of(_dense(call.x, plan.rows, columns), first_row, rows)
        dx = rows_of(_dense(call.dx, plan.rows, columns), first_row, rows)
        words = pointer(U32, call.bits + (first_row * columns >> 3))
        dy = _dense(scratch.own + plan.buffers.dy, rows, rank)  # a copy, which the products may read past
        copy_bytes(dy.start, pointer(F32, call.dy) + first_row * rank, rows * rank * item_size(F32))
        for column in range(left, right, plan.strip):
            width = minimum(plan.strip, right - column)
            stage = Matrix(pointer(F32, scratch.own + plan.buffers.stage), plan.strip, rows, width)
            keep = _mask_strip(words, columns, column, width)
            if call.dweight != 0:
                next_x = _next_strip(x, column + width, left, right)
                _drop_strip(stage, columns_of(x, column, width), keep, call.keep_scale, next_x)
                adding = first_row != start
                matmul(columns_of(dweight, column, width), Transposed(dy), stage, adding, no_lookahead)
            if call.dx != 0:
                matmul(stage, dy, columns_of(weight, column, width), SET, no_lookahead)
                next_dx = _next_strip(dx, column + width, left, right)
                _drop_strip(columns_of(dx, column, width), stage, keep, call.keep_scale, next_dx)


@routine
def _sum_parts(plan: BackwardPlan, dweight: Pointer, parts: Pointer, first: int) -> None:
    end = minimum(first + SUM_CHUNK, plan.rank * plan.columns)
    for at in range(first, end, 32):
        total = load_word(parts + at)
        for part in range(1, plan.parts):
            total += load_word(parts + (part * plan.part_size + at))
        store(dweight + at, total)


@routine
def linear_backward(
    plan: BackwardPlan, call: LinearCall, chunk: int, scratch: Scratch, element: Element
) -> None:
    first_pass_end = plan.schedule.pass_ends[0]
    if chunk < first_pass_end:
        part, span = divide(chunk, plan.spans)
        _backward_part(plan, call, scratch, part, span * plan.span)
    else:
        first = (chunk - first_pass_end) * SUM_CHUNK
        _sum_parts(plan, pointer(element, call.dweight), pointer(element, scratch.shared), first)
