"""Log-probability with entropy, its gradient, and sampling. Each steps along its rows a tile at a time."""

import triton
import triton.language as tl

from keepbit._gpu.exp import Rate, exp_below, exponent_below, make_rate, times_rate
from keepbit._gpu.floats import HIDDEN, lowest, store_float
from keepbit._gpu.softmax.forward import TileSpan, load_logits, scan_rows
from keepbit._gpu.softmax.rows import locate_tile, sum_rows
from keepbit._gpu.walks import Rows, places
from keepbit._operators.choice import LOWEST_LOG

_LOWEST_LOG = tl.constexpr(LOWEST_LOG)


@triton.jit
def _locate(
    first_program: tl.tensor,
    x: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """The tile's span, its first columns, and which of its rows exist."""
    sheet, row, column = locate_tile(
        first_program, row_count, ROWS, COLUMNS, INDEX, x.pointer.dtype.element_ty
    )
    start, is_row = tl.zeros_like(row), row < row_count
    return TileSpan(sheet, row, start, tl.where(is_row, start + length, 0)), column, is_row


@triton.jit
def _logits(
    x: Rows,
    where: Rows | None,
    rate: Rate,
    span: TileSpan,
    column: tl.tensor,
    length: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tensor:
    return load_logits(x, where, None, tl.full((), 1, rate.high.dtype), span, column, length, PACKED)


@triton.jit
def _scan(
    x: Rows,
    where: Rows | None,
    rate: Rate,
    span: TileSpan,
    column: tl.tensor,
    length: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """Each row's maximum, and its sum of weights in float64. An empty row's maximum is the lowest number."""
    COMPUTE: tl.constexpr = rate.high.dtype
    row_max = lowest(span.row, COMPUTE)
    return scan_rows(
        x, where, None, tl.full((), 1, COMPUTE), rate, span, column, length, row_max, PACKED, COMPUTE
    )


@triton.jit
def _log_weights(logits: tl.tensor, row_max: tl.tensor, rate: Rate) -> tl.tensor:
    """Never -inf, so that a weight of 0 times this is 0."""
    shifted = exponent_below(logits, row_max, rate)
    return tl.where(shifted < _LOWEST_LOG, _LOWEST_LOG, shifted)


@triton.jit
def _number(numbers: Rows, span: TileSpan, place: tl.constexpr, is_row: tl.tensor) -> tl.tensor:
    return tl.load(places(numbers, span.sheet, span.row, place), mask=is_row, other=0)


@triton.jit
def _store_number(
    numbers: Rows, span: TileSpan, place: tl.constexpr, values: tl.tensor, is_row: tl.tensor
) -> None:
    tl.store(
        places(numbers, span.sheet, span.row, place), values.to(numbers.pointer.dtype.element_ty), mask=is_row
    )


@triton.jit(do_not_specialize=["first_program"])
def choice_kernel(
    first_program: tl.int64,
    x: Rows,
    where: Rows | None,
    index: Rows | None,
    log_prob: Rows | None,
    entropy: Rows,
    stats: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    rate_high: tl.float64,
    rate_low: tl.float64,
    STEP: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, STEP, COMPUTE)
    span, column, is_row = _locate(first_program, x, row_count, length, ROWS, COLUMNS, INDEX)
    row_max, row_sum = _scan(x, where, rate, span, column, length, PACKED)
    position = tl.full(span.row.shape, -1, tl.int64)
    if index is not None:
        position = _number(index, span, 0, is_row).to(tl.int64)
    moment, picked = tl.zeros_like(row_sum), tl.zeros_like(row_max)
    first = tl.full((), 0, INDEX)
    while first < length:
        logits = _logits(x, where, rate, span, first + column, length, PACKED)
        moment += sum_rows(
            exp_below(logits, row_max, rate, COMPUTE) * _log_weights(logits, row_max, rate), COMPUTE
        )
        picked += tl.sum(tl.where(first + column == position, logits, 0.0), 1, keep_dims=True)
        first += COLUMNS
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    log_sum, own_entropy = tl.log(row_sum).to(COMPUTE), tl.log(row_sum) - moment / row_sum
    own = tl.where(picked == HIDDEN, HIDDEN, exponent_below(picked, row_max, rate) - log_sum)
    is_visible = (position >= 0) & (position < length) & (own != HIDDEN)
    _store_number(entropy, span, 0, own_entropy, is_row)
    _store_number(stats, span, 0, row_max, is_row)
    _store_number(stats, span, 1, log_sum, is_row)
    _store_number(stats, span, 2, own_entropy, is_row)
    _store_number(stats, span, 3, is_visible, is_row)
    if index is not None:
        _store_number(
            log_prob,
            span,
            0,
            tl.where(position < 0, 0.0, tl.where(position < length, own, float("nan"))),
            is_row,
        )


@triton.jit(do_not_specialize=["first_program"])
def choice_backward_kernel(
    first_program: tl.int64,
    x: Rows,
    where: Rows | None,
    out: Rows,
    index: Rows | None,
    stats: Rows,
    dlog_prob: Rows | None,
    dentropy: Rows | None,
    row_count: tl.tensor,
    length: tl.tensor,
    rate_high: tl.float64,
    rate_low: tl.float64,
    STEP: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, STEP, COMPUTE)
    span, column, is_row = _locate(first_program, x, row_count, length, ROWS, COLUMNS, INDEX)
    row_max, log_sum = _number(stats, span, 0, is_row), _number(stats, span, 1, is_row)
    entropy, position = _number(stats, span, 2, is_row), tl.full(span.row.shape, -1, tl.int64)
    of_log_prob, of_entropy = tl.zeros_like(row_max), tl.zeros_like(row_max)
    if dlog_prob is not None:
        position = _number(index, span, 0, is_row).to(tl.int64)
        of_log_prob = tl.where(_number(stats, span, 3, is_row) != 0, _number(dlog_prob, span, 0, is_row), 0.0)
    if dentropy is not None:
        of_entropy = _number(dentropy, span, 0, is_row)
    is_unused = (of_log_prob == 0) & (of_entropy == 0)  # so that a row of padding may hold NaN
    first = tl.full((), 0, INDEX)
    while first < length:
        step = first + column
        logits = _logits(x, where, rate, span, step, length, PACKED)
        log_p = _log_weights(logits, row_max, rate) - log_sum
        dx = tl.where(step == position, of_log_prob, 0.0) - tl.exp(log_p) * (
            of_entropy * (log_p + entropy) + of_log_prob
        )
        dx = tl.where((logits == HIDDEN) | is_unused, 0.0, times_rate(dx, rate))
        store_float(places(out, span.sheet, span.row, step), dx, is_row & (step < length))
        first += COLUMNS


@triton.jit(do_not_specialize=["first_program"])
def sample_kernel(
    first_program: tl.int64,
    x: Rows,
    where: Rows | None,
    u: Rows,
    index: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    rate_high: tl.float64,
    rate_low: tl.float64,
    STEP: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, STEP, COMPUTE)
    span, column, is_row = _locate(first_program, x, row_count, length, ROWS, COLUMNS, INDEX)
    row_max, row_sum = _scan(x, where, rate, span, column, length, PACKED)
    remaining = (_number(u, span, 0, is_row).to(tl.float64) + _number(u, span, 1, is_row)) * row_sum
    # Rounding may leave `u` past the whole row. Its `last` weight above 0 then stands.
    found, last = tl.zeros_like(span.row) + length, tl.zeros_like(span.row) - 1
    first = tl.full((), 0, INDEX)
    while first < length:
        step = first + column
        logits = _logits(x, where, rate, span, step, length, PACKED)
        weights = exp_below(logits, row_max, rate, COMPUTE).to(tl.float64)
        passes = (weights > 0) & (tl.cumsum(weights, 1) > remaining)
        found = tl.minimum(found, tl.min(tl.where(passes, step, found), 1, keep_dims=True))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, step, last), 1, keep_dims=True))
        remaining -= tl.sum(weights, 1, keep_dims=True)
        first += COLUMNS
    _store_number(index, span, 0, tl.where(row_sum > 0, tl.minimum(found, last), -1), is_row)
