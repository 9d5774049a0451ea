"""One head's `q`, `k`, `v` or gradient: its rows, and their products."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.attention.plan import SHORTEST_SIDE
from keepbit._gpu.floats import is_finite, narrow, round_to_tf32, store_float, widen
from keepbit._gpu.launch import INTERPRETED
from keepbit._gpu.walks import Rows, in_units, places


class Matrix(NamedTuple):
    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.constexpr_function
def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), SHORTEST_SIDE)


@triton.jit
def matrix_of(rows: Rows, sheet: tl.tensor) -> Matrix:
    walk = rows.walk
    return Matrix(places(rows, sheet, 0, 0), in_units(walk.row_stride, walk.unit), walk.column_stride)


@triton.jit
def _places(matrix: Matrix, row: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, padded(SIZE)).to(row.dtype)[None, :]
    pointers = matrix.pointer + (row[:, None] * matrix.row_stride + column * matrix.column_stride)
    in_bounds = wanted[:, None]
    if padded(SIZE) != SIZE:
        in_bounds &= column < SIZE
    return pointers, in_bounds


@triton.jit
def load_rows(matrix: Matrix, row: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """As a product's operand, with zeros for the rows that are not `wanted`, and past `SIZE`."""
    pointers, in_bounds = _places(matrix, row, wanted, SIZE)
    values = tl.load(pointers, mask=in_bounds, other=0.0)
    if INTERPRETED:  # it has no arithmetic in bfloat16
        values = widen(values, tl.float32)
    return values


@triton.jit
def store_rows(
    matrix: Matrix, row: tl.tensor, wanted: tl.tensor, values: tl.tensor, SIZE: tl.constexpr
) -> None:
    pointers, in_bounds = _places(matrix, row, wanted, SIZE)
    store_float(pointers, values, in_bounds)


@triton.jit
def only_rows(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Zeros for the other rows. They may hold NaN, which a weight of 0 would not cancel."""
    return tl.where(wanted[:, None], values, 0.0)


@triton.jit
def only_finite(values: tl.tensor) -> tl.tensor:
    """For a factor whose NaN or infinity has shown in the logits already, where hiding removes it."""
    return tl.where(is_finite(values), values, 0.0)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor | None, FORM: tl.constexpr) -> tl.tensor:
    if FORM.precision == "tf32":  # tensor cores would cut off the last bits, and so shrink every product
        left, right = round_to_tf32(left), round_to_tf32(right)
    return tl.dot(left, right, total, input_precision=FORM.precision)


@triton.jit
def row_products(down: tl.tensor, across: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Of each row of `down` with each row of `across`, in float32."""
    return _product(down, tl.trans(across), None, FORM)


@triton.jit
def add_weighted_rows(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, STORED: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """`total + weights @ rows`. Tensor cores take the weights in the rows' `STORED` type."""
    weights = narrow(weights, STORED)
    if INTERPRETED:
        weights = widen(weights, tl.float32)
    return _product(weights, rows, total, FORM)
