"""Swaps an NNX model's dropout and attention, in place."""

from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx

from keepbit.flax._dropout import Dropout
from keepbit.jax import dot_product_attention

Model = TypeVar("Model", bound=nnx.Module)

_STOCK = (nnx.Dropout, nnx.dot_product_attention)
_KEEPBIT = (Dropout, dot_product_attention)


def _swap(model: Model, old: tuple[type, Callable], new: tuple[type, Callable]) -> Model:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a flax.nnx.Module. In a Linen model, use "
            "keepbit.flax.linen.Dropout and attention_fn=keepbit.jax.dot_product_attention"
        )
    (old_layer, old_attention), (new_layer, new_attention) = old, new
    module: Any
    for _, module in nnx.iter_modules(model):
        # Changing the class keeps the object, so its state and every reference to it stay as they are.
        if type(module) is old_layer:
            object.__setattr__(module, "__class__", new_layer)
        elif getattr(module, "attention_fn", None) is old_attention:
            module.attention_fn = new_attention
    return model


def patch(model: Model) -> Model:
    """Make every `nnx.Dropout` a `keepbit.flax.Dropout`, and every default `attention_fn` keepbit's.

    It works in place and returns `model`. The state is untouched, and so are your own subclasses of
    `nnx.Dropout` and your own attention functions.
    """
    return _swap(model, _STOCK, _KEEPBIT)


def unpatch(model: Model) -> Model:
    """Put Flax's dropout and attention wherever `model` has keepbit's. It works in place."""
    return _swap(model, _KEEPBIT, _STOCK)
