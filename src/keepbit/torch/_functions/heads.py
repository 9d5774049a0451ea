"""Heads that lie end to end along the last axis, as rows of one width that a kernel takes together."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit._contract.scalars import check_integer
from keepbit.torch._arguments.tensors import with_rank
from keepbit.torch._private.dispatch import is_bare_call

MOST_PADDED = 4  # a group, over its heads' own size


def check_sizes(sizes: Any, length: int) -> tuple[int, ...]:
    given = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(given, (list, tuple, range)):
        raise TypeError(f"sizes is {sizes!r}; it must be a sequence of ints, one for each head")
    # The layout follows from their values, so a compiler must not keep them symbolic.
    heads = tuple(operator.index(check_integer("a size in sizes", size)) for size in given)
    if not heads or min(heads) < 1:
        raise ValueError(f"sizes is {heads}; there must be a head, and each must have a size of 1 or more")
    if sum(heads) != length:
        raise ValueError(
            f"sizes is {heads}, which sums to {sum(heads)}; it must sum to {length}, the last axis of logits"
        )
    return heads


class Group(NamedTuple):
    heads: slice | Tensor
    columns: slice | Tensor  # of its rows, end to end
    shape: tuple[int, int]  # its heads, and their width
    is_real: Tensor | None  # of that shape, and false for padding

    def rows_of(self, x: Tensor) -> Tensor:
        return take(x, self.columns).unflatten(-1, self.shape)

    def mask_of(self, where: Tensor | None, rank: int) -> Tensor | None:
        """`where` is bool, with a whole last axis. The result has this rank."""
        rows = None if where is None else self.rows_of(where)
        if self.is_real is not None:
            rows = self.is_real if rows is None else rows & self.is_real
        return None if rows is None else with_rank(rows, rank)


class Layout(NamedTuple):
    sizes: Tensor
    groups: tuple[Group, ...]
    # Where each lies among the groups' results, once those are put end to end.
    heads: slice | Tensor
    columns: slice | Tensor


def take(x: Tensor, places: slice | Tensor) -> Tensor:
    """Along the last axis. The gradient of `gather` is much quicker there than that of indexing."""
    if isinstance(places, Tensor):
        return x.gather(-1, places.expand(*x.shape[:-1], -1))
    return x if places.stop is None or places.stop - places.start == x.shape[-1] else x[..., places]


def joined(parts: list[Tensor], places: slice | Tensor = slice(None)) -> Tensor:
    return take(parts[0] if len(parts) == 1 else torch.cat(parts, -1), places)


def _of_like_size(heads: list[int], sizes: Sequence[int]) -> list[list[int]]:
    """One group, unless it would be mostly padding. How many follows from the sizes' spread alone."""
    own = [sizes[head] for head in heads]
    if len(own) * max(own) <= MOST_PADDED * sum(own):
        return [heads]
    middle_squared = min(own) * max(own)
    small = [head for head in heads if sizes[head] ** 2 <= middle_squared]
    large = [head for head in heads if sizes[head] ** 2 > middle_squared]
    return _of_like_size(small, sizes) + _of_like_size(large, sizes)


def _places(places: list[int], device: torch.device) -> slice | Tensor:
    """A slice if they are a run, so that taking them copies nothing."""
    run = range(places[0], places[0] + len(places))
    return slice(run.start, run.stop) if places == list(run) else torch.tensor(places, device=device)


def _group(heads: list[int], sizes: Sequence[int], starts: Sequence[int], device: torch.device) -> Group:
    own, places = [sizes[head] for head in heads], _places(heads, device)
    shape = len(heads), max(own)
    if min(own) == max(own) and isinstance(places, slice):
        return Group(places, slice(starts[places.start], starts[places.stop]), shape, None)
    first, size = torch.tensor([[starts[head] for head in heads], own], device=device)[..., None]
    position = torch.arange(max(own), device=device)
    columns = (first + position.minimum(size - 1)).flatten()
    return Group(places, columns, shape, None if min(own) == max(own) else position < size)


def _lay_out(sizes: tuple[int, ...], device: torch.device) -> Layout:
    starts = [0, *itertools.accumulate(sizes)]
    members = _of_like_size(list(range(len(sizes))), sizes)
    groups = tuple(_group(heads, sizes, starts, device) for heads in members)
    places, shifts, place, column = [0] * len(sizes), [0] * len(sizes), 0, 0
    for heads, group in zip(members, groups, strict=True):
        for head in heads:
            places[head], shifts[head] = place, column - starts[head]
            place, column = place + 1, column + group.shape[1]
    size, shift = torch.tensor([sizes, shifts], device=device)
    if not any(shifts):
        return Layout(size, groups, _places(places, device), slice(0, starts[-1]))
    columns = torch.arange(starts[-1], device=device) + shift.repeat_interleave(size, output_size=starts[-1])
    return Layout(size, groups, _places(places, device), columns)


@functools.lru_cache(maxsize=32)
def _kept_layout(sizes: tuple[int, ...], device: torch.device) -> Layout:
    with torch.inference_mode(False):  # a later call may save its tensors for backward
        return _lay_out(sizes, device)


def layout_of(sizes: tuple[int, ...], device: torch.device) -> Layout:
    """A tracer's tensors must not outlive it, so only a plain call's are kept."""
    return _kept_layout(sizes, device) if is_bare_call() else _lay_out(sizes, device)
