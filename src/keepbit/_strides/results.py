"""How a kernel's results lie in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from keepbit._contract.arrays import ArrayInfo, Shape
from keepbit._contract.kernel import Kernel, Result
from keepbit._strides.axes import ITEM_SIZES, Strided


def axis_order(shape: Shape, strides: Sequence[int], places_unit_axes: bool = False) -> list[int]:
    """The axes from outermost to innermost in memory. Those that have no place there stay put."""
    axes = range(len(shape))
    placed = [axis for axis in axes if strides[axis] != 0 and (places_unit_axes or shape[axis] != 1)]

    def is_inside(axis: int, other: int) -> bool:
        own, others = abs(strides[axis]), abs(strides[other])
        return own < others or (own == others and shape[axis] <= shape[other])

    by_stride: list[int] = []
    for axis in placed:  # PyTorch's compiler cannot sort by symbolic strides
        by_stride.insert(len([other for other in by_stride if is_inside(axis, other)]), axis)
    return [by_stride[placed.index(axis)] if axis in placed else axis for axis in axes]


def dense(dtype: str, shape: Shape, order: Sequence[int] | None = None) -> Strided:
    """Row-major by default. As in PyTorch, an empty axis takes the room of one element."""
    strides, stride = [0] * len(shape), ITEM_SIZES[dtype]
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * (shape[axis] or 1)
    return Strided(dtype, tuple(shape), tuple(strides))


def dense_like(model: Strided, dtype: str) -> Strided:
    """The layout that `torch.empty_like` gives, which is what the compiler is told to expect."""
    order = axis_order(model.shape, model.strides, places_unit_axes=True)
    steps = zip(model.shape, model.strides, dense(model.dtype, model.shape, order).strides, strict=True)
    if 0 not in model.shape and not all(size == 1 or own == wanted for size, own, wanted in steps):
        return dense(dtype, model.shape, order)
    if dtype == model.dtype:
        return model
    old, new = ITEM_SIZES[model.dtype], ITEM_SIZES[dtype]
    return Strided(dtype, model.shape, tuple(stride // old * new for stride in model.strides))


def _layout(result: Result, operands: Mapping[str, Strided], follows_order: bool) -> Strided:
    if result.like is not None:
        return dense_like(operands[result.like], result.dtype)
    model = operands[result.ordered_as] if follows_order and result.ordered_as else None
    return dense(result.dtype, result.shape, model and axis_order(model.shape, model.strides))


def infos_of(layouts: Mapping[str, Strided | None]) -> dict[str, ArrayInfo]:
    return {name: ArrayInfo(each.shape, each.dtype) for name, each in layouts.items() if each is not None}


def result_layouts(
    kernel: Kernel, options: Any, operands: Mapping[str, Strided], follows_order: bool
) -> dict[str, Strided]:
    """Of the results that are wanted. Without `follows_order`, a result's `ordered_as` is passed over."""
    wanted = kernel.describe(options, **infos_of(operands))
    return {name: _layout(wanted[name], operands, follows_order) for name in kernel.results if name in wanted}
