"""The mask function: from what transformers says is visible, to a `CompactMask`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from keepbit._contract.bitmask import BitMask
from keepbit.torch._private.dispatch import assert_on_device, is_transformed
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._ranges import MaskFunction, Range, everything, proven_range, span_of

_SCATTERED = (
    'under torch.compile, attn_implementation="keepbit" needs the tokens of each block in '
    "block_sequence_ids to be neighbours; pass an attention_mask too, or use another implementation"
)


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values."""
    return not (is_tracing(tensor) or tensor.is_meta or is_transformed())


def _padding_of_keys(padding: Tensor, count: int, offset: int) -> Tensor:
    """`(B, K)`. A static cache has keys past the padding mask's end, which are not yet written."""
    if padding.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(padding.shape)}; it must be (batch, keys), or have 4 axes"
        )
    if padding.shape[-1] < offset + count:
        padding = F.pad(padding, (0, offset + count - padding.shape[-1]))
    return padding[:, offset : offset + count].to(torch.bool, copy=True)  # the caller may reuse its own


def _evaluated(function: MaskFunction, use_vmap: bool, **grid: Any) -> tuple[Range, Tensor | None]:
    """For a function whose range is unknown: the range, and the `(B, 1, Q, K)` mask if it may have holes."""
    visible = masking_utils.sdpa_mask(
        mask_function=function, use_vmap=use_vmap, allow_is_causal_skip=False, **grid
    ).bool()
    seen, is_solid = span_of(visible[:, 0])
    if can_read(visible):
        return seen, None if is_solid else visible
    # Without vmap it is made of transformers' own parts: windows, chunks, documents, and blocks of tokens.
    if torch.compiler.is_dynamo_compiling() and not use_vmap and function.__name__ == "and_mask":
        assert_on_device(is_solid, _SCATTERED)
        return seen, None
    return seen, visible


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | CompactMask | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> CompactMask:
    """Takes the arguments of transformers' `eager_mask`."""
    if isinstance(attention_mask, CompactMask):  # `generate` makes it in advance for a static cache
        return attention_mask
    padding = None if attention_mask is None else _padding_of_keys(attention_mask, kv_length, kv_offset)
    may_skip = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    if mask_function is masking_utils.causal_mask_function and not torch.compiler.is_compiling():
        # In decoding, the first query may lie at the last key.
        may_skip = may_skip or (type(q_offset) is int and q_offset >= kv_offset + kv_length - 1)
    shape = (batch_size, 1, q_length, kv_length)
    if may_skip and (padding is None or (can_read(padding) and padding.all())):
        # None, as "eager" gets, would leave the last word to a layer's `is_causal`, which may be stray.
        return CompactMask(shape, dtype, everything(torch.device(device)), None, hides_nothing=True)
    queries = (torch.arange(q_length, device=device) + q_offset)[None]
    if 0 in shape:
        return CompactMask(shape, dtype, everything(queries.device), None)
    visible = None
    seen = None if is_transformed() else proven_range(mask_function, queries)
    if seen is not None:
        seen = seen.shifted(-kv_offset)
    else:
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
        seen, visible = _evaluated(mask_function, use_vmap, device=device, **sizes, **offsets)

    holes = None
    if padding is not None:
        unpadded, is_solid = span_of(padding[:, None])
        seen = seen.meet(unpadded)
        if not (padding.is_cpu and can_read(padding) and is_solid):  # to ask a GPU would stall it
            holes = padding[:, None, None]
    if visible is None:
        return CompactMask(shape, dtype, seen, holes)
    return CompactMask(shape, dtype, seen, BitMask.from_bool(visible if holes is None else visible & holes))
