"""Whether two elements of one array share memory."""

from collections.abc import Sequence


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Exact, for interleaved axes too. `strides` and `itemsize` are in one unit."""
    if 0 in shape:
        return False
    axes = sorted((abs(stride), size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1)
    reaches = [itemsize - 1]
    for stride, last in axes:
        reaches.append(reaches[-1] + stride * last)

    def can_cancel(distance: int, count: int) -> bool:
        """Whether steps along the first `count` axes can bring `distance` under one element."""
        if count == 0:
            return abs(distance) < itemsize
        (stride, last), reach = axes[count - 1], reaches[count - 1]
        steps = range(
            max(-last, -((reach + distance) // stride)), min(last, (reach - distance) // stride) + 1
        )
        return any(can_cancel(distance + step * stride, count - 1) for step in steps)

    return any(
        stride == 0
        or any(can_cancel(step * stride, axis) for step in range(1, min(last, reaches[axis] // stride) + 1))
        for axis, (stride, last) in enumerate(axes)
    )
