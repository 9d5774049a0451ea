"""Masked softmax and its log form. A hidden element's logit is -inf, whatever it held."""

import triton
import triton.language as tl

from keepbit._gpu.exp import RATE_PARAMETERS, Rate, exp_below, exponent_below, make_rate
from keepbit._gpu.floats import HIDDEN, divide, from_pattern, lowest, widen
from keepbit._gpu.softmax.rows import TileSpan, columns_at, load_tile, open_span, store_tile
from keepbit._gpu.sums import Sum, add_sums, empty_sum, sum_rows, times
from keepbit._gpu.visibility import load_where, visible_span
from keepbit._gpu.walks import Rows


@triton.jit
def load_logits(
    x: Rows,
    where: Rows | None,
    bias: Rows | None,
    scale: tl.tensor | None,
    span: TileSpan,
    first: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    column = columns_at(span, first)
    # What the span hides is not read, in groups of 16 columns so that the loads stay vectors.
    near = (column >= span.start // 16 * 16) & (column < (span.stop + 15) // 16 * 16)
    in_bounds = near & (column < span.length)
    values = widen(load_tile(x, span, first, in_bounds), FORM.compute)
    visible = (column >= span.start) & (column < span.stop) & (values != HIDDEN)
    logits = values if scale is None else values * scale
    if FORM.packed:
        visible &= load_where(where, span.sheet, span.row, column, in_bounds, FORM.packed)
    elif where is not None:
        visible &= load_tile(where, span, first, in_bounds) != 0
    if bias is not None:
        addend = widen(load_tile(bias, span, first, in_bounds), FORM.compute)
        visible &= addend != HIDDEN
        logits += addend
    return tl.where(visible, logits, HIDDEN)


@triton.jit
def _normalize(
    logits: tl.tensor, weights: tl.tensor, row_max: tl.tensor, row_sum: Sum, rate: Rate, FORM: tl.constexpr
) -> tl.tensor:
    if FORM.log:
        results = exponent_below(logits, row_max, rate) - tl.log(row_sum.high)
    else:
        results = weights * divide(tl.full((), 1, logits.dtype), row_sum.high)
    return tl.where(logits == HIDDEN, HIDDEN if FORM.log else 0.0, results)


@triton.jit(do_not_specialize=["first_program", "low", "high", "scale", *RATE_PARAMETERS])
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
    scale: tl.int64,
    rate_high: tl.int64,
    rate_low: tl.int64,
    FORM: tl.constexpr,
) -> None:
    STORED: tl.constexpr = out.pointer.dtype.element_ty
    scale, rate = from_pattern(scale, FORM.compute), make_rate(rate_high, rate_low, FORM)
    own = open_span(first_program, x, row_count, length, FORM)
    start, stop = visible_span(lengths, starts, own.sheet, own.row, row_count, length, low, high, FORM.banded)
    span = TileSpan(own.sheet, own.row, own.is_row, own.lanes, own.lead, own.length, start, stop)
    if FORM.whole:
        logits = load_logits(x, where, bias, scale, span, 0, FORM)
        row_max = tl.maximum(lowest(span.row, FORM.compute), tl.max(logits, 1, keep_dims=True))
        weights = exp_below(logits, row_max, rate, STORED)
        store_tile(out, span, 0, _normalize(logits, weights, row_max, sum_rows(weights, STORED), rate, FORM))
    else:
        row_max, row_sum = scan_rows(x, where, bias, scale, rate, span, FORM, STORED)
        first = tl.full((), 0, FORM.index)
        while first < length + span.lead:
            logits = load_logits(x, where, bias, scale, span, first, FORM)
            weights = exp_below(logits, row_max, rate, STORED)
            store_tile(out, span, first, _normalize(logits, weights, row_max, row_sum, rate, FORM))
            first += FORM.columns


@triton.jit
def scan_rows(
    x: Rows,
    where: Rows | None,
    bias: Rows | None,
    scale: tl.tensor | None,
    rate: Rate,
    span: TileSpan,
    FORM: tl.constexpr,
    STORED: tl.constexpr,
) -> tl.tuple:
    """The maximum and the sum of weights of rows of any length. An empty row's maximum is the lowest number.

    To shrink the sum at each rise of the maximum would round it again and again. So it is kept relative to an
    earlier maximum, its `base`, until one step outweighs it all.
    """
    first, end = tl.min(span.start) // FORM.columns * FORM.columns, tl.max(span.stop) + span.lead
    row_max = lowest(span.row, FORM.compute)
    base, total = row_max, empty_sum(row_max)
    while first < end:
        logits = load_logits(x, where, bias, scale, span, first, FORM)
        row_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        step = sum_rows(exp_below(logits, row_max, rate, STORED), STORED)
        shrink = exp_below(base, row_max, rate, STORED)
        if STORED.primitive_bitwidth == 16:  # float32 has digits to spare
            base, total = row_max, Sum(tl.fma(total.high, shrink, step.high), total.low)
        else:
            moves = (total.high * shrink < step.high) | (shrink < 2.0**-30)  # or else it could overflow
            growth = divide(tl.full((), 1, shrink.dtype), tl.where(moves, 1.0, shrink))
            base = tl.where(moves, row_max, base)
            total = add_sums(times(total, tl.where(moves, shrink, 1.0)), times(step, growth))
        first += FORM.columns
    return row_max, times(total, exp_below(base, row_max, rate, STORED))
