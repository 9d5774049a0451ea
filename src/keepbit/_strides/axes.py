"""Broadcasting, ordering and merging axes."""

import math
from collections.abc import Sequence
from string import ascii_lowercase
from typing import NamedTuple

from keepbit._contract.arrays import FLOATS, INTEGERS, Shape
from keepbit._contract.masks import BIT

_NUMBER_SIZES = {dtype: int(dtype.lstrip(ascii_lowercase)) // 8 for dtype in (*INTEGERS, *FLOATS)}
ITEM_SIZES = {"bool": 1, **_NUMBER_SIZES, BIT: 0}
# A kernel learns the type of a secondary operand at run time, as one of these numbers. Shifted right by
# 4, each is the size of an item.
TYPE_CODES = {dtype: size << 4 | number for number, (dtype, size) in enumerate(ITEM_SIZES.items())}


class Strided(NamedTuple):
    """An array without its address. Strides are in bytes, or for a `BitMask` in bits."""

    dtype: str
    shape: Shape
    strides: tuple[int, ...]


class Walk(NamedTuple):
    """Turns a row-major index over `shape` into an offset."""

    rank: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def row_major_strides(shape: Sequence[int], item_size: int = 1) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def contiguous(dtype: str, shape: Shape) -> Strided:
    return Strided(dtype, shape, row_major_strides(shape, ITEM_SIZES[dtype]))


def where_layout(where: Strided | None, where_shape: Shape | None) -> Strided | None:
    """`where` as it is, or the `BitMask` of `where_shape` whose bytes it holds."""
    return where if where_shape is None else Strided(BIT, where_shape, row_major_strides(where_shape))


def is_contiguous(array: Strided) -> bool:
    return merge_axes(array.shape, array.strides)[1][0] in ((), (ITEM_SIZES[array.dtype],))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """The strides of an array once it is broadcast to `rank` axes."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (*(0,) * (rank - len(shape)), *own)


def strides_of(array: Strided | None, rank: int) -> tuple[int, ...]:
    """As `broadcast_strides`; an absent array stands still."""
    return (0,) * rank if array is None else broadcast_strides(array.shape, array.strides, rank)


def type_code(array: Strided | None) -> int:
    return -1 if array is None else TYPE_CODES[array.dtype]


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from the largest stride to the smallest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def pick(values: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(values[axis] for axis in axes)


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Shape, list[tuple[int, ...]]]:
    """Drop axes of size 1, and join neighbours that every operand walks as one axis."""
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        step = tuple(operand[axis] for operand in strides)
        if sizes and all(outer == inner * size for outer, inner in zip(steps[-1], step, strict=True)):
            sizes[-1] *= size
            steps[-1] = step
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), [tuple(step[operand] for step in steps) for operand in range(len(strides))]


def walk(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int] | None = None) -> Walk:
    """The shortest walk over `axes`, or over all axes. It has two axes or more: rows and a run."""
    if axes is not None:
        shape, strides = pick(shape, axes), pick(strides, axes)
    if 0 in shape:  # nothing is visited, and the other strides may not even fit 64 bits
        shape, strides = (), ()
    sizes, (steps,) = merge_axes(shape, strides)
    missing = max(2 - len(sizes), 0)
    return Walk(len(sizes) + missing, (1,) * missing + sizes, (0,) * missing + steps)
