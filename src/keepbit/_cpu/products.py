"""Matrix products on padded scratch. Up to six rows of one panel of columns are summed in registers."""

from typing import NamedTuple

from keepbit._cpu.lookahead import fetch_some
from keepbit._cpu.matrices import Matrix, columns_of, row_of, rows_of
from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import align_down, lanes, minimum, multiply_add, splat
from keepbit._cpu.simd.memory import load_like, store
from keepbit._cpu.simd.values import Index, Pointer, Vector
from keepbit._cpu.stages import transpose_square

SET, ADD = False, True

# Six rows of these, one row of the right matrix and a broadcast fill the registers.
_PANEL_REGISTERS = 4 if target.REGISTERS == 32 and target.VECTOR_BITS < 512 else 2
# Two panels at once take fewer loads for each product.
_HAS_DOUBLE_PANELS = target.REGISTERS == 32 and _PANEL_REGISTERS == 2
_UNROLL = 4
# Double panels are so few that one fetch for each would leave the lookahead unfinished.
_ROWS_A_FETCH = 16


class Transposed(NamedTuple):
    """A left factor that is read by columns, where it lies."""

    matrix: Matrix


Factor = Matrix | Transposed


@traced
def panel_width(like: Pointer) -> int:
    return _PANEL_REGISTERS * lanes(like)


@traced
def _zeros(like: Pointer, rows: int, panels: int = 1) -> Vector:
    """The sums for `rows` rows of a panel, or for six of two."""
    return splat(0.0, like, rows * panels * _PANEL_REGISTERS)


def _split_rows(sums: Vector) -> list[Vector]:
    count = max(len(sums.registers) // 6, _PANEL_REGISTERS)
    starts = range(0, len(sums.registers), count)
    return [Vector(sums.element, sums.width, sums.registers[at : at + count]) for at in starts]


@traced
def _columns_in(sums: Vector) -> int:
    return _split_rows(sums)[0].lanes


@traced
def _from(factor: Factor, row: int, column: int) -> Factor:
    """The factor with its corner moved to `[row, column]`. Products never read a left factor's size."""
    if isinstance(factor, Transposed):
        return Transposed(_from(factor.matrix, column, row))
    return factor._replace(start=row_of(factor, row) + column)


def _element(factor: Factor, row: int) -> Vector:
    """`factor[row, 0]`."""
    return factor.matrix.start[row] if isinstance(factor, Transposed) else row_of(factor, row)[0]


@traced
def _add_outer_products(
    sums: Vector, left: Factor, right: Matrix, count: int
) -> tuple[Vector, Factor, Matrix]:
    """Add `count` columns of `left` times as many rows of `right`. Return the sums, and the rest of both."""
    rows = _split_rows(sums)
    for _ in range(count):
        right_row = load_like(right.start, rows[0])
        rows = [multiply_add(_element(left, number), right_row, row) for number, row in enumerate(rows)]
        left, right = _from(left, 0, 1), rows_of(right, 1, right.rows - 1)
    return (
        Vector(sums.element, sums.width, [register for row in rows for register in row.registers]),
        left,
        right,
    )


@traced
def _store_sums(result: Matrix, column: int, sums: Vector, adding: bool) -> None:
    for number, row in enumerate(_split_rows(sums)):
        place = row_of(result, number) + column
        store(place, row + load_like(place, row) if adding else row)


@routine
def _multiply_rows(
    result: Matrix, left: Factor, right: Matrix, adding: bool, lookahead: Pointer, zeros: Vector
) -> None:
    """Each panel sums from zero, which rounds less than adding on to the result term by term."""
    column, width = 0, _columns_in(zeros)
    while column < result.columns:
        if not _HAS_DOUBLE_PANELS:
            fetch_some(lookahead)
        sums, rest, panel = zeros, left, columns_of(right, column, width)
        while panel.rows >= _UNROLL:
            if _HAS_DOUBLE_PANELS and panel.rows & (_ROWS_A_FETCH - 1) < _UNROLL:
                fetch_some(lookahead)
            sums, rest, panel = _add_outer_products(sums, rest, panel, _UNROLL)
        while panel.rows > 0:
            sums, rest, panel = _add_outer_products(sums, rest, panel, 1)
        if adding:
            _store_sums(result, column, sums, ADD)
        else:
            _store_sums(result, column, sums, SET)
        column += width


@routine
def _multiply_six_rows(result: Matrix, left: Factor, right: Matrix, adding: bool, lookahead: Pointer) -> None:
    done = 0
    if _HAS_DOUBLE_PANELS:
        panel = panel_width(result.start)
        done = align_down(result.columns + panel - 1, 2 * panel)
        _multiply_rows(
            columns_of(result, 0, done), left, right, adding, lookahead, _zeros(result.start, 6, 2)
        )
    rest = columns_of(result, done, result.columns - done)
    _multiply_rows(
        rest, left, columns_of(right, done, rest.columns), adding, lookahead, _zeros(result.start, 6)
    )


@routine
def _multiply_stripe(result: Matrix, left: Factor, right: Matrix, adding: bool, lookahead: Pointer) -> None:
    while result.rows > 0:
        remaining = (result.rows + 1) & -2
        # Two rows are too few to hide the latency, so the last eight go as four and four.
        if remaining >= 6 and remaining != 8:
            _multiply_six_rows(result, left, right, adding, lookahead)
            done = 6
        elif remaining >= 4:
            _multiply_rows(result, left, right, adding, lookahead, _zeros(result.start, 4))
            done = 4
        else:
            _multiply_rows(result, left, right, adding, lookahead, _zeros(result.start, 2))
            done = 2
        result, left = rows_of(result, done, result.rows - done), _from(left, done, 0)


@traced
def _stripe_width(left: Factor, result: Matrix) -> Index:
    """A stripe of the right factor stays in the nearest cache, while all the left passes by.

    A left factor that is read by columns is slow to fetch, so it passes only once.
    """
    if isinstance(left, Transposed):
        return result.columns
    return panel_width(result.start) * (2 if _HAS_DOUBLE_PANELS else 1)


@hot_routine
def matmul(result: Matrix, left: Factor, right: Matrix, adding: bool, lookahead: Pointer) -> None:
    """`SET` the result to `left @ right`, or `ADD` that to it. The `lookahead` may be null.

    The result's rows are rounded up to an even number, and its columns to whole panels.
    """
    column = 0
    while column < result.columns:
        width = minimum(_stripe_width(left, result), result.columns - column)
        stripe = columns_of(right, column, width)
        _multiply_stripe(columns_of(result, column, width), left, stripe, adding, lookahead)
        column += width


@hot_routine
def transpose(result: Matrix, source: Matrix) -> None:
    """Make a right factor. The result's rows are rounded up to whole vectors, and its columns to panels."""
    side, width = lanes(result.start), panel_width(result.start)
    for column in range(0, (result.columns + width - 1) & -width, side):
        for row in range(0, result.rows, side):
            corner = row_of(result, row) + column, result.pitch
            transpose_square(corner, (row_of(source, column) + row, source.pitch), side)
