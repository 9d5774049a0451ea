"""Row-major matrices, and views of them."""

from typing import NamedTuple

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import add_lanes, item_size, multiply_add, splat
from keepbit._cpu.simd.loops import Variable, vector_steps
from keepbit._cpu.simd.memory import fill_bytes
from keepbit._cpu.simd.values import Pointer, Scalar


class Matrix(NamedTuple):
    start: Pointer
    pitch: int  # elements from one row to the next
    rows: int
    columns: int


@traced
def row_of(matrix: Matrix, row: int) -> Pointer:
    return matrix.start + row * matrix.pitch


@traced
def rows_of(matrix: Matrix, first: int, count: int) -> Matrix:
    return matrix._replace(start=row_of(matrix, first), rows=count)


@traced
def columns_of(matrix: Matrix, first: int, count: int) -> Matrix:
    return matrix._replace(start=matrix.start + first, columns=count)


@traced
def clear(matrix: Matrix) -> None:
    """Set whole rows to 0, with their padding."""
    fill_bytes(matrix.start, 0, matrix.rows * matrix.pitch * item_size(matrix.start))


@traced
def scale_row(matrix: Matrix, row: int, factor: Scalar) -> None:
    """The row is padded to whole vectors."""
    values = row_of(matrix, row)
    for step in vector_steps(values, 0, matrix.columns):
        step.store(values, step.load(values) * factor)


@traced
def dot(left: Pointer, right: Pointer, size: int, *later_rows: Pointer) -> Scalar:
    """Of two rows that are padded with zeros to whole vectors. The `later_rows` are prefetched meanwhile."""
    total = Variable(splat(0.0, left))
    for step in vector_steps(left, 0, size):
        step.prefetch(*later_rows)
        for first, second in zip(step.load(left).split(), step.load(right).split(), strict=True):
            total.value = multiply_add(first, second, total.value)
    return add_lanes(total.value)
