"""Where dropout's kernels find their elements. Strides count elements."""

import functools
from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._gpu.walks import Strides, Walk, mask_strides, needs_wide, shortest_walk
from keepbit._strides.axes import memory_order, pick


class ElementPlan(NamedTuple):
    """A visit to each element, in the order of the first operand's memory. A walk of None is contiguous."""

    walks: tuple[Walk | None, ...]
    mask: Walk | None  # over the bits of the packed mask
    in_logical_order: bool
    wide: bool


def _unless_contiguous(walk: Walk) -> Walk | None:
    return None if walk.strides == (1,) else walk


@functools.lru_cache(maxsize=1024)
def plan_elements(shape: Shape, operands: tuple[Strides, ...], mask_shape: Shape) -> ElementPlan:
    order = [axis for axis in memory_order(operands[0]) if shape[axis] != 1]
    *walks, mask = (
        _unless_contiguous(shortest_walk(pick(shape, order), pick(strides, order)))
        for strides in (*operands, mask_strides(mask_shape, mask_shape, len(shape)))
    )
    return ElementPlan(tuple(walks), mask, order == sorted(order), needs_wide(shape, operands))


@functools.lru_cache(maxsize=1024)
def plan_runs(shape: Shape, mask_shape: Shape, whole: Shape, aligned: bool) -> Walk | None:
    """The walk through the mask stream for data of `shape`, or None if it takes whole words in a row.

    The last axis is a run: it steps through the stream by 1, or repeats one bit. `aligned` says that the
    box starts on a word.
    """
    walk = shortest_walk(shape, mask_strides(mask_shape, whole, len(shape)))
    if walk.strides[-1] > 1:
        return Walk((*walk.sizes, 1), (*walk.strides, 0))
    return _unless_contiguous(walk) if aligned else walk
