"""Masks on their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from keepbit._contract.arrays import Axes, check_float
from keepbit._contract.bitmask import BitMask, check_not_stretched, from_tree
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.scalars import check_probability, check_shape
from keepbit._contract.shard import Shard
from keepbit._operators import dropout as definitions
from keepbit._operators.dropout import check_keep, check_packed_keep
from keepbit.torch._arguments.seeds import Seed, resolve_seed
from keepbit.torch._arguments.tensors import (
    check_beside,
    check_tensor,
    info,
    is_dtensor,
    type_name,
    without_broadcast,
)
from keepbit.torch._arguments.visibility import bits_beside
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._private.trees import register_tree
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import DRAW

register_tree(BitMask, "bits", "_tree_context", from_tree)

# `like` gives only the device.
KEEP_MASK = Operator(definitions.KEEP_MASK, f"keep_mask(Tensor like, Tensor? seed, {DRAW}) -> Tensor")
APPLY_MASK = Operator(
    definitions.APPLY_MASK, "apply_mask(Tensor input, Tensor bits, SymInt[] mask_shape, float p) -> Tensor"
)


def keep_mask(
    shape: int | Sequence[int],
    p: float,
    *,
    seed: Seed | None,
    shared_axes: Axes = (),
    shard: Shard | None = None,
    device: torch.device | str | int | None = None,
) -> BitMask:
    """The mask that `dropout` gives a tensor of `shape`, with the shared axes set to 1.

    `device` defaults to that of a tensor `seed`, or else to the default device.
    """
    p = check_probability("p", p)
    box = check_mask_box(check_shape("shape", shape), shared_axes, shard)
    like = torch.empty(0, device=seed.device if device is None and isinstance(seed, Tensor) else device)
    check_tensor("the mask", like)
    options = DropoutOptions(box, p, seed_is_given=seed is not None)
    return BitMask(KEEP_MASK(options, like=like, seed=resolve_seed(seed, like, p, shard))[0], box.shape)


def apply_mask(input: Tensor, keep: BitMask | Tensor | None, p: float) -> Tensor:
    """Dropout with a mask that you give: scale what it keeps by `1 / (1 - p)`, and zero the rest.

    `keep` is a `BitMask` or a bool tensor, with `input`'s rank and each axis of `input`'s size or 1.
    With None, the result is `input` itself.
    """
    check_tensor("input", input)
    check_float("input", type_name(input))
    p = check_probability("p", p)
    if keep is None:
        return input
    if isinstance(keep, Tensor):
        check_beside("input", input, keep=keep)
        check_keep(info(keep), tuple(input.shape))
    elif not isinstance(keep, BitMask):
        raise TypeError(f"keep is a {type(keep).__name__}; it must be a BitMask, a bool tensor or None")
    if is_dtensor(input):
        return on_dtensors().apply_mask(apply_mask, input, keep, p)
    if isinstance(keep, Tensor):
        keep = BitMask.from_bool(without_broadcast(keep))
    check_packed_keep(keep, tuple(input.shape))
    check_not_stretched("keep", keep, tuple(input.shape))
    bits = bits_beside("keep", input, keep)
    check_beside("input", input, keep=bits)
    return APPLY_MASK(MaskOptions(keep.shape, p), x=input, bits=bits)[0]
