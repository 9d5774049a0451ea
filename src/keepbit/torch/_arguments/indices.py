"""Checking an index's values wherever the host can see them, as it can a compiled program's on the CPU."""

from typing import Any, Literal

import torch
from torch import Tensor

from keepbit._contract.indices import check_below, check_in_range, check_offsets, check_packing
from keepbit._contract.scalars import MAX_ELEMENTS
from keepbit.torch._private.compiler import exports_plainly
from keepbit.torch._private.dispatch import are_bare, is_bare_call

# Each is from 0 and below `count`; or only below it; or they rise from 0 to `count`; or to at most `count`.
# Under "logits" they are flags, none of which is set.
Rule = Literal["in range", "below", "offsets", "packing", "logits"]


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read now, with no wait for a device."""
    return is_bare_call() and tensor.is_cpu and are_bare((tensor,))


def passes_quickly(index: Tensor, x: Any) -> bool:
    """Whether `checked` would find nothing too large for the last axis of `x`. False leaves it to say."""
    if index.is_cuda:
        return index.dtype in (torch.int32, torch.int64)
    is_plain = index.dtype == torch.int64 and type(x) is Tensor and is_on_host(index)
    return is_plain and index.numel() > 0 and x.ndim > 0 and int(index.max()) < x.shape[-1]


def _check(index: Tensor, name: str, count: int | None, rule: str) -> None:
    if rule == "offsets":
        check_offsets(index, count or 0)
    elif rule == "packing":
        check_packing(name, index.tolist(), count or 0)
    elif rule == "logits":
        if index.any():
            raise ValueError(
                f"{name} has a visible NaN or +inf in {int(index.count_nonzero())} of {index.numel()} rows; "
                "each must be finite or -inf, or hidden by where (validate_args=False skips this check)"
            )
    elif rule == "below" and index.numel():
        check_below(name, int(index.max()), count or 0)
    elif index.numel():
        lowest, highest = torch.aminmax(index[:1] if index.stride() == (0,) else index)
        check_in_range(name, int(lowest), int(highest), count)


@torch.library.custom_op("keepbit::checked_index", mutates_args=())
def _checked_copy(index: Tensor, name: str, count: int | None, rule: str) -> Tensor:
    """A compiler would remove a check whose result is not used."""
    _check(index, name, count, rule)
    return index.clone(memory_format=torch.contiguous_format)


def _checked_batch(
    info: Any, dims: Any, index: Tensor, name: str, count: Any, rule: str
) -> tuple[Tensor, int]:
    index = index.movedim(dims[0], 0)
    if rule in ("in range", "below", "logits"):
        return _checked_copy(index, name, count, rule), 0
    examples = [_checked_copy(each, name, count, rule) for each in index]
    return torch.stack(examples) if examples else index.clone(), 0


_checked_copy.register_fake(lambda index, *_: index.new_empty(index.shape))
_checked_copy.register_vmap(_checked_batch)


def checked(name: str, index: Tensor, count: int | None, rule: Rule = "in range") -> Tensor:
    """`index` as int32 or int64."""
    if index.dtype == torch.uint64:  # the largest would wrap round
        index = index.long().where(index.long() >= 0, MAX_ELEMENTS)
    elif index.dtype not in (torch.int32, torch.int64):
        index = index.long()
    if is_on_host(index):
        _check(index, name, count, rule)
    elif index.is_cpu and not exports_plainly():
        return _checked_copy(index, name, count, rule)
    return index
