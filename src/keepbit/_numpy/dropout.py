"""Dropout on NumPy arrays."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, Axes, check_accumulate, check_float
from keepbit._contract.bitmask import BitMask, check_bits, packed_size
from keepbit._contract.dropout import MaskBox, check_addends, check_keep, check_mask_box
from keepbit._contract.scalars import check_flag, check_probability, check_shape
from keepbit._contract.shard import Shard
from keepbit._cpu.dropout.launch import DropoutCall, drop_rule, dropout_program
from keepbit._cpu.program import run
from keepbit._cpu.threads.teams import default_team
from keepbit._numpy.arrays import (
    Array,
    Destination,
    address,
    as_input,
    as_optional_input,
    check_out,
    info,
    layout,
    optional_info,
    optional_layout,
    unbroadcast,
)
from keepbit._numpy.seeds import Seed, resolve_seed


def _draw(
    box: MaskBox,
    p: float,
    seed: int,
    bits: Array | None,
    x: Array | None = None,
    out: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
) -> None:
    layouts = map(optional_layout, (x, out, bias, residual))
    program = dropout_program(*layouts, box.shape, box.whole, bits is not None)
    addresses = map(address, (x, out, bits, bias, residual))
    run(program, DropoutCall(*drop_rule(p), seed, box.first_index(), *addresses), default_team())  # type: ignore[arg-type]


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
    check_out(out, ArrayInfo(x.shape, dtype))
    if not training:
        p = 0.0
    number = resolve_seed(seed, p, shard)
    destination = Destination(out, x, dtype)
    bits = np.empty(packed_size(box.shape), np.uint8) if return_mask and training else None
    if p == 0.0 and residual is None:
        np.copyto(destination.array, x)  # multiplying by 1 would change the bits of some NaNs
        if bits is not None:
            _draw(box, p, number, bits)
    else:
        x, bias, residual = map(destination.safe_input, (x, bias, residual))
        _draw(box, p, number, bits, x, destination.array, bias, residual)
    y = destination.result()
    return (y, None if bits is None else BitMask(bits, box.shape)) if return_mask else y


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
        shard: Where `x` lies in a larger whole. It needs a `seed`.
        out: Where to write the result. It may be `x`.
        return_mask: Whether to return `(y, keep)`, with `keep` a `BitMask` for `dropout_backward`.
    """
    data = as_input("x", x)
    check_float("x", dtype := info(data).dtype)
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
    """`residual + dropout(x + bias)` in one pass, with `dropout`'s keywords and its two forms of result.

    `residual` and `bias` broadcast to `x`, and the result has the three's promoted type.
    """
    data, added, offset = as_input("x", x), as_input("residual", residual), as_optional_input("bias", bias)
    dtype = check_addends("x", info(data), info(added), optional_info(offset))
    return _dropout(data, offset, added, dtype, p, seed, shared_axes, training, shard, out, return_mask)


def keep_mask(
    shape: int | Sequence[int], p: float, *, seed: Seed, shared_axes: Axes = (), shard: Shard | None = None
) -> BitMask:
    """The mask that `dropout` gives an array of `shape` under the same arguments."""
    box = check_mask_box(check_shape("shape", shape), shared_axes, shard)
    p = check_probability("p", p)
    number = resolve_seed(seed, p, shard)
    bits = np.empty(packed_size(box.shape), np.uint8)
    _draw(box, p, number, bits)
    return BitMask(bits, box.shape)


def _as_bitmask(keep: Any, data: Array) -> BitMask:
    if isinstance(keep, BitMask):
        check_keep(ArrayInfo(keep.shape, "bool"), data.shape)
        check_bits(keep.bits, keep.shape)
        return keep
    array = as_input("keep", keep)
    check_keep(info(array), data.shape)
    return BitMask.from_bool(unbroadcast(array))


def _apply(name: str, x: Any, keep: Any, p: Any, out: Any, accumulate: Any) -> Array:
    data = as_input(name, x)
    check_float(name, info(data).dtype)
    p, accumulate = check_probability("p", p), check_flag("accumulate", accumulate)
    check_accumulate(accumulate, out is not None)
    check_out(out, info(data))
    if keep is None:
        mask, p = BitMask.from_bool(np.ones((1,) * data.ndim, bool)), 0.0
    else:
        mask = _as_bitmask(keep, data)
    destination = Destination(out, data)
    result = destination.array
    if keep is None and not accumulate:
        np.copyto(result, data)
        return destination.result()
    data = destination.safe_input(data)
    bits = destination.safe_input(np.ascontiguousarray(mask.bits))
    earlier = result if accumulate else None
    program = dropout_program(
        layout(data), layout(result), None, optional_layout(earlier), mask.shape, None, True
    )
    call = DropoutCall(
        *drop_rule(p),
        x=address(data),
        out=address(result),
        bits=address(bits),
        residual=address(earlier),
        accumulate=accumulate,
    )
    run(program, call, default_team())
    return destination.result()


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
