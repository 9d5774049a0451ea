"""The `vmap` rule that all operators share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit._formulas.namespace import Named
from keepbit.torch._runtime.launch import Results


def batched_call(
    operator: Any, options: Any, operands: Named, dims: Mapping[str, int], size: int
) -> tuple[Results, Collection[str]]:
    """The results with the batch axis first, and the names of those that have none."""
    definition, is_packed = operator.definition, getattr(options, "where_shape", None) is not None
    unbatchable = (*definition.unbatchable, "where") if is_packed else definition.unbatchable
    if not definition.is_batched or any(name in dims for name in unbatchable):
        return _one_by_one(operator, options, operands, dims, size), ()
    data = operator.tensors[0]
    rank = operands[data].ndim - (data in dims)
    folded = {
        name: value if name in unbatchable else _batch_first(value, dims.get(name), size, rank)
        for name, value in operands.items()
    }
    return operator.dispatcher.call(definition.batched(options, size), folded), ("bits",)


def _batch_first(tensor: Tensor, dim: int | None, size: int, rank: int) -> Tensor:
    """A view with the batch axis, and then `rank` axes."""
    tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *(None,) * (rank + 1 - tensor.ndim))]


def _one_by_one(operator: Any, options: Any, operands: Named, dims: Mapping[str, int], size: int) -> Results:
    def examples(value: Any, dim: int | None) -> Sequence[Any]:
        if dim is None:
            return [value] * max(size, 1)
        # An empty batch still runs one example, of zeros, for the shapes of the results.
        return value.unbind(dim) if size else [value.sum(dim, dtype=value.dtype)]

    columns = [examples(value, dims.get(name)) for name, value in operands.items()]
    results = [
        operator.dispatcher.call(options, dict(zip(operands, example, strict=True)))
        for example in zip(*columns, strict=True)
    ]
    return tuple(
        None if parts[0] is None else torch.stack(parts)[:size] for parts in zip(*results, strict=True)
    )
