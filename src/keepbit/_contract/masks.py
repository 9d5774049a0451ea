"""What hides an element, in softmax and attention alike: the checks, and the shapes that back ends take."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from keepbit._contract import arrays
from keepbit._contract.arrays import FLOATS, INTEGERS, ArrayInfo, Shape, broadcasts_to
from keepbit._contract.bitmask import BitMask
from keepbit._contract.scalars import MAX_ELEMENTS, check_flag, check_integer

BOUNDS = ("lengths", "starts")  # one integer for each row
MASKS = ("where", *BOUNDS, "bias", "sinks")  # these broadcast to the data
BIT = "bit"  # the type of a `BitMask`'s elements

Infos = Mapping[str, ArrayInfo]  # of the masks that are given: `where`, `lengths`, `starts` and `bias`
Causal = bool | Literal["upper_left", "lower_right"]
Window = tuple[int | None, int | None]

_DIAGONALS = ("upper_left", "lower_right")


class Band(NamedTuple):
    """`causal` and `window` as one rule: row `i` sees `i + low <= j <= i + high`. None sets no limit."""

    low: int | None = None
    high: int | None = None


def _with_axes(where: ArrayInfo, index: list[str]) -> str:
    subscript = f"[{', '.join(index)}]"
    return f"BitMask.from_bool(where.to_bool(){subscript})" if where.dtype == BIT else f"where{subscript}"


def _shape_advice(where: ArrayInfo, name: str, shape: Shape, is_choice: bool) -> str:
    """Each reading of a misshapen `where` that fits the data, and how to ask for it."""
    own, missing, ways = tuple(where.shape), len(shape) - len(where.shape), []
    if missing > 0 and len(own) > 1:
        if broadcasts_to((own[0], *(1,) * missing, *own[1:]), shape):
            index = [":", *["None"] * missing, *[":"] * (len(own) - 1)]
            ways.append(
                f"if its first axis is the batch, as a padding mask's is, pass {_with_axes(where, index)}"
            )
        if broadcasts_to(own, shape):
            ways.append(f"if it has the last axes of {name}, pass {_with_axes(where, ['None'] * missing)}")
    if own == tuple(shape[:-1]):
        ways.append(f"if it hides whole rows, pass {_with_axes(where, ['...', 'None'])}")
        if is_choice:
            ways[-1] += (
                ", or for a log-probability of 0 there, leave it out and give those rows labels of -100"
            )
    elif where.dtype in ("int32", "uint32") and own and 1 < own[-1] < shape[-1]:
        ways.append(f"if it holds a grammar's packed words, pass BitMask.from_words(where, {shape[-1]})")
    return "".join(f"; {way}" for way in ways)


def _check_where(where: ArrayInfo, name: str, shape: Shape, is_choice: bool) -> None:
    if where.dtype not in ("bool", BIT) and where.dtype not in INTEGERS:
        additive = f"add an additive one to {name}" if is_choice else "bias= for an additive one"
        advice = f"; pass `mask != 0` for a mask of zeros and ones, or {additive}" * (where.dtype in FLOATS)
        raise TypeError(f"where has type {where.dtype}, but must be bool or integer{advice}")
    if len(where.shape) < len(shape) and any(size != 1 for size in where.shape[:-1]):
        fault = (
            f"beside {name} of shape {tuple(shape)}, so its axes are ambiguous; it needs {len(shape)} axes"
        )
    elif not broadcasts_to(where.shape, shape):
        fault = (
            f"which does not broadcast to {tuple(shape)}, the shape of {name}; each axis must have that "
            "size or 1"
        )
    else:
        return
    advice = _shape_advice(where, name, shape, is_choice)
    raise ValueError(f"where has shape {tuple(where.shape)}, {fault}{advice}")


def fitted_bounds(bounds: Any) -> Any:
    """Clamp Python's ints, alone or in lists, to what int64 holds. Anything else stays as it is."""
    if isinstance(bounds, (list, tuple)):
        return [fitted_bounds(bound) for bound in bounds] if bounds else np.empty(0, np.int64)
    return min(max(bounds, 0), MAX_ELEMENTS) if type(bounds) is int else bounds


