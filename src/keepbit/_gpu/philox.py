"""The mask stream, a word of 32 elements to a lane."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._contract import dropout as contract
from keepbit._contract.dropout import MaskBox, threshold

STREAM_TAG = tl.constexpr(contract.STREAM_TAG)
ALL_LANES = tl.constexpr(2**32 - 1)

# Stands for p=1. No other `p` has this threshold, since a float64 has only 53 bits.
KEEP_NOTHING = tl.constexpr(2**64 - 1)

# Triton would compile another kernel whenever one of these is 1 or a multiple of 16.
STREAM_PARAMETERS = ["origin", "seed_pointer", "seed", "threshold"]


class Stream(NamedTuple):
    origin: tl.tensor  # the index of the box's first element
    seed: tl.tensor
    threshold: tl.tensor


def stream_arguments(box: MaskBox, p: float) -> dict[str, int]:
    """All that `open_stream` takes but the seed."""
    return {"origin": box.first_index(), "threshold": min(threshold(p), KEEP_NOTHING.value)}


@triton.jit
def read_seed(seed_pointer: tl.tensor | None, seed: tl.tensor) -> tl.tensor:
    if seed_pointer is not None:
        seed = tl.load(seed_pointer)
    return seed.to(tl.uint64)


@triton.jit
def planes_of(seed: tl.tensor, word: tl.tensor, call: tl.tensor) -> tl.tuple:
    """Each word's planes from `4 * call` on."""
    return tl.philox(seed, word.to(tl.uint32), (word >> 32).to(tl.uint32), call, STREAM_TAG)


@triton.jit
def open_stream(
    origin: tl.tensor, seed_pointer: tl.tensor | None, seed: tl.tensor, threshold: tl.tensor
) -> Stream:
    # The interpreter types a kernel's arguments by their values, whatever their annotations say.
    return Stream(origin.to(tl.uint64), read_seed(seed_pointer, seed), threshold.to(tl.uint64))


@triton.jit
def _compare_planes(
    seed: tl.tensor,
    word: tl.tensor,
    call: tl.tensor,
    threshold: tl.tensor,
    keep: tl.tensor,
    undecided: tl.tensor,
) -> tl.tuple:
    """Hold one call's 4 planes against the highest bits of `threshold`, which then leave it."""
    planes = planes_of(seed, word, call)
    for plane in tl.static_range(4):
        # A lane stays undecided while its bits are the threshold's, and is kept at a 1 above a 0.
        flipped = tl.where((threshold >> 63) == 0, ALL_LANES, 0)
        keep |= undecided & planes[plane] & flipped
        undecided &= planes[plane] ^ flipped
        threshold <<= 1
    return call + 1, threshold, keep, undecided


@triton.jit
def stream_words(stream: Stream, index: tl.tensor, UNCHECKED_CALLS: tl.constexpr = 0) -> tl.tensor:
    """The keep bits of the word that holds each `index`, a uint64.

    To ask whether any lane is undecided makes all warps meet, so the first `UNCHECKED_CALLS` skip it.
    """
    word, seed, threshold = index >> 5, stream.seed, stream.threshold
    keep = tl.full(word.shape, 0, tl.uint32)
    undecided = tl.where(threshold == KEEP_NOTHING, keep, ALL_LANES)
    # The `if` keeps this loop out of the caller's, which Triton could not otherwise pipeline. The result is
    # set after the loop, or Triton would make the first calls again in every thread that needs a word.
    if threshold != 0:
        call, going = tl.full((), 0, tl.uint32), threshold != 0
        for _ in range(UNCHECKED_CALLS):
            call, threshold, keep, undecided = _compare_planes(seed, word, call, threshold, keep, undecided)
        if UNCHECKED_CALLS > 0:
            going = (threshold != 0) & (tl.max(undecided) != 0)
        while going:
            call, threshold, keep, undecided = _compare_planes(seed, word, call, threshold, keep, undecided)
            going = (threshold != 0) & (tl.max(undecided) != 0)
        # What is left equals the threshold so far, and the rest of the threshold is 0.
        words = keep | undecided
    else:
        words = undecided
    return words
