"""Masked softmax and its log form. A hidden element's logit is -inf, whatever it held."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.exp import Rate, exp_below, exponent_below, make_rate
from keepbit._gpu.floats import HIDDEN, load_float, lowest, store_float
from keepbit._gpu.softmax.rows import locate_tile, sum_rows
from keepbit._gpu.visibility import load_where, visible_span
from keepbit._gpu.walks import Rows, places


class TileSpan(NamedTuple):
    """A tile's rows, and the columns from `start` up to `stop` that its bounds and band let each see."""

    sheet: tl.tensor
    row: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def load_logits(
    x: Rows,
    where: Rows | None,
    bias: Rows | None,
    scale: tl.tensor,
    span: TileSpan,
    column: tl.tensor,
    length: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # What the span hides is not read, in groups of 16 columns so that the loads stay vectors.
    near = (column >= span.start // 16 * 16) & (column < (span.stop + 15) // 16 * 16)
    in_bounds = near & (column < length)
    values = load_float(places(x, span.sheet, span.row, column), in_bounds, scale.dtype)
    visible = (column >= span.start) & (column < span.stop) & (values != HIDDEN)
    logits = values * scale
    if where is not None:
        visible &= load_where(where, span.sheet, span.row, column, in_bounds, PACKED)
    if bias is not None:
        addend = load_float(places(bias, span.sheet, span.row, column), in_bounds, scale.dtype)
        visible &= addend != HIDDEN
        logits += addend
    return tl.where(visible, logits, HIDDEN)


@triton.jit
def _sum_weights(weights: tl.tensor, STORED: tl.constexpr) -> tl.tuple:
    """Each row's sum as two terms, whose errors lie far below the last place of `STORED`."""
    if STORED.is_fp64():
        # No type is wider. But multiples of 2**-26 add up exactly, and what they leave over is small.
        coarse = (weights + 2.0**26) - 2.0**26
        row_sum, rest = sum_rows(coarse, STORED), sum_rows(weights - coarse, STORED)
    else:
        row_sum = sum_rows(weights, STORED)
        rest = tl.zeros_like(row_sum)
    return row_sum, rest


@triton.jit
def _normalize(
    logits: tl.tensor,
    weights: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rate: Rate,
    LOG: tl.constexpr,
) -> tl.tensor:
    if LOG:
        results = exponent_below(logits, row_max, rate) - tl.log(row_sum.to(logits.dtype))
    else:
        results = weights * (1.0 / row_sum).to(logits.dtype)
    return tl.where(logits == HIDDEN, HIDDEN if LOG else 0.0, results)


@triton.jit(do_not_specialize=["first_program", "low", "high"])
def softmax_kernel(
    first_program: tl.int64,
    x: Rows,
    out: Rows,
    where: Rows | None,
    lengths: Rows | None,
    starts: Rows | None,
    bias: Rows | None,
    row_count: tl.tensor,
    length: tl.tensor,
    low: tl.int64,
    high: tl.int64,
    scale: tl.float64,
    rate_high: tl.float64,
    rate_low: tl.float64,
    STEP: tl.constexpr,
    LOG: tl.constexpr,
    BANDED: tl.constexpr,
    PACKED: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    STORED: tl.constexpr = out.pointer.dtype.element_ty
    scale = tl.full((), scale, COMPUTE)
    rate = make_rate(rate_high, rate_low, STEP, COMPUTE)
    sheet, row, column = locate_tile(first_program, row_count, ROWS, COLUMNS, INDEX, STORED)

    start, stop = visible_span(lengths, starts, sheet, row, row_count, length, low, high, BANDED)
    span = TileSpan(sheet, row, start, stop)

    row_max = lowest(row, COMPUTE)
    if WHOLE:
        logits = load_logits(x, where, bias, scale, span, column, length, PACKED)
        row_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        weights = exp_below(logits, row_max, rate, STORED)
        row_sum, rest = _sum_weights(weights, STORED)
        results = _normalize(logits, weights, row_max, row_sum + rest, rate, LOG)
        store_float(places(out, sheet, row, column), results, (row < row_count) & (column < length))
    else:
        row_max, row_sum = scan_rows(
            x, where, bias, scale, rate, span, column, length, row_max, PACKED, STORED
        )
        first = tl.full((), 0, INDEX)
        while first < length:
            step = first + column
            logits = load_logits(x, where, bias, scale, span, step, length, PACKED)
            results = _normalize(
                logits, exp_below(logits, row_max, rate, STORED), row_max, row_sum, rate, LOG
            )
            store_float(places(out, sheet, row, step), results, (row < row_count) & (step < length))
            first += COLUMNS


@triton.jit
def scan_rows(
    x: Rows,
    where: Rows | None,
    bias: Rows | None,
    scale: tl.tensor,
    rate: Rate,
    span: TileSpan,
    column: tl.tensor,
    length: tl.tensor,
    row_max: tl.tensor,
    PACKED: tl.constexpr,
    STORED: tl.constexpr,
) -> tl.tuple:
    """The maximum and the sum of weights of rows that are longer than the tile."""
    COLUMNS: tl.constexpr = column.shape[1]
    begin, end = tl.min(span.start) // COLUMNS * COLUMNS, tl.max(span.stop)
    if STORED.is_fp64():
        # Each rise of the maximum rounds the sum, which only a narrower type can afford.
        first = begin
        while first < end:
            logits = load_logits(x, where, bias, scale, span, first + column, length, PACKED)
            row_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
            first += COLUMNS
    row_sum, rest = tl.zeros(row_max.shape, tl.float64), tl.zeros(row_max.shape, tl.float64)
    wide_rate = rate.high.to(tl.float64) + rate.low.to(tl.float64)
    first = begin
    while first < end:
        logits = load_logits(x, where, bias, scale, span, first + column, length, PACKED)
        new_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        shrink = tl.exp((row_max.to(tl.float64) - new_max.to(tl.float64)) * rate.step * rate.step * wide_rate)
        step_sum, step_rest = _sum_weights(exp_below(logits, new_max, rate, STORED), STORED)
        row_max, row_sum, rest = new_max, row_sum * shrink + step_sum, rest + step_rest
        first += COLUMNS
    return row_max, row_sum + rest
