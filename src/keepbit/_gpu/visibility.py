"""Reading `where`, `lengths` and `starts`, in softmax and attention alike."""

import triton
import triton.language as tl

from keepbit._contract.masks import Band
from keepbit._gpu.walks import Rows, offsets, places


def band_limits(band: Band, queries: int, keys: int, query_start: int = 0) -> tuple[int, int]:
    """`(low, high)` in the box's own positions. Beyond these limits a side hides all or nothing."""
    low, high = (
        unlimited if side is None else min(max(side + query_start, -queries), keys)
        for side, unlimited in zip(band, (-queries, keys), strict=True)
    )
    return low, high


@triton.jit
def load_where(
    where: Rows,
    sheet: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    in_bounds: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """The walk of a `PACKED` mask counts bits. Lanes out of bounds hold anything."""
    if PACKED:
        bit = offsets(where.walk, sheet, row, column)
        flags = tl.load(where.pointer + (bit >> 3), mask=in_bounds) & (1 << (bit & 7))
    else:
        flags = tl.load(places(where, sheet, row, column), mask=in_bounds)
    return flags != 0


@triton.jit
def _load_bound(bounds: Rows, sheet: tl.tensor, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Each row's length or start, held between 0 and its `stop`. Nothing is read where that is 0."""
    given = tl.load(places(bounds, sheet, row, 0), mask=stop > 0, other=0)
    if given.dtype == tl.uint64:
        given = tl.minimum(given, 2**63 - 1)
    return tl.minimum(tl.maximum(given.to(tl.int64), 0), stop).to(stop.dtype)


@triton.jit
def visible_span(
    lengths: Rows | None,
    starts: Rows | None,
    sheet: tl.tensor,
    row: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BANDED: tl.constexpr,
) -> tl.tuple:
    """The bounds and the band let each row see the columns from `start` up to `stop`. Past the end, none."""
    start = tl.zeros_like(row)
    stop = tl.where(row < row_count, start + length, 0)
    if BANDED:
        start = tl.maximum(start, row + low.to(row.dtype))
        stop = tl.maximum(tl.minimum(stop, row + high.to(row.dtype) + 1), 0)
    if lengths is not None:
        stop = _load_bound(lengths, sheet, row, stop)
    if starts is not None:
        start = tl.maximum(start, _load_bound(starts, sheet, row, stop))
    return start, stop
