"""Packed bits: those of a box of the stream, and their place in memory."""

import triton
import triton.language as tl

from keepbit._gpu.philox import ALL_LANES, Stream, stream_words
from keepbit._gpu.walks import Walk, offset_of


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    # In 64 bits, since a shift by a type's whole width is undefined.
    return ((tl.full((), 1, tl.uint64) << count.to(tl.uint64)) - 1).to(tl.uint32)


@triton.jit
def _gather_words(position: tl.tensor, end: tl.tensor, runs: Walk, stream: Stream) -> tl.tensor:
    """Fill each word piece by piece. A piece lies in one run of the box and in one word of the stream."""
    run = runs.sizes[len(runs.sizes) - 1]
    repeats = runs.strides[len(runs.sizes) - 1] == 0
    words = tl.full(position.shape, 0, tl.uint32)
    while tl.max(end - position) > 0:
        index = stream.origin + offset_of(position.to(tl.int64), runs).to(tl.uint64)
        lane = (index & 31).to(tl.int32)
        piece = stream_words(stream, index) >> lane.to(tl.uint32)
        piece = tl.where(repeats, tl.where((piece & 1) != 0, ALL_LANES, 0), piece)
        length = tl.minimum(end - position, run - position % run)
        length = tl.where(repeats, length, tl.minimum(length, 32 - lane))
        words |= (piece & _low_bits(length)) << (position & 31).to(tl.uint32)
        position += length
    return words


@triton.jit
def draw_bytes(
    first: tl.tensor, count: tl.tensor, runs: Walk | None, stream: Stream, BLOCK: tl.constexpr
) -> tl.tensor:
    """The packed bits of the `BLOCK` elements from `first` on, of a box of `count`. Spare bits are 0.

    `runs` walks the stream from its origin. Without it, the box's words are the stream's own.
    """
    position = first + 32 * tl.arange(0, BLOCK // 32)
    length = tl.minimum(tl.maximum(count - position, 0), 32)
    if runs is None:
        words = stream_words(stream, stream.origin + position.to(tl.uint64)) & _low_bits(length)
    else:
        words = _gather_words(position, position + length, runs, stream)
    shifts = (8 * tl.arange(0, 4)).to(tl.uint32)
    return tl.reshape(words[:, None] >> shifts[None, :], (BLOCK // 8,)).to(tl.uint8)


@triton.jit
def store_bytes(
    bits: tl.tensor,
    packed: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """A block is whole bytes, so each byte has one writer."""
    byte = first // 8 + tl.arange(0, BLOCK // 8)
    tl.store(bits + byte, packed, mask=None if FULL else 8 * byte < count)


@triton.jit
def load_bytes(
    bits: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    byte = first // 8 + tl.arange(0, BLOCK // 8)
    return tl.load(bits + byte, mask=None if FULL else 8 * byte < count)


@triton.jit
def unpack(packed: tl.tensor) -> tl.tensor:
    """A row of 8 flags for each byte."""
    return (packed.to(tl.int32)[:, None] & (1 << tl.arange(0, 8))[None, :]) != 0
