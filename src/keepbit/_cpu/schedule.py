"""What the runner needs to know of any CPU plan."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from keepbit._strides.axes import round_up

CACHE_LINE = 64
FLOAT_MODE_BYTES = 64  # room for any system's fenv_t
# Plans are the same on every processor, so they pad for the most lanes, and for the widest step of a loop.
WIDEST_VECTOR = 16
WIDEST_STEP = 4 * WIDEST_VECTOR
BYTES_AHEAD = 2048  # how far a sweep through an array prefetches
LOOKAHEAD_NUMBERS = 48  # the room for what products prefetch; see lookahead.py
STREAMING_BYTES = 12 * 2**20  # an output this large would leave the caches before anyone read it

_SCRATCH_LIMIT = 2**50  # past any machine's memory, and too small for the runner's sums to overflow

_Offsets = TypeVar("_Offsets")


class Schedule(NamedTuple):
    """Chunks are numbered through all the passes. A pass starts once the one before it has ended."""

    passes: int
    pass_ends: tuple[int, ...]
    own_bytes: int  # scratch for each thread
    shared_bytes: int  # scratch that one pass leaves for the next


class AnyPlan(NamedTuple):
    """Every plan starts with these fields."""

    schedule: Schedule


def scratch_error(size: int) -> MemoryError:
    return MemoryError(f"could not allocate {size} bytes of scratch memory; nothing was written")


def schedule(chunks: Sequence[int], own_bytes: int, shared_bytes: int = 0) -> Schedule:
    if own_bytes + shared_bytes > _SCRATCH_LIMIT:
        raise scratch_error(own_bytes + shared_bytes)
    ends = tuple(itertools.accumulate(chunks))
    return Schedule(len(ends), ends, round_up(own_bytes, CACHE_LINE), round_up(shared_bytes, CACHE_LINE))


def carve(offsets: Callable[..., _Offsets], /, **sizes: int) -> tuple[_Offsets, int]:
    """Lay buffers of the given sizes one after another. Return their offsets, and the total size."""
    starts, total = {}, 0
    for name, size in sizes.items():
        starts[name] = total
        total += round_up(size, CACHE_LINE)
    return offsets(**starts), total
