"""The shared formulas on PyTorch's operators, and their derivatives by autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from keepbit._formulas import Namespace
from keepbit.torch._internals import are_bare, is_bare_call


class _Torch(Namespace):
    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def positions(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)


XP = _Torch(torch)


def exports_plainly() -> bool:
    """Whether the graph being traced, for ONNX or TorchScript, can hold only PyTorch's own operators."""
    return torch.onnx.is_in_onnx_export() or torch.jit.is_tracing()


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = "cuda" if like.is_cuda else "cpu"
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def pull_back(
    function: Callable[[Sequence[Any]], Sequence[Tensor]],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients in `needs` of `function(tensors)`. They can be differentiated in turn."""

    wanted = [index for index, need in enumerate(needs) if need]
    cotangents = [grad for grad in grads if grad is not None]

    def of_wanted(*values: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, values, strict=True))
        results = function([chosen.get(index, tensor) for index, tensor in enumerate(tensors)])
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    with without_autocast(tensors[0]):
        found = dict(
            zip(wanted, _vjp(of_wanted, [tensors[index] for index in wanted], cotangents), strict=True)
        )
    return [found.get(index) for index in range(len(tensors))]


def _vjp(
    function: Callable[..., list[Tensor]], inputs: list[Tensor], cotangents: list[Tensor]
) -> Sequence[Any]:
    # Only `torch.func` works inside its own transforms, and only plain autograd under saved-tensor hooks.
    if not (is_bare_call() and are_bare(inputs)):
        return torch.func.vjp(function, *inputs)[1](cotangents)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [tensor.view_as(tensor) for tensor in inputs]  # so that no input counts as part of another
        pairs = [pair for pair in zip(function(*inputs), cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    results, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(results, inputs, grads, create_graph=create_graph, materialize_grads=True)
