"""The gradient of masked softmax and of its log form."""

import triton
import triton.language as tl

from keepbit._gpu.floats import load_float, store_float
from keepbit._gpu.softmax.rows import locate_tile, sum_rows
from keepbit._gpu.walks import Rows, places


@triton.jit
def _load_visible(
    y: Rows,
    dy: Rows,
    sheet: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    in_bounds: tl.tensor,
    LOG: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """Which elements are visible, `y` and `dy`, and the terms of the sum that each row shares."""
    results = load_float(places(y, sheet, row, column), in_bounds, COMPUTE)
    gradients = load_float(places(dy, sheet, row, column), in_bounds, COMPUTE)
    visible = in_bounds & (results != (float("-inf") if LOG else 0.0))
    return visible, results, gradients, tl.where(visible, gradients if LOG else gradients * results, 0.0)


@triton.jit
def _gradient(
    visible: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    row_sum: tl.tensor,
    factor: tl.tensor,
    STEP: tl.constexpr,
    LOG: tl.constexpr,
) -> tl.tensor:
    row_sum = row_sum.to(y.dtype)
    dlogits = tl.fma(tl.exp(y), -row_sum, dy) if LOG else y * (dy - row_sum)
    return tl.where(visible, dlogits * STEP * STEP * factor, 0.0)


@triton.jit(do_not_specialize=["first_program"])
def softmax_backward_kernel(
    first_program: tl.int64,
    y: Rows,
    dy: Rows,
    out: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    factor: tl.float64,
    STEP: tl.constexpr,
    LOG: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    STORED: tl.constexpr = y.pointer.dtype.element_ty
    factor = tl.full((), factor, COMPUTE)
    sheet, row, column = locate_tile(first_program, row_count, ROWS, COLUMNS, INDEX, STORED)
    if WHOLE:
        in_bounds = (row < row_count) & (column < length)
        visible, results, gradients, terms = _load_visible(y, dy, sheet, row, column, in_bounds, LOG, COMPUTE)
        dx = _gradient(visible, results, gradients, sum_rows(terms, STORED), factor, STEP, LOG)
        store_float(places(out, sheet, row, column), dx, in_bounds)
    else:
        row_sum = tl.zeros((ROWS, 1), tl.float64)
        for writing in tl.static_range(2):
            first = tl.full((), 0, INDEX)
            while first < length:
                step = first + column
                in_bounds = (row < row_count) & (step < length)
                visible, results, gradients, terms = _load_visible(
                    y, dy, sheet, row, step, in_bounds, LOG, COMPUTE
                )
                if writing:
                    dx = _gradient(visible, results, gradients, row_sum, factor, STEP, LOG)
                    store_float(places(out, sheet, row, step), dx, in_bounds)
                else:
                    row_sum += sum_rows(terms, STORED)
                first += COLUMNS
