"""From an element's number to its place, inside a kernel."""

import triton
import triton.language as tl

from keepbit._layout.gpu_plans import Walk


@triton.jit
def offset_of(position: tl.tensor, walk: Walk) -> tl.tensor:
    """The offset of the element that `walk` reaches at `position`."""
    offset = tl.full(position.shape, 0, position.dtype)
    for axis in tl.static_range(len(walk.sizes) - 1, 0, -1):
        offset += position % walk.sizes[axis] * walk.strides[axis]
        position = position // walk.sizes[axis]
    return offset + position * walk.strides[0]
