"""Attention on the nested tensor that an eval `TransformerEncoder` makes of a padded batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from keepbit.torch._models.calls import Args

_ATTENTION_FORWARD = nn.MultiheadAttention.forward


def padding_first(method: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """`nn.MultiheadAttention` takes nested tensors only on its fast path, which has no dropout."""
    is_self_attention = method is _ATTENTION_FORWARD and len(args) == 4 and args[1] is args[2] is args[3]
    return _attend_padded if is_self_attention and args[1].is_nested else method


def _attend_padded(layer: nn.MultiheadAttention, query: Tensor, *_: Tensor, **options: Any) -> Any:
    lengths = [len(sequence) for sequence in query.unbind()]
    x = torch.nested.to_padded_tensor(query, 0.0)
    padding = torch.arange(x.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
    options["key_padding_mask"] = padding
    y, weights = _ATTENTION_FORWARD(layer, x, x, x, **options)
    sequences = [sequence[:length] for sequence, length in zip(y, lengths, strict=True)]
    return torch.nested.as_nested_tensor(sequences, layout=query.layout), weights
