"""Log-probability with entropy, its gradient, and sampling. Each steps along its rows a tile at a time."""

import triton
import triton.language as tl

from keepbit._contract.dropout import PART_BITS
from keepbit._gpu.exp import RATE_PARAMETERS, Rate, exp_below, exponent_below, make_rate, times_rate
from keepbit._gpu.floats import HIDDEN, divide
from keepbit._gpu.launch import program_index
from keepbit._gpu.philox import planes_of, read_seed
from keepbit._gpu.softmax.forward import load_logits, scan_rows
from keepbit._gpu.softmax.rows import TileSpan, columns_at, open_span, store_tile
from keepbit._gpu.sums import Sum, add_sums, coarse_parts, empty_sum, sum_rows, times
from keepbit._gpu.walks import Rows, places
from keepbit._operators.choice import LOWEST_LOG

_LOWEST_LOG = tl.constexpr(LOWEST_LOG)
_PART_BITS = tl.constexpr(PART_BITS)


@triton.jit
def _log_weights(logits: tl.tensor, row_max: tl.tensor, rate: Rate) -> tl.tensor:
    """Never -inf, so that a weight of 0 times this is 0."""
    shifted = exponent_below(logits, row_max, rate)
    return tl.where(shifted < _LOWEST_LOG, _LOWEST_LOG, shifted)


@triton.jit
def _number(numbers: Rows, span: TileSpan, place: tl.constexpr) -> tl.tensor:
    return tl.load(places(numbers, span.sheet, span.row, place), mask=span.is_row, other=0)


@triton.jit
def _store_number(numbers: Rows, span: TileSpan, place: tl.constexpr, values: tl.tensor) -> None:
    stored = values.to(numbers.pointer.dtype.element_ty)
    tl.store(places(numbers, span.sheet, span.row, place), stored, mask=span.is_row)


@triton.jit(do_not_specialize=["first_program", *RATE_PARAMETERS])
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
    rate_high: tl.int64,
    rate_low: tl.int64,
    FORM: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, FORM)
    span = open_span(first_program, x, row_count, length, FORM)
    row_max, row_sum = scan_rows(x, where, None, None, rate, span, FORM, FORM.compute)
    position = tl.full(span.row.shape, -1, tl.int64)
    if index is not None:
        position = _number(index, span, 0).to(tl.int64)
    moment, picked = empty_sum(row_max), tl.zeros_like(row_max)
    first = tl.full((), 0, FORM.index)
    while first < length + span.lead:
        logits = load_logits(x, where, None, None, span, first, FORM)
        terms = exp_below(logits, row_max, rate, FORM.compute) * _log_weights(logits, row_max, rate)
        moment = add_sums(moment, sum_rows(terms, FORM.compute))
        picked += tl.sum(tl.where(columns_at(span, first) == position, logits, 0.0), 1, keep_dims=True)
        first += FORM.columns
    total = tl.where(row_sum.high == 0, 1.0, row_sum.high)
    log_sum = tl.log(total) + row_sum.low / total  # a choice that is nearly certain has its digits in `low`
    own_entropy = log_sum - divide(moment.high, total)
    own = tl.where(picked == HIDDEN, HIDDEN, exponent_below(picked, row_max, rate) - log_sum)
    is_visible = (position >= 0) & (position < length) & (own != HIDDEN)
    _store_number(entropy, span, 0, own_entropy)
    _store_number(stats, span, 0, row_max)
    _store_number(stats, span, 1, log_sum)
    _store_number(stats, span, 2, own_entropy)
    _store_number(stats, span, 3, is_visible)
    if index is not None:
        _store_number(
            log_prob, span, 0, tl.where(position < 0, 0.0, tl.where(position < length, own, float("nan")))
        )


