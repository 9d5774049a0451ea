"""Dropout and its fused forms."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch.nn.functional as F
from torch import Tensor

from keepbit._contract.arrays import ArrayInfo, Axes, check_float
from keepbit._contract.bitmask import BitMask
from keepbit._contract.dropout import DropoutOptions, check_mask_box
from keepbit._contract.masks import Infos
from keepbit._contract.scalars import as_tuple, check_flag, check_live_probability, check_probability
from keepbit._contract.shard import Shard
from keepbit._formulas.namespace import Named
from keepbit._operators import dropout as definitions
from keepbit._operators.dropout import check_addends
from keepbit.torch._arguments.seeds import Seed, resolve_seed
from keepbit.torch._arguments.tensors import (
    check_beside,
    check_tensor,
    info,
    infos,
    is_dtensor,
    refuse_keywords,
    type_name,
)
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._functions.in_place import check_in_place, dropout_in_place
from keepbit.torch._functions.namesakes import left_to_pytorch
from keepbit.torch._functions.observers import adjusted, count_modes, note_call
from keepbit.torch._private.dispatch import FunctionalTensor
from keepbit.torch._runtime.masks import draw_bits
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.recompute import mark_dropped_copy
from keepbit.torch._runtime.schema import DRAW


class _Dropout(Operator):
    def note_backward(self, node: Any, saved: Named) -> None:
        if isinstance(saved.get("bits"), FunctionalTensor):
            mark_dropped_copy(node, saved["bits"])


_ARGUMENTS = f"Tensor input, Tensor? seed, Tensor? bias, Tensor? residual, {DRAW}"
DROPOUT = _Dropout(
    definitions.DROPOUT,
    f"dropout({_ARGUMENTS}) -> Tensor",
    with_bits=f"dropout_with_bits({_ARGUMENTS}) -> (Tensor, Tensor)",
)


def namesake_probability(name: str, p: Any) -> float:
    """PyTorch's functions also take a bool or a 0-d tensor."""
    if type(p) is not float and (isinstance(p, bool) or (isinstance(p, Tensor) and p.ndim == 0)):
        p = float(p.item() if isinstance(p, Tensor) else p)
    return check_probability(name, p)


def mask_options(x: ArrayInfo, p: float, shared_axes: Any, shard: Any, seed_is_given: bool) -> DropoutOptions:
    return DropoutOptions(check_mask_box(x.shape, shared_axes, shard), p, seed_is_given=seed_is_given)


def draw_for(
    x: Tensor, p: float, seed: Any, shared_axes: Any, shard: Any
) -> tuple[DropoutOptions, Seed | None]:
    """Check the options of a mask for `x`, and only then draw its seed."""
    return mask_options(info(x), p, shared_axes, shard, seed is not None), resolve_seed(seed, x, p, shard)


def _check_live(operands: Infos, p: Any, *settings: Any) -> DropoutOptions | None:
    check_float("input", operands["x"].dtype)
    options = mask_options(operands["x"], check_probability("p", p), *settings)
    return options if options.p > 0.0 else None


def _check_add(operands: Infos, p: Any, training: Any, *settings: Any) -> DropoutOptions:
    check_addends("input", operands["x"], operands["residual"], operands.get("bias"))
    return mask_options(operands["x"], check_live_probability("p", p, training), *settings)


