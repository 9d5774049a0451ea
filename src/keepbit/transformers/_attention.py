"""The attention function: from transformers' arguments to `keepbit.torch.attention`'s."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from keepbit._contract.bitmask import BitMask
from keepbit.torch._arguments.indices import is_on_host
from keepbit.torch._arguments.tensors import autocast_type, with_rank, without_broadcast
from keepbit.torch._functions.attention import attention
from keepbit.transformers._keywords import check_keywords
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._offsets import range_by_offsets
from keepbit.transformers._ranges import Range, everything

_LATEST_COPY: weakref.WeakValueDictionary[None, Tensor] = weakref.WeakValueDictionary()


def _for_backward(mask: Tensor) -> Tensor:
    """A copy, since a caller may edit its mask or have made it in inference mode. The layers share one."""
    if not torch.is_grad_enabled():
        return mask
    if mask.requires_grad:
        return mask.clone()
    data = without_broadcast(mask)
    if not is_on_host(mask):
        return data.clone().expand(mask.shape)
    copy = _LATEST_COPY.get(None)
    if copy is None or copy.dtype != data.dtype or not torch.equal(copy, data):
        copy = _LATEST_COPY[None] = data.clone()
    return copy.expand(mask.shape)


def _read_mask(mask: Any, key: Tensor) -> tuple[Range | None, Tensor | BitMask | None, Tensor | None]:
    """Each query's range of keys, `where` and `bias`."""
    if isinstance(mask, CompactMask):
        if mask.may_be_edited():
            return None, None, _for_backward(mask.dense())
        if mask.hides_nothing:
            return None, None, None
        if mask.shape[-1] != key.shape[-2]:
            raise ValueError(f"attention_mask is for {mask.shape[-1]} keys, but there are {key.shape[-2]}")
        return mask.seen, mask.holes, None
    if not isinstance(mask, Tensor) or not (mask.is_floating_point() or mask.dtype == torch.bool):
        kind = f"a tensor of type {mask.dtype}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise TypeError(f"attention_mask is {kind}; it must be a bool tensor, or an additive float one")
    mask = with_rank(_for_backward(mask), key.ndim)
    return (None, None, mask) if mask.is_floating_point() else (None, mask, None)


def _range_by_flags(query: Tensor, key: Tensor, is_causal: bool, window: int | None) -> Range | None:
    """What the flags say where there is no mask. They are read as "sdpa" and FlashAttention read them."""
    queries, keys = query.shape[-2], key.shape[-2]
    if not is_causal and (window is None or queries != keys):
        return None
    # One query is the newest token. Several start a static cache, whose later keys are not yet written.
    own = torch.arange(queries, device=query.device)[None] + (keys - 1 if queries == 1 else 0)
    seen = everything(query.device) if window is None else Range(own - window + 1, own + window)
    return seen._replace(end=own + 1) if is_causal else seen


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | CompactMask | None,
    dropout: float = 0.0,
    scaling: float | Tensor | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `(B, H, Q, D)` and gives `(B, Q, H, E)`, as all of transformers' attention functions do."""
    check_keywords(module, keywords, attention_mask)
    where = bias = None
    if is_causal is None:
        by_config = getattr(getattr(module, "config", None), "is_causal", True)
        is_causal = bool(by_config and getattr(module, "is_causal", False))
    if attention_mask is not None:  # As in "eager", it has the last word on causality and windows.
        seen, where, bias = _read_mask(attention_mask, key)
    else:
        seen = _range_by_flags(query, key, is_causal, sliding_window)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        has_diagonal = any(each is not None for each in (seen, where, bias))
        own = range_by_offsets(query, key, cu_seq_lens_q, cu_seq_lens_k, has_diagonal)
        seen = own if seen is None else seen.meet(own)
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    if isinstance(scaling, Tensor):
        query, scaling = query * scaling, 1.0

    dtype = autocast_type(value)
    is_one_type = query.dtype == key.dtype == value.dtype  # some models keep q and k in float32
    if not (is_one_type or autocast_type(query) == autocast_type(key) == dtype):
        widest = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
        query, key, value = query.to(widest), key.to(widest), value.to(widest)
    out = attention(
        query,
        key,
        value,
        where,
        starts=None if seen is None else seen.start[:, None],
        lengths=None if seen is None else seen.end[:, None],
        bias=bias,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
        training=module.training,
    )
    return out.to(dtype).transpose(1, 2).contiguous(), None
