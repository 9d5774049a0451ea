"""The mask stream, a word of 32 elements to a lane."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._contract.dropout import threshold

STREAM_TAG = tl.constexpr(int.from_bytes(b"keep", "big"))
ALL_LANES = tl.constexpr(2**32 - 1)

# Stands for p=1. No other `p` has this threshold, since a float64 has only 53 bits.
KEEP_NOTHING = tl.constexpr(2**64 - 1)


class Stream(NamedTuple):
    origin: tl.tensor  # the index of the box's first element
    seed: tl.tensor
    threshold: tl.tensor


def stream_threshold(p: float) -> int:
    return min(threshold(p), KEEP_NOTHING.value)


@triton.jit
def open_stream(
    origin: tl.tensor, seed_pointer: tl.tensor | None, seed: tl.tensor, threshold: tl.tensor
) -> Stream:
    if seed_pointer is not None:
        seed = tl.load(seed_pointer)
    # The interpreter types a kernel's arguments by their values, whatever their annotations say.
    return Stream(origin.to(tl.uint64), seed.to(tl.uint64), threshold.to(tl.uint64))


@triton.jit
def stream_words(stream: Stream, index: tl.tensor) -> tl.tensor:
    """The keep bits of the word that holds each `index`, a uint64."""
    word, threshold = index >> 5, stream.threshold
    low, high = word.to(tl.uint32), (word >> 32).to(tl.uint32)
    keep = tl.full(word.shape, 0, tl.uint32)
    undecided = tl.where(threshold == KEEP_NOTHING, keep, ALL_LANES)
    call = tl.full((), 0, tl.uint32)
    going = threshold != 0
    while going:
        planes = tl.philox(stream.seed, low, high, call, STREAM_TAG)
        for plane in tl.static_range(4):
            # A lane stays undecided while its bits are the threshold's, and is kept at a 1 above a 0.
            flipped = tl.where((threshold >> 63) == 0, ALL_LANES, 0)
            keep |= undecided & planes[plane] & flipped
            undecided &= planes[plane] ^ flipped
            threshold <<= 1
        call += 1
        going = (threshold != 0) & (tl.max(undecided) != 0)
    # What is left equals the threshold so far, and the rest of the threshold is 0.
    return keep | undecided
