"""The nested tensor that an eval `TransformerEncoder` makes of a padded batch, to give zeros at the padding.

Under a function mode it would make none, so it runs under none. But only the fast paths of its layers are
made for nested tensors, and those have no dropout. So a layer that is sampled pads its input again.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from keepbit.torch._patching.routing.calls import Args

ENCODER_FORWARD = nn.TransformerEncoder.forward
_LAYER_FORWARD, _ATTENTION_FORWARD = nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward


def padding_first(method: Callable[..., Any], args: Args) -> Callable[..., Any]:
    is_layer = method is _LAYER_FORWARD and len(args) == 2
    is_self_attention = method is _ATTENTION_FORWARD and len(args) == 4 and args[1] is args[2] is args[3]
    return (
        functools.partial(_padded, method)
        if (is_layer or is_self_attention) and args[1].is_nested
        else method
    )


def _padded(method: Callable[..., Any], layer: nn.Module, *inputs: Tensor, **options: Any) -> Any:
    lengths = [len(sequence) for sequence in inputs[0].unbind()]
    x = torch.nested.to_padded_tensor(inputs[0], 0.0)
    padding = torch.arange(x.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]

    def nested(y: Tensor) -> Tensor:
        sequences = [sequence[:length] for sequence, length in zip(y, lengths, strict=True)]
        return torch.nested.as_nested_tensor(sequences, layout=inputs[0].layout)

    if method is _LAYER_FORWARD:
        return nested(method(layer, x, **options | {"src_key_padding_mask": padding}))
    y, weights = method(layer, x, x, x, **options | {"key_padding_mask": padding})
    return nested(y), weights
