"""PyTorch's operations, as the operators' definitions take them."""

from typing import Any

import torch
from torch import Tensor

from keepbit._formulas.namespace import Named, Namespace
from keepbit.torch._arguments.indices import checked, is_on_host

OPERATORS: dict[str, Any] = {}  # each `Operator`, by its definition's name


class _Torch(Namespace):
    def has_float64(self, array: Tensor) -> bool:
        return array.is_cpu or array.is_cuda

    def run(self, operator: Any, options: Any, /, **operands: Any) -> Named:
        pairs = zip(operator.results, OPERATORS[operator.name](options, **operands), strict=True)
        return {name: result for name, result in pairs if result is not None}

    def checked(self, name: str, index: Tensor, count: int | None, rule: Any = "in range") -> Tensor:
        return checked(name, index, count, rule)

    def count_of(self, index: Tensor) -> int | None:
        return (int(index.max()) + 1 if index.numel() else 0) if is_on_host(index) else None

    def spread(self, array: Tensor, like: Tensor) -> Tensor:
        return array.expand_as(like).clone()  # it may become a result's tangent, and be written to

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def positions(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def segment_sum(self, rows: Tensor, index: Tensor, count: int) -> Tensor:
        return rows.new_zeros((count, *rows.shape[1:])).scatter_add(0, _for_each_element(index, rows), rows)

    def segment_max(self, rows: Tensor, index: Tensor, count: int) -> Tensor:
        lowest = rows.new_full((count, *rows.shape[1:]), -torch.inf)
        return lowest.scatter_reduce(0, _for_each_element(index, rows), rows, "amax")


def _for_each_element(index: Tensor, rows: Tensor) -> Tensor:
    return index.long()[(..., *(None,) * (rows.ndim - 1))].expand_as(rows)


XP = _Torch(torch)
