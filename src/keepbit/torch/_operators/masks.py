"""Making a packed mask, and applying one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract.arrays import Shape
from keepbit._contract.bitmask import BitMask, packed_size
from keepbit._contract.dropout import MaskBox
from keepbit.torch._backend import Backend
from keepbit.torch._operators.base import Operator, Run, Tensors
from keepbit.torch._operators.batching import shared_along_batch
from keepbit.torch._operators.plain import XP, exports_plainly


class Draw(NamedTuple):
    """A mask to make. A `seed` operand, where there is one, takes the place of `seed_number`."""

    box: MaskBox
    p: float
    seed_number: int  # signed, as a schema's integers are
    seed_is_given: bool

    def seed(self, operand: Tensor | None) -> int | Tensor:
        return self.seed_number % 2**64 if operand is None else operand

    def batched(self) -> "Draw":
        return self._replace(box=shared_along_batch(self.box))


class Scaling(NamedTuple):
    mask_shape: Shape
    p: float


def empty_bits(like: Tensor, shape: Shape) -> Tensor:
    return like.new_empty(packed_size(shape), dtype=torch.uint8)


def device_of(tensor: Tensor) -> Tensor:
    """`KEEP_MASK`'s first operand. Unlike `new_empty`'s result it has no batch axis under `vmap`."""
    return torch.empty(0, device=tensor.device)


def bool_mask(draw: Draw, like: Tensor, seed: Tensor | None) -> Tensor | None:
    """The mask as the formulas take it: None if nothing is dropped."""
    if draw.p == 0.0:
        return None
    if not exports_plainly():
        return BitMask(KEEP_MASK(draw, (device_of(like), seed)), draw.box.shape).to_bool()
    if draw.seed_is_given:
        raise NotImplementedError(
            "a live dropout with seed= or shard= cannot be exported to ONNX or TorchScript, whose dropout "
            "makes another mask; export in eval mode, or leave those arguments out"
        )
    ones = like.new_ones(draw.box.shape, dtype=torch.float32)
    # ONNX's Dropout takes no ratio of 1. Its mask is used because an optimiser keeps the node then.
    return ones == 0 if draw.p == 1.0 else torch.native_dropout(ones, draw.p, True)[1]


def packed(keep: Tensor | None, like: Tensor, shape: Shape) -> Tensor:
    return BitMask.from_bool(like.new_ones(shape, dtype=torch.bool) if keep is None else keep).bits


class KeepMask(Operator):
    name = "keep_mask"
    operands = ("Tensor like", "Tensor? seed")  # `like` gives only the device
    options_type = Draw
    unbatchable = ("like", "seed")

    def allocate(self, options: Draw, tensors: Tensors) -> Tensor:
        return empty_bits(tensors[0], options.box.shape)

    def run_kernel(self, backend: Backend, options: Draw, tensors: Tensors) -> Tensor:
        results = self.allocate(options, tensors)
        backend.keep_mask(results, options.box, options.p, options.seed(tensors[1]))
        return results

    def formula(self, options: Draw, tensors: Tensors) -> Tensor:
        return packed(bool_mask(options, *tensors), tensors[0], options.box.shape)

    def batched(self, options: Draw, size: int) -> Draw:
        return options.batched()

    def backward(self, options: Draw, saved: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        return None, None


class ApplyMask(Operator):
    """It is linear and its own transpose, so it is its own derivative in both modes."""

    name = "apply_mask"
    operands = ("Tensor input", "Tensor bits")
    options_type = Scaling
    unbatchable = ("bits",)

    def allocate(self, options: Scaling, tensors: Tensors) -> Tensor:
        return torch.empty_like(tensors[0])

    def run_kernel(self, backend: Backend, options: Scaling, tensors: Tensors) -> Tensor:
        results = self.allocate(options, tensors)
        x, bits = tensors
        backend.apply_mask(x, results, bits.contiguous(), options.mask_shape, options.p)
        return results

    def formula(self, options: Scaling, tensors: Tensors) -> Tensor:
        x, bits = tensors
        return _formulas.apply_mask(XP, x, BitMask(bits, options.mask_shape).to_bool(), options.p)

    def batched(self, options: Scaling, size: int) -> Scaling:
        return Scaling((1, *options.mask_shape), options.p)

    def record(self, run: Run, options: Any, tensors: Tensors, needs: Sequence[bool]) -> tuple[Any, Tensors]:
        return run(self, options, tensors), tensors[1:]

    def backward(self, options: Scaling, saved: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        return self(options, (grads[0], saved[0])), None

    def jvp(self, options: Scaling, tensors: Tensors, results: Tensors, tangents: Tensors) -> Tensors:
        return (self(options, (tangents[0], tensors[1])),)


KEEP_MASK = KeepMask()
APPLY_MASK = ApplyMask()
