"""PyTorch's operators, as the shared formulas take them."""

import torch
from torch import Tensor

from keepbit._formulas import Namespace


class _Torch(Namespace):
    def has_float64(self, array: Tensor) -> bool:
        return array.is_cpu or array.is_cuda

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
