"""Where a patched model's attention steps aside for the implementation that the model had before."""

import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from keepbit.transformers._attention import attention_forward
from keepbit.transformers._keywords import eager_functions, needs_eager
from keepbit.transformers._mask import CompactMask
from keepbit.transformers._mask_builder import build_mask
from keepbit.transformers._offsets import has_offsets
from keepbit.transformers._tokens import PackedMask

STOCK = "_keepbit_stock_attention"  # on each module whose config `patch` has changed: "eager" or "sdpa"


class _Request(threading.local):
    def __init__(self) -> None:
        self.stock: str | None = None  # who is to serve the call in hand, if not keepbit


REQUEST = _Request()


@torch.compiler.assume_constant_result
def _home_of_eager(kind: type) -> tuple[str, ...]:
    """The module and name of the function that such a layer would call. Empty unless that is clear."""
    functions = eager_functions(kind)
    return next((each.__module__, each.__name__) for each in functions) if len(functions) == 1 else ()


def make_mask(**arguments: Any) -> CompactMask:
    """The mask carries the request to each layer, so that a checkpoint's replay is served alike."""
    mask = build_mask(**arguments)
    if REQUEST.stock is not None and mask is not arguments.get("attention_mask"):
        make = masking_utils.eager_mask if REQUEST.stock == "eager" else masking_utils.sdpa_mask
        mask.stock = REQUEST.stock, make(**arguments)
    return mask


def _stock_call(
    module: nn.Module, query: Tensor, mask: Any, keywords: dict[str, Any]
) -> tuple[str | None, Any]:
    """The implementation that serves this call, if it is not keepbit, and the mask for it."""
    is_compact = isinstance(mask, CompactMask)
    if is_compact and mask.stock is not None:
        return mask.stock[0], mask.dense() if mask.may_be_edited() else mask.stock[1]
    stock = module.__dict__.get(STOCK)
    if stock is not None and needs_eager(module, keywords):
        stock = "eager"
    elif stock is None or (is_compact and query.is_cpu):
        return None, mask
    return stock, mask.dense() if is_compact else mask


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The function that is registered."""
    if isinstance(attention_mask, PackedMask):
        tokens, padded, packed = attention_mask
        if packed is not None:
            return attention_forward(module, query, key, value, packed, *args, **keywords)
        query, key, value = (
            tokens.pad(each[0].transpose(0, 1)).transpose(1, 2) for each in (query, key, value)
        )
        out, _ = attend(module, query, key, value, padded, *args, **keywords)
        return tokens.pack(out)[None], None
    stock, mask = _stock_call(module, query, attention_mask, keywords)
    if stock is not None and not has_offsets(keywords):  # which it would ignore
        if stock == "sdpa":
            return sdpa_attention_forward(module, query, key, value, mask, *args, **keywords)
        if home := _home_of_eager(type(module)):
            return getattr(sys.modules[home[0]], home[1])(module, query, key, value, mask, *args, **keywords)
    return attention_forward(module, query, key, value, attention_mask, *args, **keywords)
