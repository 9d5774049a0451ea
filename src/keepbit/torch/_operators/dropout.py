"""`residual + dropout(x + bias)`, and dropout in place."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract import dropout as contract
from keepbit._contract.dropout import DropoutOptions, MaskOptions
from keepbit.torch._operators.masks import APPLY_MASK, DRAW, apply_bits, batched_draw, bool_mask, packed
from keepbit.torch._private.dispatch import FunctionalTensor, are_bare, is_bare_call
from keepbit.torch._runtime.autograd import Gradient, check_unchanged, types_and_shapes
from keepbit.torch._runtime.launch import Named, overwrite
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import Schema

_ARGUMENTS = f"Tensor input, Tensor? seed, Tensor? bias, Tensor? residual, {DRAW}"


class Dropout(Operator):
    kernel = contract.DROPOUT
    schemas = (
        Schema(f"dropout({_ARGUMENTS}) -> Tensor", DropoutOptions),
        Schema(f"dropout_with_bits({_ARGUMENTS}) -> (Tensor, Tensor)", DropoutOptions, with_bits=True),
    )
    unbatched_results = constant_results = ("bits",)

    def schema_for(self, options: DropoutOptions) -> Schema:
        return self.schemas[1 if options.with_bits else 0]

    def formula(self, options: DropoutOptions, **operands: Any) -> Named:
        x, keep = operands["x"], bool_mask(options, operands["x"], operands.get("seed"))
        out = _formulas.dropout_add(XP, x, operands.get("residual"), operands.get("bias"), keep, options.p)
        return {"out": out, "bits": packed(options, keep, x)} if options.with_bits else {"out": out}

    def batched(self, options: DropoutOptions, size: int) -> DropoutOptions:
        return batched_draw(options)

    def saves(self, options: DropoutOptions, needs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
        if options.p == 0.0 or not ("x" in needs or "bias" in needs):
            return options, ()
        return options._replace(with_bits=True), ("bits",)

    def gradient(self, options: DropoutOptions, needs: Collection[str]) -> Gradient | None:
        if not self.saves(options, needs)[1]:
            return None
        given = MaskOptions(options.box.shape, options.p)
        return Gradient(APPLY_MASK, given, ("x",), {"x": "out", "bias": "out", "residual": "x"})

    def backward(self, options: DropoutOptions, needs: Collection[str], saved: Named, grads: Named) -> Named:
        return super().backward(options, needs, saved, grads) if saved else dict.fromkeys(needs, grads["out"])

    def note_backward(self, node: Any, saved: Named) -> None:
        if isinstance(saved.get("bits"), FunctionalTensor):
            from keepbit.torch._runtime.recompute import mark_dropped_copy

            mark_dropped_copy(node, saved["bits"])

    def jvp(self, options: DropoutOptions, operands: Named, results: Named, tangents: Named) -> Named:
        out = results["out"]
        dx = tangents["x"].to(out.dtype) if "x" in tangents else torch.zeros_like(out)
        linear = tangents | {"x": dx, "seed": operands.get("seed")}
        return {"out": self(options._replace(with_bits=False), **linear)[0]}


DROPOUT = Dropout()


class _AskToWrite(torch.autograd.Function):
    """Writes nothing. Autograd refuses a write only after `forward`, when a real one would have been made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy


class _DropoutInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Any, options: DropoutOptions, made: list[Any]) -> Tensor:
        # The bits leave through `made`, because a function that writes to a view may have only one result.
        made.append(overwrite(contract.DROPOUT, options._replace(with_bits=True), x=x, seed=seed)[1])
        ctx.mark_dirty(x)
        ctx.save_for_backward(*made)
        ctx.options, ctx.expected = options, types_and_shapes((*made, x))
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (bits,) = ctx.saved_tensors
        check_unchanged((bits,), (dy,), ctx.expected)
        return apply_bits(ctx.options, dy, bits), None, None, None


def dropout_in_place(options: DropoutOptions, x: Tensor, seed: Any) -> Tensor | None:
    """Overwrite `x`, and return the bits if they are asked for."""
    if not (is_bare_call() and are_bare((x, seed if isinstance(seed, Tensor) else None))):
        y, bits = DROPOUT(options, x=x, seed=seed)
        x.copy_(y)
        return bits
    if x.requires_grad and torch.is_grad_enabled():
        made: list[Tensor] = []
        _DropoutInPlace.apply(_AskToWrite.apply(x), seed, options, made)
        return made[0]
    torch.autograd.graph.increment_version(x)
    return overwrite(contract.DROPOUT, options, x=x, seed=seed)[1]
