"""Drawing, packing and applying masks, for the operators that are made of those steps."""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.bitmask import BitMask
from keepbit._contract.dropout import DropoutOptions, MaskOptions
from keepbit._operators.dropout import APPLY_MASK, KEEP_MASK
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._runtime.namespace import XP


def draw_bits(options: DropoutOptions, like: Tensor, seed: Any) -> Tensor:
    # Unlike `new_empty`'s result, this has no batch axis under `vmap`.
    return XP.run(KEEP_MASK, options, like=torch.empty(0, device=like.device), seed=seed)["bits"]


def bool_mask(options: DropoutOptions, like: Tensor, seed: Any) -> Tensor | None:
    """The mask as the formulas take it: None if nothing is dropped."""
    if options.p == 0.0:
        return None
    if not exports_plainly():
        return BitMask(draw_bits(options, like, seed), options.box.shape).to_bool()
    if options.seed_is_given:
        raise NotImplementedError(
            "a live dropout with seed= or shard= cannot be exported to ONNX or TorchScript, whose dropout "
            "makes another mask; export in eval mode, or leave those arguments out"
        )
    ones = like.new_ones(options.box.shape, dtype=torch.float32)
    # ONNX's Dropout takes no ratio of 1. Its mask is used because an optimiser keeps the node then.
    return ones == 0 if options.p == 1.0 else torch.native_dropout(ones, options.p, True)[1]


def pack_bits(options: DropoutOptions, keep: Tensor | None, like: Tensor) -> Tensor:
    return BitMask.from_bool(
        like.new_ones(options.box.shape, dtype=torch.bool) if keep is None else keep
    ).bits


def apply_bits(options: DropoutOptions, x: Tensor, bits: Tensor) -> Tensor:
    """Apply the mask that was drawn under `options` again."""
    return XP.run(APPLY_MASK, MaskOptions(options.box.shape, options.p), x=x, bits=bits)["out"]