@triton.jit(do_not_specialize=["first_program", *RATE_PARAMETERS])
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
    rate_high: tl.int64,
    rate_low: tl.int64,
    FORM: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, FORM)
    span = open_span(first_program, x, row_count, length, FORM)
    row_max, log_sum = _number(stats, span, 0), _number(stats, span, 1)
    entropy, position = _number(stats, span, 2), tl.full(span.row.shape, -1, tl.int64)
    of_log_prob, of_entropy = tl.zeros_like(row_max), tl.zeros_like(row_max)
    if dlog_prob is not None:
        position = _number(index, span, 0).to(tl.int64)
        of_log_prob = tl.where(_number(stats, span, 3) != 0, _number(dlog_prob, span, 0), 0.0)
    if dentropy is not None:
        of_entropy = _number(dentropy, span, 0)
    is_unused = (of_log_prob == 0) & (of_entropy == 0)  # so that a row of padding may hold NaN
    first = tl.full((), 0, FORM.index)
    while first < length + span.lead:
        step = columns_at(span, first)
        logits = load_logits(x, where, None, None, span, first, FORM)
        log_p = _log_weights(logits, row_max, rate) - log_sum
        dx = tl.where(step == position, of_log_prob, 0.0) - tl.exp(log_p) * (
            of_entropy * (log_p + entropy) + of_log_prob
        )
        dx = tl.where((logits == HIDDEN) | is_unused, 0.0, times_rate(dx, rate))
        store_tile(out, span, first, dx)
        first += FORM.columns


@triton.jit(do_not_specialize=["first_program", *RATE_PARAMETERS])
def sample_kernel(
    first_program: tl.int64,
    x: Rows,
    where: Rows | None,
    u: Rows,
    index: Rows,
    row_count: tl.tensor,
    length: tl.tensor,
    rate_high: tl.int64,
    rate_low: tl.int64,
    FORM: tl.constexpr,
) -> None:
    rate = make_rate(rate_high, rate_low, FORM)
    span = open_span(first_program, x, row_count, length, FORM)
    row_max, row_sum = scan_rows(x, where, None, None, rate, span, FORM, FORM.compute)
    head, tail = _number(u, span, 0).to(FORM.compute), _number(u, span, 1).to(FORM.compute)
    share = times(row_sum, head)
    rest = Sum(tail * row_sum.high, tl.fma(head, row_sum.high, -share.high))
    remaining = add_sums(share, rest)
    # Rounding may leave `u` past the whole row. Its `last` weight above 0 then stands.
    found, last = tl.zeros_like(span.row) + length, tl.zeros_like(span.row) - 1
    first = tl.full((), 0, FORM.index)
    while first < length + span.lead:
        step = columns_at(span, first)
        logits = load_logits(x, where, None, None, span, first, FORM)
        weights = exp_below(logits, row_max, rate, FORM.compute)
        coarse = coarse_parts(weights)
        beyond = (tl.cumsum(coarse, 1) - remaining.high) + (tl.cumsum(weights - coarse, 1) - remaining.low)
        passes = (weights > 0) & (beyond > 0)
        found = tl.minimum(found, tl.min(tl.where(passes, step, found), 1, keep_dims=True))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, step, last), 1, keep_dims=True))
        passed = sum_rows(weights, FORM.compute)
        remaining = add_sums(remaining, Sum(-passed.high, -passed.low))
        first += FORM.columns
    _store_number(index, span, 0, tl.where(row_sum.high > 0, tl.minimum(found, last), -1))


@triton.jit(do_not_specialize=["first_program", "seed_pointer", "seed"])
def uniform_kernel(
    first_program: tl.int64,
    u: tl.tensor,
    count: tl.tensor,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:
    """The mask stream's number at each row's index, as a fraction of 2**64."""
    row = program_index(first_program, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, lane, call = read_seed(seed_pointer, seed), (row & 31).to(tl.uint32), tl.full((), 0, tl.uint32)
    for part in tl.static_range(2):
        digits = tl.zeros_like(lane)
        for _ in range(_PART_BITS // 4):
            planes = planes_of(key, row >> 5, call)
            for plane in tl.static_range(4):
                digits = digits << 1 | planes[plane] >> lane & 1
            call += 1
        tl.store(
            u + 2 * row + part, digits.to(tl.float32) * 0.5 ** (_PART_BITS * (part + 1)), mask=row < count
        )
