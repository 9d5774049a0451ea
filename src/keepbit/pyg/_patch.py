"""Swaps a model's attention layers, in place."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch_geometric.nn import MessagePassing

import keepbit.torch
from keepbit.pyg._fusing import Fusing, needs_general_code
from keepbit.pyg._layers import GATConv, GATv2Conv, TransformerConv
from keepbit.torch._patching.roles import Model, check_model, role_of, stock_class

_LAYERS = (GATConv, GATv2Conv, TransformerConv)


def _change_class(layer: Any, replacement: type) -> None:
    """That keeps the object, so its state and every reference to it stay as they are."""
    # PyG sets a `propagate` on a layer that is or was explained or decomposed. keepbit's layers need none.
    own = getattr(layer.propagate, "__func__", None)
    if own is MessagePassing.propagate or own is stock_class(layer).propagate:
        vars(layer).pop("propagate", None)
    layer.__class__ = replacement
    if not isinstance(layer, Fusing) and needs_general_code(layer):
        vars(layer).setdefault("propagate", MessagePassing.propagate.__get__(layer))


def _swap(model: nn.Module, replacements: Mapping[type, type]) -> None:
    check_model(model)
    for module in model.modules():
        if (replacement := replacements.get(stock_class(module))) is not None:
            _change_class(module, replacement)


def patch(model: Model) -> Model:
    """Make each `GATConv`, `GATv2Conv` and `TransformerConv` keepbit's, in place, and return the model.

    It does `keepbit.torch.patch` too, and keeps an earlier `attention="always"`. The parameters and the
    `state_dict` are untouched, and your own subclasses of those layers are not swapped.
    """
    _swap(model, {layer.stock_layer: layer for layer in _LAYERS})
    is_always = any(role_of(module).serves_all_attention for module in model.modules())
    return keepbit.torch.patch(model, attention="always" if is_always else "dropout")


def unpatch(model: Model) -> Model:
    """Put PyG's layers wherever `model` has keepbit's, undo `keepbit.torch.patch`, and return the model."""
    _swap(keepbit.torch.unpatch(model), {layer: layer.stock_layer for layer in _LAYERS})
    return model
