"""Dropout on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, Axes, check_float
from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.scalars import check_flag, check_probability, check_shape
from keepbit._contract.shard import Shard
from keepbit._numpy.arrays import Array, as_input, check_out, copy_into, dtype_name, info, without_broadcast
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed
from keepbit._operators import dropout as operators
from keepbit._operators.dropout import check_addends, check_keep, check_packed_keep


def _dropout(
    x: Array,
    bias: Array | None,
    residual: Array | None,
    dtype: str,
    p: Any,
    seed: Seed,
    shared_axes: Any,
    training: Any,
    shard: Any,
    out: Any,
    return_mask: Any,
) -> Any:
    p = check_probability("p", p)
    training, return_mask = check_flag("training", training), check_flag("return_mask", return_mask)
    box = check_mask_box(x.shape, shared_axes, shard)
    if out is not None:
        check_out(out, ArrayInfo(x.shape, dtype))
    options = DropoutOptions(box, p if training else 0.0, with_bits=return_mask and training)
    number = resolve_seed(seed, options.p, shard)
    if options.p == 0.0 and residual is None:
        results = launch(operators.KEEP_MASK, options, seed=number) if options.with_bits else {}
        results["out"] = copy_into(out, x)
    else:
        results = launch(operators.DROPOUT, options, out, x=x, bias=bias, residual=residual, seed=number)
    keep = rebuild_bitmask(results["bits"], box.shape) if options.with_bits else None
    return (results["out"], keep) if return_mask else results["out"]


@overload
def dropout(
    x: ArrayLike,
    p: float = ...,
    *,
    seed: Seed = ...,
    shared_axes: Axes = ...,
    training: bool = ...,
    shard: Shard | None = ...,
    out: Array | None = ...,
    return_mask: Literal[False] = ...,
) -> Array: ...
@overload
def dropout(
    x: ArrayLike,
    p: float = ...,
    *,
    seed: Seed = ...,
    shared_axes: Axes = ...,
    training: bool = ...,
    shard: Shard | None = ...,
    out: Array | None = ...,
    return_mask: Literal[True],
) -> tuple[Array, BitMask | None]: ...
def dropout(
    x: ArrayLike,
    p: float = 0.5,
    *,
    seed: Seed = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    out: Array | None = None,
    return_mask: bool = False,
) -> Array | tuple[Array, BitMask | None]:
    """Set each element to +0 with chance `p`, and multiply the others by `1 / (1 - p)`.

    The mask depends only on `seed`, `p` and each element's position.

    Args:
        x: float16, bfloat16, float32 or float64, with any strides.
        p: The chance to drop, from 0 to 1.
        seed: An int, a `numpy.random.Generator` to draw one from, or None for fresh entropy.
        shared_axes: The axes along which the mask is shared.
        training: If false, nothing is dropped and the mask is None.
        shard: Where `x` lies in a larger array, whose mask it then gets. It needs a `seed`.
        out: Where to write the result. It may be `x`.
        return_mask: Whether to return `(y, keep)`, with `keep` a `BitMask` for `dropout_backward`.
    """
    data = as_input("x", x)
    check_float("x", dtype := dtype_name(data.dtype))
    return _dropout(data, None, None, dtype, p, seed, shared_axes, training, shard, out, return_mask)


def dropout_add(
    x: ArrayLike,
    residual: ArrayLike,
    p: float,
    *,
    bias: ArrayLike | None = None,
    seed: Seed = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    out: Array | None = None,
    return_mask: bool = False,
) -> Any:
    """`residual + dropout(x + bias)` in one pass, with the same keywords as `dropout`.

    `residual` and `bias` broadcast to `x`, and the result has the promoted type of all three.
    """
    data, added = as_input("x", x), as_input("residual", residual)
    offset = None if bias is None else as_input("bias", bias)
    dtype = check_addends("x", info(data), info(added), None if offset is None else info(offset))
    return _dropout(data, offset, added, dtype, p, seed, shared_axes, training, shard, out, return_mask)


def keep_mask(
    shape: int | Sequence[int], p: float, *, seed: Seed, shared_axes: Axes = (), shard: Shard | None = None
) -> BitMask:
    """The mask that `dropout` gives an array of `shape` under the same arguments."""
    box = check_mask_box(check_shape("shape", shape), shared_axes, shard)
    p = check_probability("p", p)
    results = launch(operators.KEEP_MASK, DropoutOptions(box, p), seed=resolve_seed(seed, p, shard))
    return BitMask(results["bits"], box.shape)


def _as_bitmask(keep: Any, data: Array) -> BitMask:
    if isinstance(keep, BitMask):
        check_packed_keep(keep, data.shape)
        return keep
    array = as_input("keep", keep)
    check_keep(info(array), data.shape)
    return BitMask.from_bool(without_broadcast(array))


def _apply(name: str, x: Any, keep: Any, p: Any, out: Any, accumulate: Any) -> Array:
    data = as_input(name, x)
    check_float(name, info(data).dtype)
    p, accumulate = check_probability("p", p), check_flag("accumulate", accumulate)
    check_out(out, info(data), accumulate)
    if keep is None and not accumulate:
        return copy_into(out, data)
    if keep is None:
        keep, p = np.ones((1,) * data.ndim, bool), 0.0
    mask = _as_bitmask(keep, data)
    bits, earlier = np.ascontiguousarray(mask.bits), as_input("out", out) if accumulate else None
    options = MaskOptions(mask.shape, p)
    return launch(operators.APPLY_MASK, options, out, x=data, bits=bits, residual=earlier)["out"]


def apply_mask(
    x: ArrayLike,
    keep: BitMask | ArrayLike | None,
    p: float,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Dropout with a mask that you give.

    Args:
        x: float16, bfloat16, float32 or float64.
        keep: A `BitMask` or a bool array of `x`'s rank, each axis of `x`'s size or 1. With None, nothing
            is dropped or scaled.
        p: The chance that the mask was drawn with. Kept elements are multiplied by `1 / (1 - p)`.
        out: Where to write the result. It may be `x`.
        accumulate: Whether to add the result to `out`.
    """
    return _apply("x", x, keep, p, out, accumulate)


def dropout_backward(
    dy: ArrayLike,
    keep: BitMask | ArrayLike | None,
    p: float,
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The gradient of dropout's input, given that of its output: the same operation as `apply_mask`."""
    return _apply("dy", dy, keep, p, out, accumulate)
