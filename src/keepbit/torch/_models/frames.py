"""The Python stack, which shows the checkpoints and modules that a call runs in."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """From the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
