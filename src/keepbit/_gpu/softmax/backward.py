"""The gradient of masked softmax and of its log form."""

import triton
import triton.language as tl

from keepbit._gpu.floats import from_pattern, widen
from keepbit._gpu.softmax.rows import TileSpan, in_rows, load_tile, open_span, store_tile
from keepbit._gpu.sums import add_sums, empty_sum, sum_rows
from keepbit._gpu.walks import Rows


@triton.jit
def _load_visible(y: Rows, dy: Rows, span: TileSpan, first: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Which elements are visible, `y` and `dy`, and the terms of the sum that each row shares."""
    in_bounds = in_rows(span, first)
    results = widen(load_tile(y, span, first, in_bounds), FORM.compute)
    gradients = widen(load_tile(dy, span, first, in_bounds), FORM.compute)
    visible = in_bounds & (results != (float("-inf") if FORM.log else 0.0))
    return visible, results, gradients, tl.where(visible, gradients if FORM.log else gradients * results, 0.0)


@triton.jit
def _gradient(
    visible: tl.tensor, y: tl.tensor, dy: tl.tensor, row_sum: tl.tensor, factor: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    dlogits = tl.fma(tl.exp(y), -row_sum, dy) if FORM.log else y * (dy - row_sum)
    return tl.where(visible, dlogits * FORM.step * FORM.step * factor, 0.0)


@triton.jit(do_not_specialize=["first_program", "factor"])
def softmax_backward_kernel(
    first_program: tl.int64,
    y: Rows,
    dy: Rows,
    out: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    factor: tl.int64,
    FORM: tl.constexpr,
) -> None:
    STORED: tl.constexpr = y.pointer.dtype.element_ty
    factor = from_pattern(factor, FORM.compute)
    span = open_span(first_program, y, row_count, length, FORM)
    if FORM.whole:
        visible, results, gradients, terms = _load_visible(y, dy, span, 0, FORM)
        dx = _gradient(visible, results, gradients, sum_rows(terms, STORED).high, factor, FORM)
        store_tile(out, span, 0, dx)
    else:
        row_sum = empty_sum(span.row.to(FORM.compute))
        for writing in tl.static_range(2):
            first = tl.full((), 0, FORM.index)
            while first < length + span.lead:
                visible, results, gradients, terms = _load_visible(y, dy, span, first, FORM)
                if writing:
                    dx = _gradient(visible, results, gradients, row_sum.high, factor, FORM)
                    store_tile(out, span, first, dx)
                else:
                    row_sum = add_sums(row_sum, sum_rows(terms, STORED))
                first += FORM.columns
