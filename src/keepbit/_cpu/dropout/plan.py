"""The plan for dropout on the CPU.

Up to three passes: draw the mask in logical order, transpose it into memory order, and apply it. Where the
two orders agree and no axis is shared, the last pass draws each block just before it needs it.
"""

import math
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._cpu.schedule import CACHE_LINE, STREAMING_BYTES, WIDEST_STEP, Schedule, carve, schedule
from keepbit._strides.axes import (
    ITEM_SIZES,
    Strided,
    Walk,
    broadcast_strides,
    ceil_div,
    memory_order,
    merge_axes,
    round_up,
    row_major_strides,
    strides_of,
    type_code,
    walk,
)

BLOCK = 4096  # elements; a block's data is still in the cache once its mask is drawn
TILES_IN_CHUNK = 128


class Operand(NamedTuple):
    """An array as the last pass meets it, in the output's memory order."""

    type_code: int
    direct: bool  # contiguous and of the output's type, so it needs no stage
    walk: Walk


class Transposition(NamedTuple):
    """Tiles of 32 x 32 bits. A row is contiguous in the logical mask, and a column in memory order."""

    rows: int
    columns: int
    row_stride: int  # bits, in the logical mask
    column_stride: int  # bits, in the transposed mask
    tiles: int
    source: Walk  # from a matrix's number to its first bit
    target: Walk
    offset: int  # of the transposed mask in the shared scratch
    size: int


class StreamBuffers(NamedTuple):
    """Scratch for drawing words of the stream."""

    indices: int
    undecided: int
    pending: int
    words: int


class Buffers(NamedTuple):
    stream: int
    bits: int
    earlier_bits: int
    x: int
    bias: int
    residual: int
    out: int


class DropoutPlan(NamedTuple):
    schedule: Schedule
    buffers: Buffers
    stream: StreamBuffers
    chunk_size: int
    mask_count: int
    box: Walk  # from an element of the mask to its stream index, less the first
    transposition: Transposition
    fused: bool
    elements: int
    keep: Walk  # from an element of the output to its bit
    keep_in_order: bool
    x: Operand
    bias: Operand
    residual: Operand
    out: Operand
    streams_out: bool


_NO_WALK = walk((), ())
_NO_TRANSPOSITION = Transposition(0, 0, 0, 0, 0, _NO_WALK, _NO_WALK, 0, 0)


def stream_buffers(words: int) -> tuple[StreamBuffers, int]:
    padded = words + WIDEST_STEP
    return carve(
        StreamBuffers, indices=8 * padded, undecided=4 * padded, pending=4 * padded, words=4 * padded
    )


def _transpose(
    shape: Shape, bit_strides: tuple[int, ...], order: list[int], offset: int
) -> tuple[Transposition, tuple[int, ...]]:
    """Plan the middle pass if it pays, and return the strides of the bits that the last pass reads."""
    axes = [axis for axis in order if bit_strides[axis] != 0]
    sizes, (strides,) = merge_axes([shape[axis] for axis in axes], [bit_strides[axis] for axis in axes])
    if len(sizes) < 2 or strides[-1] == 1:
        return _NO_TRANSPOSITION, bit_strides
    column_axis = strides.index(1)
    rows, columns = sizes[-1], sizes[column_axis]
    if rows < 16 or columns < 4:  # tiles would be mostly padding
        return _NO_TRANSPOSITION, bit_strides
    # Padding gives each tile whole words of its own to write.
    padded = (*sizes[:-1], round_up(rows, 32))
    targets = row_major_strides(padded)
    others = [axis for axis in range(len(sizes) - 1) if axis != column_axis]
    tiles = math.prod(sizes[axis] for axis in others) * ceil_div(rows, 32) * ceil_div(columns, 32)
    moved, stride = list(bit_strides), 1
    for axis in reversed(axes):
        moved[axis] = stride
        stride *= shape[axis]
        if stride == rows:
            stride = padded[-1]
    source, target = walk(sizes, strides, others), walk(sizes, targets, others)
    size = math.prod(padded) // 8
    plan = Transposition(
        rows, columns, strides[-1], targets[column_axis], tiles, source, target, offset, size
    )
    return plan, tuple(moved)


def _box_walk(shape: Shape, whole: Shape) -> Walk:
    """Runs of the stream are contiguous, so a box one element wide has runs of one."""
    path = walk(shape, row_major_strides(whole))
    if path.strides[-1] == 1:
        return path
    return Walk(path.rank + 1, (*path.shape, 1), (*path.strides, 1))


def plan_dropout(
    x: Strided | None,
    out: Strided | None,
    bias: Strided | None,
    residual: Strided | None,
    mask_shape: Shape,
    whole: Shape | None,
    has_bits: bool,
) -> DropoutPlan:
    """With no `out`, only the mask is drawn. With no `whole`, the mask is given.

    `has_bits` says that the call brings a buffer for the mask.
    """
    out = out or Strided("float32", (0,) * max(len(mask_shape), 1), (0,) * max(len(mask_shape), 1))
    rank, count, mask_count = len(out.shape), math.prod(out.shape), math.prod(mask_shape)
    item_size, order = ITEM_SIZES[out.dtype], memory_order(out.strides)

    def operand(array: Strided | None) -> Operand:
        path = walk(out.shape, strides_of(array, rank), order)
        in_line = math.prod(path.shape[:-1]) == 1 and path.strides[-1] == item_size
        return Operand(type_code(array), array is not None and array.dtype == out.dtype and in_line, path)

    def in_order(strides: tuple[int, ...]) -> bool:
        return walk(out.shape, strides, order) == walk((count,), (1,))

    bit_strides = broadcast_strides(mask_shape, row_major_strides(mask_shape), rank)
    fused = whole is not None and count == mask_count and in_order(bit_strides)
    drawn_first = whole is not None and not fused
    logical_bytes = round_up(ceil_div(mask_count, 8), 8) if drawn_first and not has_bits else 0
    transposition = _NO_TRANSPOSITION
    if count:
        transposition, bit_strides = _transpose(out.shape, bit_strides, order, logical_bytes)

    chunk_size = BLOCK * min(max(max(count, mask_count) // (32 * BLOCK), 8), 128)
    chunks = (
        ceil_div(mask_count, chunk_size) if drawn_first else 0,
        ceil_div(transposition.tiles, TILES_IN_CHUNK),
        ceil_div(count, chunk_size),
    )
    stream, stream_bytes = stream_buffers(BLOCK + 2)  # a box one element wide takes a word for each
    stage, bits = BLOCK * item_size, BLOCK // 8 + 2 * CACHE_LINE
    buffers, own_bytes = carve(
        Buffers,
        stream=stream_bytes,
        bits=bits,
        earlier_bits=bits,
        x=stage,
        bias=stage,
        residual=stage,
        out=stage,
    )
    return DropoutPlan(
        schedule=schedule(chunks, own_bytes, logical_bytes + transposition.size),
        buffers=buffers,
        stream=stream,
        chunk_size=chunk_size,
        mask_count=mask_count,
        box=_NO_WALK if whole is None else _box_walk(mask_shape, whole),
        transposition=transposition,
        fused=fused,
        elements=count,
        keep=walk(out.shape, bit_strides, order),
        keep_in_order=in_order(bit_strides),
        x=operand(x),
        bias=operand(bias),
        residual=operand(residual),
        out=operand(out),
        streams_out=count * item_size >= STREAMING_BYTES,
    )
