"""Checking an index's values wherever the host can see them, as it can a compiled program's on the CPU."""

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.graph import check_in_range, check_offsets
from keepbit.torch._internals import are_bare, is_bare_call
from keepbit.torch._operators.plain import exports_plainly


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read now, with no wait for a device."""
    return is_bare_call() and tensor.is_cpu and are_bare((tensor,))


def _check(index: Tensor, name: str, count: int | None) -> None:
    if name == "offsets":
        check_offsets(index, count or 0)
    elif index.numel():
        lowest, highest = torch.aminmax(index)
        check_in_range(name, int(lowest), int(highest), count)


@torch.library.custom_op("keepbit::checked_index", mutates_args=())
def _checked_copy(index: Tensor, name: str, count: int | None) -> Tensor:
    """A compiler would remove a check whose result is not used."""
    _check(index, name, count)
    return index.clone(memory_format=torch.contiguous_format)


def _checked_batch(info: Any, dims: Any, index: Tensor, name: str, count: int | None) -> tuple[Tensor, int]:
    examples = [_checked_copy(each, name, count) for each in index.unbind(dims[0])]
    return torch.stack(examples) if examples else index.movedim(dims[0], 0).clone(), 0


_checked_copy.register_fake(lambda index, name, count: index.new_empty(index.shape))
_checked_copy.register_vmap(_checked_batch)


def checked(name: str, index: Tensor, count: int | None) -> Tensor:
    """`index` as int32 or int64, each below `count`.

    With the name "offsets", they must rise from 0 to `count`.
    """
    index = index if index.dtype == torch.int32 else index.to(torch.int64)
    if is_on_host(index):
        _check(index, name, count)
    elif index.is_cpu and not exports_plainly():
        return _checked_copy(index, name, count)
    return index
