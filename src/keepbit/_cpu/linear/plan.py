"""The plans for dropout inside the products of a narrow linear layer, such as LoRA's first.

All arrays are contiguous float32: `x` is (rows, columns) and the weight (rank, columns). The work goes by
blocks of rows, and by strips of columns within them, so the dropped copy never leaves the caches.
"""

from typing import NamedTuple

from keepbit._cpu.records import Unsigned
from keepbit._cpu.schedule import Schedule, carve, schedule
from keepbit._cpu.stream import StreamBuffers, stream_buffers
from keepbit._strides.axes import ceil_div, round_up
from keepbit._strides.tracing import minimum

BLOCK_ROWS = 24  # whole tiles of 3, 4 or 6 rows
TILE_RANKS = 4
FORWARD_STRIP = 1024  # long, since each of its products ends in a sum across lanes
SUM_CHUNK = 2**15

_MAX_RANK = 64  # beyond it the products are most of the work, and a BLAS does them as well
_MIN_ELEMENTS = 2**16  # below it the kernels save too little to be worth compiling
_MAX_COLUMNS = 2**16  # which bounds the scratch
_MAX_BACKWARD_STRIP = 256
_MAX_PART_ROWS = 1024  # many times the rank, so the parts' gradients are small beside `x`
_CHUNKS_A_THREAD = 4
_FLOAT = 4


class LinearCall(NamedTuple):
    """An array that is absent or not wanted has address 0."""

    threshold: Unsigned
    keep_scale: float
    seed: Unsigned = 0
    x: int = 0
    weight: int = 0
    bits: int = 0
    y: int = 0
    dy: int = 0
    dx: int = 0
    dweight: int = 0


class ForwardBuffers(NamedTuple):
    stream: int
    dropped: int
    sums: int


class ForwardPlan(NamedTuple):
    schedule: Schedule
    buffers: ForwardBuffers
    stream: StreamBuffers
    rows: int
    columns: int
    rank: int
    padded_rank: int


class BackwardBuffers(NamedTuple):
    dy: int
    stage: int


class BackwardPlan(NamedTuple):
    """Each part of the rows makes a weight gradient of its own, and a second pass sums those in order.

    A chunk takes one span of a part's columns. Only the spans follow the thread count, so the bits do not.
    """

    schedule: Schedule
    buffers: BackwardBuffers
    rows: int
    columns: int
    rank: int
    parts: int
    part_rows: int
    part_size: int
    spans: int
    span: int
    strip: int


def is_narrow(rows: int, columns: int, rank: int) -> bool:
    """Whether the kernels take these sizes. Each row must start on a word of the mask."""
    return (
        0 < rank <= _MAX_RANK
        and columns % 32 == 0
        and columns <= _MAX_COLUMNS
        and rows * columns >= _MIN_ELEMENTS
    )


def plan_forward(rows: int, columns: int, rank: int) -> ForwardPlan:
    stream, stream_bytes = stream_buffers(BLOCK_ROWS * columns // 32)
    padded_rank = round_up(rank, TILE_RANKS)
    buffers, own_bytes = carve(
        ForwardBuffers,
        stream=stream_bytes,
        dropped=BLOCK_ROWS * minimum(columns, FORWARD_STRIP) * _FLOAT,
        sums=BLOCK_ROWS * padded_rank * _FLOAT,
    )
    passes = schedule([ceil_div(rows, BLOCK_ROWS)], own_bytes)
    return ForwardPlan(passes, buffers, stream, rows, columns, rank, padded_rank)


def _even_share(columns: int, count: int) -> int:
    return round_up(ceil_div(columns, count), 32)


def plan_backward(rows: int, columns: int, rank: int, wants_dweight: bool, threads: int) -> BackwardPlan:
    part_rows = ceil_div(rows, ceil_div(rows, _MAX_PART_ROWS))
    parts = ceil_div(rows, part_rows)
    span = _even_share(columns, minimum(threads, ceil_div(_CHUNKS_A_THREAD * threads, parts)))
    spans, strip = ceil_div(columns, span), _even_share(span, ceil_div(span, _MAX_BACKWARD_STRIP))
    # Products round their rows up to an even number.
    part_size = round_up(rank, 2) * columns if wants_dweight else 0
    buffers, own_bytes = carve(
        BackwardBuffers, dy=(BLOCK_ROWS * rank + 1) * _FLOAT, stage=BLOCK_ROWS * strip * _FLOAT
    )
    sums = ceil_div(rank * columns, SUM_CHUNK) if wants_dweight else 0
    passes = schedule([parts * spans, sums], own_bytes, parts * part_size * _FLOAT)
    return BackwardPlan(passes, buffers, rows, columns, rank, parts, part_rows, part_size, spans, span, strip)
