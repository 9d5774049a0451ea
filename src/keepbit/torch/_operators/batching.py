"""The `vmap` rule that all operators share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from keepbit._contract.dropout import MaskBox

if TYPE_CHECKING:
    from keepbit.torch._operators.base import Operator

Dims = Sequence[int | None]


def shared_along_batch(box: MaskBox) -> MaskBox:
    return MaskBox((1, *box.shape), (1, *box.whole), (0, *box.start))


def batched_call(
    operator: "Operator", options: Any, tensors: Sequence[Any], dims: Dims, size: int
) -> tuple[Any, Any]:
    """Return the results, and the batch axis of each."""
    foldable = [name not in operator.unbatchable for name in operator.operand_names]
    if any(dim is not None and not folds for dim, folds in zip(dims, foldable, strict=True)):
        return _one_by_one(operator, options, tensors, dims, size), 0
    rank = tensors[0].ndim - (dims[0] is not None)
    folded = [
        _batch_first(tensor, dim, size, rank) if folds and tensor is not None else tensor
        for tensor, dim, folds in zip(tensors, dims, foldable, strict=True)
    ]
    results = operator.dispatch(operator.batched(options, size), folded)
    if operator.results == 1:
        return results, 0
    return results, tuple(None if index in operator.unbatched_results else 0 for index in range(len(results)))


def _batch_first(tensor: Tensor, dim: int | None, size: int, rank: int) -> Tensor:
    """A view with the batch axis, and then `rank` axes."""
    tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *(None,) * (rank + 1 - tensor.ndim))]


def _one_by_one(operator: "Operator", options: Any, tensors: Sequence[Any], dims: Dims, size: int) -> Any:
    def examples(tensor: Any, dim: int | None) -> Sequence[Any]:
        if dim is None:
            return [tensor] * max(size, 1)
        # An empty batch still runs one example, of zeros, for the shapes of the results.
        return tensor.unbind(dim) if size else [tensor.sum(dim, dtype=tensor.dtype)]

    columns = [examples(tensor, dim) for tensor, dim in zip(tensors, dims, strict=True)]
    results = [operator.dispatch(options, example) for example in zip(*columns, strict=True)]
    if operator.results == 1:
        return torch.stack(results)[:size]
    return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