@overload
def dropout(
    input: Tensor,
    p: float | Tensor = ...,
    training: bool = ...,
    inplace: bool = ...,
    *,
    seed: Seed | None = ...,
    shared_axes: Axes = ...,
    shard: Shard | None = ...,
    return_mask: Literal[False] = ...,
) -> Tensor: ...
@overload
def dropout(
    input: Tensor,
    p: float | Tensor = ...,
    training: bool = ...,
    inplace: bool = ...,
    *,
    seed: Seed | None = ...,
    shared_axes: Axes = ...,
    shard: Shard | None = ...,
    return_mask: Literal[True],
) -> tuple[Tensor, BitMask | None]: ...
def dropout(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    shard: Shard | None = None,
    return_mask: bool = False,
) -> Tensor | tuple[Tensor, BitMask | None]:
    """`torch.nn.functional.dropout`, keeping one bit an element for backward.

    A dropped element becomes exactly 0, even if it was NaN or infinite. In eval and at `p=0` the result
    is `input` itself, and no seed is drawn.

    Args:
        input: A float tensor. The result has its type and memory format.
        p: The chance to drop, from 0 to 1.
        training: False drops nothing.
        inplace: Write the result into `input`.
        seed: An int or a 0-d int64 tensor. None draws from the default generator of `input`'s device.
        shared_axes: The axes along which the mask is shared.
        shard: Where `input` lies in a larger whole, whose mask it then gets. It needs a `seed`.
        return_mask: Return `(output, keep)`, where `keep` is a `BitMask`, or None in eval.
    """
    if count_modes():
        p, training, seed = adjusted("dropout", input, p, training, seed)
    if training is True and inplace is False and return_mask is False:
        settings = p, shared_axes, shard, seed is not None
        if results := DROPOUT.run_if_plain(_check_live, (input, None, None), settings, seed):
            return results[0]
    p = namesake_probability("p", p)
    training, return_mask = check_flag("training", training), check_flag("return_mask", return_mask)
    has_keywords = seed is not None or shard is not None or return_mask or len(as_tuple(shared_axes)) > 0
    kind = left_to_pytorch("input", input, has_keywords)
    if not training or (p == 0.0 and not return_mask):
        if kind is None:
            draw_for(input, 0.0, seed, shared_axes, shard)
        return (input, None) if return_mask else input
    if kind is not None:
        refuse_keywords(
            f"input is {kind}",
            TypeError,
            seed=seed is not None,
            shared_axes=len(as_tuple(shared_axes)) > 0,
            shard=shard is not None,
            return_mask=return_mask,
        )
        return F.dropout(input, p, training, inplace)
    if count_modes() and left_to_pytorch("input", input):  # `coverage` still waits for PyTorch's function
        note_call("dropout by formula", input, p)
    check_float("input", type_name(input))
    if inplace:
        check_in_place(input)
    options, seed = draw_for(input, p, seed, shared_axes, shard)
    if return_mask:
        options = options._replace(with_bits=True)
    if not is_dtensor(input):
        return drop(options, seed, input, inplace=inplace)
    result = on_dtensors().dropout(drop, options, seed, input)
    if not inplace:
        return result
    return (input.copy_(result[0]), result[1]) if return_mask else input.copy_(result)


def drop(options: DropoutOptions, seed: Any, input: Tensor, *, inplace: bool = False, **addends: Any) -> Any:
    """A checked call's result, with its `BitMask` if the options ask for that."""
    bits: Tensor | None
    if options.p == 0.0 and not addends:
        y, bits = input, draw_bits(options, input, None)
    elif inplace:
        y, bits = input, dropout_in_place(options, input, seed)
    else:
        y, bits = DROPOUT(options, x=input, seed=seed, **addends)
    return (y, BitMask(bits, options.box.shape)) if options.with_bits else y


def dropout_add(
    input: Tensor,
    residual: Tensor,
    p: float,
    training: bool = True,
    *,
    bias: Tensor | None = None,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    shard: Shard | None = None,
) -> Tensor:
    """`residual + dropout(input + bias)` in one pass.

    `residual` and `bias` broadcast to `input`. The result has the promoted type of the three, so a float32
    residual stays float32 under autocast. See `dropout` for the other arguments.
    """
    if count_modes():
        p, training, seed = adjusted("dropout_add", input, p, training, seed)
    settings = p, training, shared_axes, shard, seed is not None
    if results := DROPOUT.run_if_plain(_check_add, (input, bias, residual), settings, seed):
        return results[0]
    check_tensor("input", input)
    check_tensor("residual", residual)
    check_beside("input", input, residual=residual, bias=bias)
    options = _check_add(infos(x=input, residual=residual, bias=bias), *settings)
    seed = resolve_seed(seed, input, options.p, shard)
    if is_dtensor(input):
        return on_dtensors().dropout(drop, options, seed, input, bias=bias, residual=residual)
    return drop(options, seed, input, bias=bias, residual=residual)
