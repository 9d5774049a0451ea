"""The shared formulas on PyTorch's operators, and their derivatives by autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from keepbit._formulas import Namespace


class _Torch(Namespace):
    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def positions(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)


XP = _Torch(torch)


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

    def of_needed(needed: dict[int, Tensor]) -> list[Tensor]:
        results = function([needed.get(index, tensor) for index, tensor in enumerate(tensors)])
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    with without_autocast(tensors[0]):
        pull = torch.func.vjp(of_needed, {index: tensors[index] for index, need in enumerate(needs) if need})[
            1
        ]
        (found,) = pull([grad for grad in grads if grad is not None])
    return [found.get(index) for index in range(len(tensors))]
