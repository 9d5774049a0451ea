"""The tokens of a batch that are computed, and how they are taken out of padded tensors and put back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit._contract.bitmask import BitMask
from keepbit.torch._private.compiler import assume
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._mask_builder import can_read
from keepbit.transformers._ranges import Range, span_of


class Group(NamedTuple):
    """Rows of like length, and the columns that hold their tokens."""

    rows: list[int]
    start: int
    end: int


class PackedMask(NamedTuple):
    """What attention gets in a packed layer. It is no tensor, so a layer that reads it fails its trial."""

    tokens: "Tokens"
    padded: CompactMask
    packed: CompactMask | None  # None if attention must pad its operands again


class Tokens:
    def __init__(self, shown: Tensor) -> None:
        self.shown = shown  # (B, L)
        self.index = shown.flatten().nonzero()[:, 0]
        if torch.compiler.is_dynamo_compiling():
            assume(self.index.shape[0] >= 2)

    def pack(self, padded: Tensor) -> Tensor:
        """From `(B or 1, L, ...)` to `(T, ...)`."""
        index = self.index.to(padded.device)
        if padded.shape[0] == 1:
            return padded[0].index_select(0, index % self.shown.shape[1])
        return padded.flatten(0, 1).index_select(0, index)

    def pad(self, packed: Tensor, index: Tensor | None = None) -> Tensor:
        """From `(T, ...)` to `(B, L, ...)`, with zeros. `index` has the tokens' places, if in another order.

        It is no view, for FSDP2 would miss a write to one. `index_copy` would keep `packed` for backward.
        """
        index, length = (self.index if index is None else index).to(packed.device), self.shown.shape[1]
        padded = packed.new_zeros(*self.shown.shape, *packed.shape[1:])
        return padded.index_put_((index // length, index % length), packed)

    def pack_mask(self, mask: CompactMask) -> PackedMask:
        """A range of columns is a range of packed tokens, through the running count of those."""
        if mask.stock is not None or mask.may_be_edited() or isinstance(mask.holes, BitMask):
            return PackedMask(self, mask, None)
        rows, length = self.shown.shape
        count = F.pad(self.shown.flatten().cumsum(0), (1, 0))
        first = torch.arange(rows, device=count.device)[:, None] * length
        start, end = (
            self.pack(count[first + each.clamp(0, length)].expand(rows, length))[None] for each in mask.seen
        )
        holes = None if mask.holes is None else self.pack(mask.holes[:, 0, 0])[None, None, None]
        if holes is not None and can_read(holes) and holes.all():
            holes = None
        size = self.index.shape[0]
        return PackedMask(self, mask, CompactMask((1, 1, size, size), mask.dtype, Range(start, end), holes))

    def groups(self, trims_left: bool, call_cost: int) -> list[Group]:
        starts, ends = (each.tolist() for each in span_of(self.shown)[0])
        spans = [
            Group([row], start * trims_left, end)
            for row, (start, end) in enumerate(zip(starts, ends, strict=True))
            if end
        ]
        spans.sort(key=lambda span: span.end - span.start)
        return _split(spans, call_cost)

    def join(self, groups: list[Group], parts: list[Tensor]) -> Tensor:
        """From each group's `(rows, columns, ...)` to `(B, L, ...)`, with zeros at all padding."""
        places = torch.arange(self.shown.numel(), device=parts[0].device).view(self.shown.shape)
        places = torch.cat([places[rows, start:end].flatten() for rows, start, end in groups])
        real = self.shown.to(places.device).flatten()[places].nonzero()[:, 0]
        return self.pad(torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, real), places[real])


def _running_areas(spans: Any) -> list[int]:
    """How many positions the first span covers, the first two together, and so on."""
    areas, start, end = [], 2**62, 0
    for count, span in enumerate(spans, 1):
        start, end = min(start, span.start), max(end, span.end)
        areas.append(count * (end - start))
    return areas


def _split(spans: list[Group], call_cost: int) -> list[Group]:
    """Cut where that saves the most positions, for as long as it saves more than a call costs."""
    before, after = _running_areas(spans), _running_areas(reversed(spans))[::-1]
    area, cut = min(((before[at - 1] + after[at], at) for at in range(1, len(spans))), default=(after[0], 0))
    if area + call_cost < after[0]:
        return _split(spans[:cut], call_cost) + _split(spans[cut:], call_cost)
    rows, starts, ends = zip(*spans, strict=True)
    return [Group(sorted(row for (row,) in rows), min(starts), max(ends))]
