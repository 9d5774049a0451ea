"""The plan for dropout on the CPU.

Up to three passes: draw the mask in logical order, transpose it into memory order, and apply it. Where the
two orders agree and no axis is shared, the last pass draws each block just before it needs it.
"""

import math
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._cpu.dropout.reorder import (
    NO_TRANSPOSITION,
    NO_WALK,
    Interleaving,
    Transposition,
    plan_interleaving,
    plan_transposition,
)
from keepbit._cpu.schedule import CACHE_LINE, STREAMING_BYTES, Schedule, carve, schedule
from keepbit._cpu.stream import StreamBuffers, stream_buffers
from keepbit._strides.axes import (
    ITEM_SIZES,
    Strided,
    Walk,
    broadcast_strides,
    ceil_div,
    memory_order,
    round_up,
    row_major_strides,
    strides_of,
    type_code,
    walk,
)
from keepbit._strides.tracing import maximum, minimum

_BLOCK = 4096  # elements; a block's stages stay in the first cache
_UNSTAGED_BLOCK = 8192  # fills more of the vectors that finish its words
TILES_IN_CHUNK = 128


class DropoutOperand(NamedTuple):
    """An array as the last pass meets it, in the output's memory order."""

    type_code: int
    direct: bool  # contiguous and of the output's type, so it needs no stage
    walk: Walk
    stage: int  # its offset in the thread's scratch


class Buffers(NamedTuple):
    stream: int
    bits: int
    previous_words: int
    x: int
    bias: int
    residual: int
    out: int


class DropoutPlan(NamedTuple):
    schedule: Schedule
    buffers: Buffers
    stream: StreamBuffers
    block_size: int
    chunk_size: int
    mask_count: int
    box: Walk  # from an element of the mask to its stream index, less the first
    transposition: Transposition
    fused: bool
    elements: int
    keep: Walk  # from an element of the output to its bit
    keep_in_order: bool
    interleaving: Interleaving
    x: DropoutOperand
    bias: DropoutOperand
    residual: DropoutOperand
    out: DropoutOperand
    streams_out: bool


def _box_walk(shape: Shape, whole: Shape) -> Walk:
    """Runs of the stream are contiguous, so a box one element wide has runs of one."""
    path = walk(shape, row_major_strides(whole))
    if path.strides[-1] == 1:
        return path
    return Walk(path.rank + 1, (*path.shape, 1), (*path.strides, 1))


def _words_drawn(box: Walk, count: int) -> int:
    """The most words that `count` elements of the box take. A run may start and end inside a word."""
    runs = ceil_div(count, box.shape[-1]) + 1
    return minimum(count, count // 32 + 2 * runs)


def _is_one_run(path: Walk) -> bool:
    return math.prod(path.shape[:-1]) == 1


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
    out = out or Strided("float32", (0,) * maximum(len(mask_shape), 1), (0,) * maximum(len(mask_shape), 1))
    rank, count, mask_count = len(out.shape), math.prod(out.shape), math.prod(mask_shape)
    item_size, order = ITEM_SIZES[out.dtype], memory_order(out.strides)
    arrays = {"x": x, "bias": bias, "residual": residual, "out": out}
    walks = {name: walk(out.shape, strides_of(array, rank), order) for name, array in arrays.items()}
    direct = {
        name: array.dtype == out.dtype and _is_one_run(walks[name]) and walks[name].strides[-1] == item_size
        for name, array in arrays.items()
        if array is not None and count
    }

    box, in_order = NO_WALK if whole is None else _box_walk(mask_shape, whole), walk((count,), (1,))
    bit_strides = broadcast_strides(mask_shape, row_major_strides(mask_shape), rank)
    fused = whole is not None and count == mask_count and walk(out.shape, bit_strides, order) == in_order
    drawn_first = whole is not None and not fused
    logical_bytes = round_up(ceil_div(mask_count, 8), 8) if drawn_first and not has_bits else 0
    transposition = NO_TRANSPOSITION
    if count:
        transposition, bit_strides = plan_transposition(out.shape, bit_strides, order, logical_bytes)
    keep = walk(out.shape, bit_strides, order)
    interleaving = plan_interleaving(keep)

    # Blocks hold whole words and whole columns.
    block_size = round_up(_BLOCK, 32 * maximum(interleaving.rows, 1))
    chunk_size = block_size * minimum(maximum(maximum(count, mask_count) // (32 * _BLOCK), 8), 128)
    if (fused or not count) and _is_one_run(box) and all(direct.values()):
        block_size = minimum(chunk_size // 8, _UNSTAGED_BLOCK)
    chunks = (
        ceil_div(mask_count, chunk_size) if drawn_first else 0,
        ceil_div(transposition.tiles, TILES_IN_CHUNK),
        ceil_div(count, chunk_size),
    )

    # The scratch fits the longest block that there is. A direct operand stages only its last word.
    block = round_up(minimum(block_size, maximum(count, mask_count)), 32)
    stream, stream_bytes = stream_buffers(0 if whole is None else _words_drawn(box, block))
    stages = {name: (32 if direct[name] else block) * item_size if name in direct else 0 for name in arrays}
    buffers, own_bytes = carve(
        Buffers, stream=stream_bytes, bits=block // 8 + 2 * CACHE_LINE, previous_words=block // 8, **stages
    )
    operands = {
        name: DropoutOperand(type_code(array), direct.get(name, False), walks[name], getattr(buffers, name))
        for name, array in arrays.items()
    }
    return DropoutPlan(
        schedule=schedule(chunks, own_bytes, logical_bytes + transposition.size),
        buffers=buffers,
        stream=stream,
        block_size=block_size,
        chunk_size=chunk_size,
        mask_count=mask_count,
        box=box,
        transposition=transposition,
        fused=fused,
        elements=count,
        keep=keep,
        keep_in_order=keep == in_order,
        interleaving=interleaving,
        streams_out=count * item_size >= STREAMING_BYTES,
        **operands,
    )
