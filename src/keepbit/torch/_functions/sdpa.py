"""PyTorch's `scaled_dot_product_attention`, read as a call of `attention`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keepbit._contract.arrays import broadcasts_to
from keepbit._contract.scalars import check_flag, check_real
from keepbit._contract.shard import Shard
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import (
    OperandError,
    check_beside,
    is_dtensor,
    refuse_keywords,
    type_name,
    with_rank,
    without_broadcast,
)
from keepbit.torch._functions.attention import attention
from keepbit.torch._functions.dropout import namesake_probability
from keepbit.torch._functions.namesakes import left_to_pytorch
from keepbit.torch._functions.observers import announce
from keepbit.torch._functions.sdpa_layout import pytorch_keeps_query_order


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if _heads(tensor) == heads else tensor.expand(*tensor.shape[:-3], heads, -1, -1)


def _read_scale(scale: Any) -> float | None:
    if isinstance(scale, Tensor) and scale.ndim == 0:
        scale = scale.item()
    return None if scale is None else check_real("scale", scale, "a number or None")


def uncovered_attention(
    query: Any, key: Any, value: Any, attn_mask: Any, scale: Any, enable_gqa: bool, has_keywords: bool = False
) -> tuple[str, type[Exception]] | None:
    """Why a call is left to PyTorch's own function, and the error that this makes with `seed` or `shard`."""
    given = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        given["attn_mask"] = attn_mask
    for name, tensor in given.items():
        kind = left_to_pytorch(name, tensor, has_keywords)
        if kind is not None:
            return f"{name} is {kind}", TypeError
    scale = _read_scale(scale)
    if scale is not None and not 0.0 < scale < math.inf:
        return f"scale is {scale}", ValueError
    keys, values = _heads(key), _heads(value)
    if enable_gqa and keys != values and keys != 1 and values != 1:
        return f"key has {keys} heads and value has {values}", ValueError
    return None


def _broadcast_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Views of one rank, whose heads `attention` groups as PyTorch would."""
    given = (query, key, value)

    def refuse(rule: str) -> OperandError:
        shapes = f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        return OperandError(f"query, key and value have shapes {shapes}; {rule}")

    if any(tensor.ndim < 2 for tensor in given):
        raise refuse("each needs 2 axes or more")
    groups = _heads(value) if _heads(key) == 1 else _heads(key)
    heads = groups if _heads(query) == 1 and not enable_gqa else _heads(query)
    if _heads(value) != groups and _heads(value) != 1:
        raise refuse("key and value must have as many heads as each other, or 1")
    if groups != heads and groups != 1:
        if groups == 0 or heads % groups != 0:
            raise refuse(f"the {groups} heads of key and value must divide the {heads} heads of query")
        if not enable_gqa:
            raise refuse(f"pass enable_gqa=True to share {groups} heads of key and value among {heads}")
    rank = max(tensor.ndim for tensor in given)
    q, k, v = (with_rank(tensor, rank) for tensor in given)
    return _with_heads(q, heads), _with_heads(k, groups), _with_heads(v, groups)


def _own_copy(mask: Tensor) -> Tensor:
    """PyTorch's backward keeps a copy too, so callers edit their masks, or make them in inference mode."""
    return mask.clone() if is_dtensor(mask) else without_broadcast(mask).clone().expand(mask.shape)


def _check_mask(attn_mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """`attention` would speak of `where` or `bias`."""
    check_beside("query", q, attn_mask=attn_mask)
    sizes = zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)
    scores = (*(a if a != 1 else b if b != 1 else c for a, b, c in sizes), *q.shape[-3:-1], k.shape[-2])
    if not broadcasts_to(attn_mask.shape, scores):
        raise OperandError(
            f"attn_mask has shape {tuple(attn_mask.shape)}, which does not broadcast to {scores}, the shape "
            "of the scores; counted from the end, each axis must have that size or 1, as "
            "attn_mask[:, None, None] gives a padding mask"
        )


def _where_and_bias(
    attn_mask: Tensor | None, rank: int, for_backward: bool
) -> tuple[Tensor | None, Tensor | None]:
    if attn_mask is None:
        return None, None
    if attn_mask.dtype == torch.bool:
        return with_rank(_own_copy(attn_mask) if for_backward else attn_mask, rank), None
    if not attn_mask.is_floating_point():
        raise TypeError(
            f"attn_mask has type {type_name(attn_mask)}; it must be bool (true is visible), as "
            "`attn_mask != 0` is, or a float to add to the scores"
        )
    return None, attn_mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    seed: Seed | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, fused with its dropout.

    The arguments mean what PyTorch's do. In a bool `attn_mask` true is visible, and a float one is added
    to the scores, so zeros and ones in it hide nothing. `is_causal` is upper left, and applies together
    with a mask. `dropout_p` applies in eval too: pass 0 there. `seed` and `shard` work as in `attention`.
    On the CPU the result has the strides that PyTorch's has at `dropout_p=0`.

    A call that no kernel covers goes to PyTorch's own function. With `seed` or `shard` it cannot, so it
    runs on plain PyTorch operators if only its device lacks a kernel, and otherwise raises an error.
    """
    p = namesake_probability("dropout_p", dropout_p)
    is_causal, enable_gqa = check_flag("is_causal", is_causal), check_flag("enable_gqa", enable_gqa)
    announce("scaled_dot_product_attention")
    has_keywords = seed is not None or shard is not None
    gap = uncovered_attention(query, key, value, attn_mask, scale, enable_gqa, has_keywords)
    if gap is not None:
        refuse_keywords(*gap, seed=seed is not None, shard=shard is not None)
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v = _broadcast_heads(query, key, value, enable_gqa)
    if attn_mask is not None:
        _check_mask(attn_mask, q, k, v)
    for_backward = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    where, bias = _where_and_bias(attn_mask, q.ndim, for_backward)
    out = attention(
        *(q, k, v, where),
        causal="upper_left" if is_causal else False,
        bias=bias,
        scale=_read_scale(scale),
        dropout_p=p,
        seed=seed,
        shard=shard,
    )
    keeps_order = not out.is_cpu or pytorch_keeps_query_order(query, key, value, attn_mask, enable_gqa)
    return out if keeps_order else out.contiguous()
