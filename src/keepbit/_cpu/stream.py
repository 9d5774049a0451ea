"""What a plan needs in order to draw from the mask stream. `philox` does the drawing."""

from typing import NamedTuple

from keepbit._cpu.schedule import WIDEST_STEP, carve


class StreamBuffers(NamedTuple):
    """The offsets of a `philox.Stream`'s buffers."""

    indices: int
    undecided: int
    places: int
    verdicts: int
    words: int


def stream_buffers(words: int) -> tuple[StreamBuffers, int]:
    """Room to draw `words` mask words at once, and its size."""
    size = 4 * (words + WIDEST_STEP)
    return carve(StreamBuffers, indices=2 * size, undecided=size, places=size, verdicts=size, words=size)
