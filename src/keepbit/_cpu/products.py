"""Matrix products on packed scratch, with a tile of the result held in registers.

A matrix is (pointer, elements from one row to the next).
"""

from typing import Any

from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import NO, YES, hot_routine, routine, traced
from keepbit._cpu.simd.lanes import lanes, multiply_add, splat
from keepbit._cpu.simd.memory import load, load_like, read, store
from keepbit._cpu.simd.values import Pointer, Value
from keepbit._cpu.stages import transpose_square

AS_IS, TRANSPOSED = NO, YES

# Six rows of these, one row of the right matrix and a broadcast fill the registers.
_PANEL_REGISTERS = 4 if target.REGISTERS == 32 and target.VECTOR_BITS < 512 else 2
_UNROLL = 4

Matrix = tuple[Pointer, Value]


@traced
def panel_width(model: Pointer) -> int:
    """Products work on whole panels of this many columns."""
    return _PANEL_REGISTERS * lanes(model)


@traced
def _empty_tile(model: Pointer, rows: int) -> Value:
    return splat(0.0, model, rows * _PANEL_REGISTERS)


def _rows_of(tile: Value) -> list[Value]:
    starts = range(0, len(tile.registers), _PANEL_REGISTERS)
    return [Value(tile.element, tile.width, tile.registers[at : at + _PANEL_REGISTERS]) for at in starts]


@traced
def _add_products(tile: Value, left: Matrix, right: Matrix, transposed: bool, steps: int) -> Any:
    """Add `steps` outer products to the tile, and return it with both matrices moved on."""
    (source, left_pitch), (panel, right_pitch), rows = left, right, _rows_of(tile)
    row_stride, step_stride = (1, left_pitch) if transposed else (left_pitch, 1)
    for _ in range(steps):
        columns = load(panel, _PANEL_REGISTERS)
        rows = [
            multiply_add(read(source, number * row_stride), columns, row) for number, row in enumerate(rows)
        ]
        source, panel = source + step_stride, panel + right_pitch
    registers = [register for row in rows for register in row.registers]
    return Value(tile.element, tile.width, registers), (source, left_pitch), (panel, right_pitch)


@traced
def _put_tile(result: Matrix, tile: Value, adding: bool) -> None:
    for number, row in enumerate(_rows_of(tile)):
        place = result[0] + number * result[1]
        store(place, row + load_like(place, row) if adding else row)


@traced
def _from_row(matrix: Matrix, row: Any, transposed: bool) -> Matrix:
    return matrix[0] + (row if transposed else row * matrix[1]), matrix[1]


@routine
def _multiply_rows(result: Any, left: Any, right: Any, sizes: Any, transposed: Any, empty: Any) -> None:
    """Each tile sums from zero, which rounds less than adding on to the result term by term."""
    columns, depth, adding = sizes
    column = 0
    while column < columns:
        tile, own_left, own_right, remaining = empty, left, (right[0] + column, right[1]), depth
        while remaining >= _UNROLL:
            tile, own_left, own_right = _add_products(tile, own_left, own_right, transposed, _UNROLL)
            remaining -= _UNROLL
        while remaining > 0:
            tile, own_left, own_right = _add_products(tile, own_left, own_right, transposed, 1)
            remaining -= 1
        if adding:
            _put_tile((result[0] + column, result[1]), tile, True)
        else:
            _put_tile((result[0] + column, result[1]), tile, False)
        column += panel_width(result[0])


@hot_routine
def multiply(result: Any, left: Any, right: Any, rows: int, sizes: Any, transposed: Any) -> None:
    """Set `result` to `left @ right`, or add that to it. `sizes` is (columns, depth, adding).

    Rows are rounded up to an even number, and columns to whole panels.
    """
    row = 0
    while row < rows:
        own_result, own_left = _from_row(result, row, False), _from_row(left, row, transposed)
        remaining = (rows - row + 1) & -2
        # Two rows are too few to hide the latency, so the last eight go as four and four.
        if remaining >= 6 and remaining != 8:
            _multiply_rows(own_result, own_left, right, sizes, transposed, _empty_tile(result[0], 6))
            row += 6
        elif remaining >= 4:
            _multiply_rows(own_result, own_left, right, sizes, transposed, _empty_tile(result[0], 4))
            row += 4
        else:
            _multiply_rows(own_result, own_left, right, sizes, transposed, _empty_tile(result[0], 2))
            row += 2


@hot_routine
def transpose_matrix(destination: Any, source: Any, rows: int, columns: int) -> None:
    """Both sizes, which are the source's, are rounded up to whole vectors."""
    step = lanes(source[0])
    for row in range(0, rows, step):
        for column in range(0, columns, step):
            corner = destination[0] + (column * destination[1] + row), destination[1]
            transpose_square(corner, (source[0] + (row * source[1] + column), source[1]), step)
