"""Swaps a model's attention layers, in place."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from keepbit.pyg._fusing import Fusing
from keepbit.pyg._layers import GATConv, GATv2Conv, TransformerConv
from keepbit.torch._models.roles import check_model, stock_class

Model = TypeVar("Model", bound=nn.Module)

_LAYERS = (GATConv, GATv2Conv, TransformerConv)


def _swap(model: Model, replacements: Mapping[type, type]) -> Model:
    check_model(model)
    for module in model.modules():
        # Changing the class keeps the object, so its state and every reference to it stay as they are.
        if (replacement := replacements.get(stock_class(module))) is not None:
            module.__class__ = replacement
            if isinstance(module, Fusing):
                module.remove_stock_propagate()
    return model


def patch(model: Model) -> Model:
    """Make each `GATConv`, `GATv2Conv` and `TransformerConv` keepbit's, in place, and return the model.

    The parameters and the `state_dict` are untouched, and so are your own subclasses of those layers.
    """
    return _swap(model, {layer.stock_layer: layer for layer in _LAYERS})


def unpatch(model: Model) -> Model:
    """Put PyG's layers wherever `model` has keepbit's, in place, and return the model."""
    return _swap(model, {layer: layer.stock_layer for layer in _LAYERS})
