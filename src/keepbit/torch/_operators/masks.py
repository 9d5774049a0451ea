"""Making a packed mask, and applying one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract import dropout as contract
from keepbit._contract.bitmask import BitMask
from keepbit._contract.dropout import DropoutOptions, MaskOptions
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._runtime.autograd import Gradient
from keepbit.torch._runtime.batching import shared_along_batch
from keepbit.torch._runtime.launch import Named
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

BOX = "SymInt[] box_shape, SymInt[] box_whole, SymInt[] box_start"
DRAW = f"{BOX}, float p, SymInt seed_number, bool seed_is_given"


def batched_draw(options: DropoutOptions) -> DropoutOptions:
    return options._replace(box=shared_along_batch(options.box))


def draw_bits(options: DropoutOptions, like: Tensor, seed: Any) -> Tensor:
    # Unlike `new_empty`'s result, this has no batch axis under `vmap`.
    return KEEP_MASK(options, like=torch.empty(0, device=like.device), seed=seed)[0]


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


def packed(options: DropoutOptions, keep: Tensor | None, like: Tensor) -> Tensor:
    return BitMask.from_bool(
        like.new_ones(options.box.shape, dtype=torch.bool) if keep is None else keep
    ).bits


class KeepMask(Operator):
    """`like` gives only the device."""

    kernel = contract.KEEP_MASK
    schemas = (Schema(f"keep_mask(Tensor like, Tensor? seed, {DRAW}) -> Tensor", DropoutOptions),)
    unbatchable = ("like", "seed")

    def formula(self, options: DropoutOptions, **operands: Any) -> Named:
        like = operands["like"]
        return {"bits": packed(options, bool_mask(options, like, operands.get("seed")), like)}

    def batched(self, options: DropoutOptions, size: int) -> DropoutOptions:
        return batched_draw(options)


class ApplyMask(Operator):
    """It is linear and its own transpose, so it is its own derivative in both modes."""

    kernel = contract.APPLY_MASK
    schemas = (
        Schema("apply_mask(Tensor input, Tensor bits, SymInt[] mask_shape, float p) -> Tensor", MaskOptions),
    )
    unbatchable = ("bits",)

    def formula(self, options: MaskOptions, **operands: Any) -> Named:
        keep = BitMask(operands["bits"], options.mask_shape).to_bool()
        return {"out": _formulas.apply_mask(XP, operands["x"], keep, options.p)}

    def batched(self, options: MaskOptions, size: int) -> MaskOptions:
        return MaskOptions((1, *options.mask_shape), options.p)

    def saves(self, options: MaskOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        return options, ("bits",)

    def gradient(self, options: MaskOptions, needs: Collection[str]) -> Gradient:
        return Gradient(self, options, ("x",), {"x": "out"})

    def jvp(self, options: MaskOptions, operands: Named, results: Named, tangents: Named) -> Named:
        return {"out": self(options, x=tangents["x"], bits=operands["bits"])[0]}


KEEP_MASK = KeepMask()
APPLY_MASK = ApplyMask()


def apply_bits(options: DropoutOptions, x: Tensor, bits: Tensor) -> Tensor:
    """Apply the mask that was drawn under `options` again."""
    return APPLY_MASK(MaskOptions(options.box.shape, options.p), x=x, bits=bits)[0]