def aligned_bounds_shape(bounds: Shape, rank: int, axis: int) -> Shape:
    """The shape that makes `lengths` or `starts` broadcast to the data."""
    others = (*bounds, *(1,) * (rank - 1 - len(bounds)))
    return (*others[:axis], 1, *others[axis:])


def mask_infos(masks: Mapping[str, Any], info: Callable[[Any], ArrayInfo]) -> Infos:
    """`info` describes one of the front end's own arrays."""
    return {
        name: ArrayInfo(mask.shape, BIT) if isinstance(mask, BitMask) else info(mask)
        for name, mask in masks.items()
    }


def mask_operands(masks: Mapping[str, Any], rank: int, axis: int) -> dict[str, Any]:
    """Any front end's checked masks, as back ends take them. A `BitMask` becomes its bytes."""
    operands = dict(masks)
    for name, mask in masks.items():
        if name in BOUNDS:
            operands[name] = mask.reshape(aligned_bounds_shape(tuple(mask.shape), rank, axis))
        elif isinstance(mask, BitMask):
            operands[name] = mask.bits
    return operands


def _check_bounds(own_name: str, bounds: ArrayInfo, name: str, shape: Shape, axis: int) -> None:
    arrays.check_integers(own_name, bounds)
    if len(bounds.shape) >= len(shape) or not broadcasts_to(
        aligned_bounds_shape(bounds.shape, len(shape), axis), shape
    ):
        raise ValueError(
            f"{own_name} has shape {tuple(bounds.shape)}; from the left, its axes must be the other axes of "
            f"{name}, {(*shape[:axis], *shape[axis + 1 :])}, each of that size or 1"
        )


def check_masks(name: str, shape: Shape, axis: int, masks: Infos, is_choice: bool = False) -> Shape | None:
    """Return the options' `where_shape`: that of `where` if it is a `BitMask`."""
    where = masks.get("where")
    if where is not None:
        _check_where(where, name, shape, is_choice)
    for own_name in BOUNDS:
        if own_name in masks:
            _check_bounds(own_name, masks[own_name], name, shape, axis)
    if "bias" in masks:
        arrays.check_addend("bias", masks["bias"], name, shape)
    return tuple(where.shape) if where is not None and where.dtype == BIT else None


def _check_window(window: Any) -> tuple[int | None, ...]:
    wanted = "(left, right), each an int from 0 up or None"
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window is {window!r}; it must be {wanted}")
    sides = tuple(
        None if side is None else check_integer("a side of window", side, "an int or None") for side in window
    )
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"window is {window!r}; it must be {wanted}")
    # No array is this long, and the rest of the int64 range is room to add a position.
    return tuple(None if side is None or side >= 2**62 else side for side in sides)


def _check_causal(causal: Any) -> bool | str:
    if not isinstance(causal, str):
        return check_flag("causal", causal)
    if causal not in _DIAGONALS:
        raise ValueError(f"causal is {causal!r}; it must be True, False, 'upper_left' or 'lower_right'")
    return causal


def check_band(causal: Any, window: Any, shape: Shape, axis: int) -> Band:
    causal = _check_causal(causal)
    if not causal and window is None:
        return Band()
    left, right = (None, None) if window is None else _check_window(window)
    given = f"causal={causal!r}" if causal else "window"  # its sides may be symbolic, and so have no text
    if len(shape) < 2 or axis != len(shape) - 1:
        raise ValueError(
            f"{given} is for the last axis of an array with 2 axes or more, but axis is {axis} and the "
            f"shape is {tuple(shape)}; use where= instead"
        )
    queries, keys = shape[-2:]
    if not isinstance(causal, str) and queries != keys:
        raise ValueError(
            f"{given} is ambiguous with {queries} queries and {keys} keys; say where the diagonal lies, "
            "with causal='upper_left' (the first query is the first key) or causal='lower_right' "
            "(the last query is the last key)"
        )
    diagonal = keys - queries if causal == "lower_right" else 0
    if causal:
        right = 0
    return Band(None if left is None else diagonal - left, None if right is None else diagonal + right)
