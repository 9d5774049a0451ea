"""The masks of softmax and attention, from what a caller passes to a task's operands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepbit._contract.arrays import Shape
from keepbit._contract.bitmask import BitMask, check_bits
from keepbit._contract.masks import BOUNDS, fitted_bounds
from keepbit.jax._arguments import Given, broadcastable, given, largest_int, with_rank, without_broadcast
from keepbit.jax._namespace import Operands
from keepbit.jax._operands import WHERE_BITS


def _as_mask(name: str, value: Any) -> Given | BitMask:
    if name == "where" and isinstance(value, BitMask):
        check_bits(value.bits, value.shape)  # a pytree's leaves may be anything
        return BitMask(given("where.bits", value.bits), value.shape)
    return given(name, fitted_bounds(value) if name in BOUNDS else value)


def given_masks(**masks: Any) -> dict[str, Any]:
    return {name: _as_mask(name, value) for name, value in masks.items() if value is not None}


def clamped_bounds(name: str, bounds: Given, size: int) -> jax.Array:
    """Positions along an axis of `size`, in JAX's default integer type."""
    if not jax.export.is_symbolic_dim(size) and size > largest_int():
        raise ValueError(f"{name} count along an axis of {size}, past int32; turn on jax_enable_x64")
    return jnp.asarray(bounds.clip(0, min(largest_int(), np.iinfo(bounds.dtype).max)).astype(int))


def visibility_operands(masks: dict[str, Given], shape: Shape, axis: int, is_packed: bool) -> Operands:
    """`masks` are from `mask_operands`, for data of `shape`. All but a `BitMask`'s bytes get its rank."""
    operands = {}
    for name, mask in masks.items():
        if name == "where" and is_packed:
            operands[WHERE_BITS] = jnp.asarray(mask)
        elif name == "where":
            operands[name] = with_rank(without_broadcast(mask).astype(bool), len(shape))
        elif name in BOUNDS:
            operands[name] = with_rank(clamped_bounds(name, without_broadcast(mask), shape[axis]), len(shape))
        else:
            operands[name] = broadcastable(mask, len(shape))
    return operands
