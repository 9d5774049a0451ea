"""The range of keys that each query sees, worked out from transformers' mask functions.

Those are closures. The ones that transformers builds itself are known by their code, so that their ranges
follow from what they close over, and no `Q x K` array is made.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Tensor]

FAR = 2**60  # past any key, with room to add a position


class Range(NamedTuple):
    """A query sees `start <= key < end`. Each broadcasts to `(B, Q)`."""

    start: Tensor
    end: Tensor

    def meet(self, other: "Range") -> "Range":
        return Range(torch.maximum(self.start, other.start), torch.minimum(self.end, other.end))

    def shifted(self, by: Tensor | int) -> "Range":
        return Range(self.start + by, self.end + by)


def everything(device: torch.device) -> Range:
    return Range(torch.full((1, 1), -FAR, device=device), torch.full((1, 1), FAR, device=device))


def span_of(visible: Tensor) -> tuple[Range, Tensor]:
    """The least range that covers each row's true elements, and whether no range has a hole."""
    keys = torch.arange(visible.shape[-1], dtype=torch.int32, device=visible.device)
    start = torch.where(visible, keys, visible.shape[-1]).amin(-1).long()
    end = torch.where(visible, keys + 1, 0).amax(-1).long()
    return Range(start, end), (visible.sum(-1, dtype=torch.int32) >= end - start).all()


def _code_made_by(factory: str, *arguments: Any) -> Any:
    """A factory that this release lacks matches nothing."""
    return getattr(masking_utils, factory, lambda *_: lambda: None)(*arguments).__code__


_AND = _code_made_by("and_masks")
_SLIDING = _code_made_by("sliding_window_overlay", 1)
_SLIDING_BOTH_WAYS = _code_made_by("sliding_window_bidirectional_overlay", 1)
_CHUNKED = _code_made_by("chunked_overlay", 1, None)
_PACKED = _code_made_by("packed_sequence_mask_function", None)
_REMAPPED = _code_made_by("remap_positions_for_packed_sequence", None, None)


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _code(function: MaskFunction) -> Any:
    return getattr(function, "__code__", None)


def _documents(ids: Tensor, queries: Tensor) -> Range | None:
    """Each query's run of equal ids. None if an id may come back later."""
    if ids.shape[-1] != queries.shape[-1] or (ids.diff() < 0).any():
        return None
    ids = ids.contiguous()
    own = ids.gather(1, queries.expand_as(ids))
    return Range(torch.searchsorted(ids, own), torch.searchsorted(ids, own, right=True))


def _packed(remapped: MaskFunction, packed: MaskFunction, queries: Tensor) -> Range | None:
    """Inside a document, positions rise in steps of 1, so a range of positions is a range of keys."""
    parts, ids = _closure(remapped), _closure(packed)["packed_sequence_mask"]
    documents, positions = _documents(ids, queries), parts["position_ids"]
    if documents is None or positions.is_floating_point() or positions.shape != ids.shape:
        return None
    if ((positions.diff() != 1) & (ids.diff() == 0)).any():
        return None
    positions = positions.long().gather(1, queries.expand_as(positions))
    inner = proven_range(parts["mask_function"], positions)
    return None if inner is None else inner.shifted(queries - positions).meet(documents)


def _all_of(functions: tuple[MaskFunction, ...], queries: Tensor) -> Range | None:
    if [_code(function) for function in functions] == [_REMAPPED, _PACKED]:
        return _packed(functions[0], functions[1], queries)
    ranges = [proven_range(function, queries) for function in functions]
    proven = [each for each in ranges if each is not None]
    return functools.reduce(Range.meet, proven) if proven and len(proven) == len(ranges) else None


def proven_range(function: MaskFunction, queries: Tensor) -> Range | None:
    """What `function` shows to the queries at these positions, `(B or 1, Q)`, or None if that is unknown."""
    whole = everything(queries.device)
    if function is masking_utils.bidirectional_mask_function:
        return whole._replace(end=torch.where(queries >= 0, FAR, -FAR))
    if function is masking_utils.causal_mask_function:
        return whole._replace(end=queries + 1)
    code = _code(function)
    # The compiler cannot look into a closure.
    if torch.compiler.is_dynamo_compiling() or code not in (_AND, _SLIDING, _SLIDING_BOTH_WAYS, _CHUNKED):
        return None
    values = _closure(function)
    if code is _AND:
        return _all_of(values["mask_functions"], queries)
    size = values["chunk_size" if code is _CHUNKED else "sliding_window"]
    if not isinstance(size, int) or not 0 < size < FAR:
        return None
    if code is _SLIDING:
        return whole._replace(start=queries - size + 1)
    if code is _SLIDING_BOTH_WAYS:
        return Range(queries - size, queries + size + 1)
    start = queries - (queries - values["left_padding"].to(queries.device)[:, None]) % size
    return Range(start, start + size)
