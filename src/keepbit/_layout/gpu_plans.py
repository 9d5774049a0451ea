"""Where the GPU kernels find their elements. Strides count elements."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._layout.axes import broadcast_strides, memory_order, merge_axes, pick, row_major_strides

Strides = tuple[int, ...]

# Kernels index in 32 bits below this, which leaves room for the lanes of a last block that lie past the end.
NARROW_LIMIT = 2**31 - 2**20


class Walk(NamedTuple):
    """Turns a row-major position in `sizes` into an offset. Triton compiles a kernel for each rank."""

    sizes: Shape
    strides: Strides


class ElementPlan(NamedTuple):
    """A visit to each element, in the order of the first operand's memory. A walk of None is contiguous."""

    walks: tuple[Walk | None, ...]
    mask: Walk | None  # over the bits of the packed mask
    in_logical_order: bool
    wide: bool


class RowWalk(NamedTuple):
    sheets: Walk
    row_stride: int
    column_stride: int


class RowPlan(NamedTuple):
    """Softmax's data as `sheets` matrices, each of `rows` evenly spaced rows of `length` elements."""

    sheets: int
    rows: int
    length: int
    walks: tuple[RowWalk, ...]
    across: bool  # whether the first operand's rows lie closer together than its columns
    wide: bool


def is_wide(largest_index: int) -> bool:
    return largest_index >= NARROW_LIMIT


def _needs_wide(shape: Shape, operands: Sequence[Strides]) -> bool:
    reaches = (sum((size - 1) * step for size, step in zip(shape, own, strict=True)) for own in operands)
    return is_wide(max(math.prod(shape), *reaches))


def _walk(shape: Shape, strides: Strides) -> Walk:
    sizes, (steps,) = merge_axes(shape, strides)
    # A stride of 0 tells Triton that every offset is aligned.
    return Walk(sizes, steps) if sizes else Walk((1,), (0,))


def _unless_contiguous(walk: Walk) -> Walk | None:
    return None if walk.strides == (1,) else walk


def _mask_strides(mask_shape: Shape, whole: Shape) -> Strides:
    return broadcast_strides(mask_shape, row_major_strides(whole), len(whole))


@functools.lru_cache(maxsize=1024)
def plan_elements(shape: Shape, operands: tuple[Strides, ...], mask_shape: Shape) -> ElementPlan:
    order = [axis for axis in memory_order(operands[0]) if shape[axis] != 1]
    *walks, mask = (
        _unless_contiguous(_walk(pick(shape, order), pick(strides, order)))
        for strides in (*operands, _mask_strides(mask_shape, mask_shape))
    )
    return ElementPlan(tuple(walks), mask, order == sorted(order), _needs_wide(shape, operands))


@functools.lru_cache(maxsize=1024)
def plan_runs(shape: Shape, mask_shape: Shape, whole: Shape, aligned: bool) -> Walk | None:
    """The walk through the mask stream for data of `shape`, or None if it takes whole words in a row.

    The last axis is a run: it steps through the stream by 1, or repeats one bit. `aligned` says that the
    box starts on a word.
    """
    walk = _walk(shape, _mask_strides(mask_shape, whole))
    if walk.strides[-1] > 1:
        return Walk((*walk.sizes, 1), (*walk.strides, 0))
    return _unless_contiguous(walk) if aligned else walk


@functools.lru_cache(maxsize=1024)
def plan_rows(shape: Shape, operands: tuple[Strides, ...], axis: int, banded: bool) -> RowPlan:
    """Under a band, a sheet's rows are the queries, so that a row's number is its query's."""
    others = [other for other in memory_order(operands[0]) if other != axis]
    if banded:
        others.remove(axis - 1)
    sizes, steps = merge_axes(pick(shape, others), *(pick(strides, others) for strides in operands))
    if banded:
        sizes = (*sizes, shape[axis - 1])
        steps = [(*own, strides[axis - 1]) for own, strides in zip(steps, operands, strict=True)]
    elif not sizes:
        sizes, steps = (1,), [(0,)] * len(operands)
    walks = tuple(
        RowWalk(_walk(sizes[:-1], own[:-1]), own[-1], strides[axis])
        for own, strides in zip(steps, operands, strict=True)
    )
    across = sizes[-1] > 1 and 0 < walks[0].row_stride < walks[0].column_stride
    return RowPlan(math.prod(sizes[:-1]), sizes[-1], shape[axis], walks, across, _needs_wide(shape, operands))
