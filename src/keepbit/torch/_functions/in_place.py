"""Dropout that overwrites its input."""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.arrays import check_writable
from keepbit._contract.dropout import DropoutOptions
from keepbit._operators.dropout import DROPOUT
from keepbit._strides.overlap import overlaps_itself
from keepbit.torch._arguments.tensors import is_dtensor
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._private.dispatch import are_bare, is_bare_call
from keepbit.torch._runtime.autograd import check_unchanged, types_and_shapes
from keepbit.torch._runtime.launch import overwrite
from keepbit.torch._runtime.masks import apply_bits
from keepbit.torch._runtime.namespace import XP


def check_in_place(x: Tensor) -> None:
    if is_dtensor(x):
        on_dtensors().check_in_place(x)
    elif is_bare_call():
        if x.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "input is an inference tensor, which cannot be written in place outside inference mode; "
                "pass inplace=False"
            )
        overlaps = not x.is_contiguous() and overlaps_itself(x.shape, x.stride(), 1)
        check_writable("input", read_only=False, overlaps_itself=overlaps)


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
        made.append(overwrite(DROPOUT, options._replace(with_bits=True), x=x, seed=seed)[1])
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
        results = XP.run(DROPOUT, options, x=x, seed=seed)
        x.copy_(results["out"])
        return results.get("bits")
    if x.requires_grad and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        made: list[Tensor] = []
        _DropoutInPlace.apply(_AskToWrite.apply(x), seed, options, made)
        return made[0]
    torch.autograd.graph.increment_version(x)
    return overwrite(DROPOUT, options, x=x, seed=seed)[1]
