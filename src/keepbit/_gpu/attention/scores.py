"""A tile of the scores: what is visible, its logits, and which weights are kept."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.floats import HIDDEN, LOG2_E, load_float
from keepbit._gpu.philox import STREAM_PARAMETERS, Stream, stream_words
from keepbit._gpu.visibility import load_where, visible_span
from keepbit._gpu.walks import Rows, RowWalk, offset_of, places

EACH_CALL = ["first_program", "low", "high", *STREAM_PARAMETERS]

# These decide 16 bits of each element, and so all of a tile of 4,096 in 15 cases out of 16.
_UNCHECKED_CALLS = tl.constexpr(4)


class Inputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    where: Rows | None
    bias: Rows | None
    lengths: Rows | None
    starts: Rows | None
    sinks: Rows | None
    mask: RowWalk | None  # through the stream
    queries: int
    keys: int
    scale: float
    softcap: float | None
    tanh_scale: float  # scale / softcap
    keep_scale: float


class QuerySpans(NamedTuple):
    """A tile's queries. The band and the bounds let each see the keys from its `start` up to its `stop`."""

    sheet: tl.tensor
    query: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def per_query(values: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """One value for each query, shaped to broadcast over a tile."""
    return tl.expand_dims(values, 0 if FORM.keys_down else 1)


@triton.jit
def any_along(flags: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(flags.to(tl.int32), AXIS) != 0


@triton.jit
def span_of(
    inputs: Inputs, sheet: tl.tensor, query: tl.tensor, low: tl.tensor, high: tl.tensor
) -> QuerySpans:
    start, stop = visible_span(
        inputs.lengths, inputs.starts, sheet, query, inputs.queries, inputs.keys, low, high, BANDED=True
    )
    return QuerySpans(sheet, query, start, stop)


@triton.jit
def _mask_rows(inputs: Inputs, query: tl.tensor, key: tl.tensor, HAS_ROWS: tl.constexpr) -> tl.tuple:
    if HAS_ROWS:
        row, in_bounds = query, (query < inputs.queries) & (key < inputs.keys)
    else:
        row, in_bounds = 0, key < inputs.keys
    return row, in_bounds


@triton.jit
def read_masks(
    inputs: Inputs, span: QuerySpans, key: tl.tensor, EDGE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Which of a tile's scores are visible, and their bias. A query or key past the end is hidden."""
    visible, bias = tl.full((1, 1), 1, tl.int1), 0.0
    if EDGE:
        query, key = per_query(span.query, FORM), tl.expand_dims(key, 1 if FORM.keys_down else 0)
        visible = (key >= per_query(span.start, FORM)) & (key < per_query(span.stop, FORM))
        if inputs.where is not None:
            row, in_bounds = _mask_rows(inputs, query, key, FORM.where_has_rows)
            visible &= load_where(inputs.where, span.sheet, row, key, in_bounds, FORM.where_is_packed)
        if inputs.bias is not None:
            row, in_bounds = _mask_rows(inputs, query, key, FORM.bias_has_rows)
            bias = load_float(places(inputs.bias, span.sheet, row, key), in_bounds, tl.float32)
            visible &= bias != HIDDEN
    return visible, bias


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the exponential's form cancels, and a large cap puts every score there. Lambert's continued
    # fraction is exact to rounding below 0.75.
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    is_small = tl.abs(x) < 0.75
    above = tl.where(
        is_small, x * tl.fma(square + 105.0, square, 945.0), tl.where(x < 0, decay - 1, 1 - decay)
    )
    return above / tl.where(is_small, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1 + decay)


@triton.jit
def form_logits(inputs: Inputs, products: tl.tensor, visible: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """The logits, with -inf for what is hidden, and the slope of the soft cap."""
    if inputs.softcap is None:
        logits, slope = products * inputs.scale, 1.0
    else:
        tanh = _tanh(products * inputs.tanh_scale)
        logits, slope = tanh * inputs.softcap, tl.where(visible, tl.fma(-tanh, tanh, 1.0), 0.0)
    if inputs.bias is not None:
        logits += bias
    return tl.where(visible, logits, HIDDEN), slope


@triton.jit
def weigh(logits: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """`exp(logits - row_max)`. The difference comes first, so the maximum gives 1 however large it is."""
    return tl.exp2((logits - row_max) * LOG2_E)


@triton.jit
def draw_keep(
    inputs: Inputs, stream: Stream, span: QuerySpans, first_key: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Which of a tile's weights dropout keeps. Each word of the stream is drawn once, and then spread."""
    if not FORM.drops:  # Triton 3.6 cannot always compare `inputs.mask` with None
        keep = tl.full((1, 1), 1, tl.int1)
    else:
        row = offset_of(span.sheet.to(tl.int64), inputs.mask.sheets)  # type: ignore[union-attr]
        row += span.query.to(tl.int64) * inputs.mask.row_stride  # type: ignore[union-attr]
        column = first_key + 32 * tl.arange(0, FORM.keys // 32)
        offset = per_query(row, FORM) + tl.expand_dims(column, 1 if FORM.keys_down else 0)
        index = stream.origin + offset.to(tl.uint64)
        if FORM.rows_start_words:
            words = stream_words(stream, index, _UNCHECKED_CALLS)
        else:
            low, high = tl.split(stream_words(stream, tl.join(index, index + 32), _UNCHECKED_CALLS))
            words = (((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> (index & 31)).to(tl.uint32)
        bit = (1 << tl.arange(0, 32)).to(tl.uint32)
        if FORM.keys_down:
            keep = tl.reshape(words[:, None, :] & bit[None, :, None], (FORM.keys, FORM.queries)) != 0
        else:
            keep = tl.reshape(words[:, :, None] & bit[None, None, :], (FORM.queries, FORM.keys)) != 0
    return keep
