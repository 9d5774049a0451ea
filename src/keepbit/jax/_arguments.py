"""From what a caller passes to what the checks and the tasks take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.softmax import aligned_lengths_shape

Given = jax.Array | np.ndarray


def static(name: str, value: Any) -> Any:
    """An option that is compiled in, so that its value must be known now."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is a traced value; it must be static, so pass a Python value, and name it in "
            "static_argnames if it is an argument of a jitted function"
        )
    return np.asarray(value) if isinstance(value, jax.Array) else value


def given(name: str, value: Any) -> Given:
    """A host array stays on the host, where its integers still have all their bits."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a numpy.ma array, whose mask would be lost; pass {name}.filled(...), "
            "or its data with the mask as an argument of its own"
        )
    if hasattr(value, "__jax_array__") or any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a JAX or NumPy array of numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def optional(name: str, value: Any) -> Given | None:
    return None if value is None else given(name, value)


def info(array: Given) -> ArrayInfo:
    return ArrayInfo(array.shape, str(jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)))


def optional_info(array: Given | None) -> ArrayInfo | None:
    return None if array is None else info(array)


def with_rank(array: Given, rank: int) -> jax.Array:
    array = jnp.asarray(array)
    return array if array.ndim >= rank else jnp.expand_dims(array, range(rank - array.ndim))


def clamped_lengths(lengths: Given, size: int) -> jax.Array:
    """Lengths in [0, size], which makes them safe to convert to JAX's default integer type."""
    return jnp.asarray(lengths.clip(0, min(size, np.iinfo(lengths.dtype).max)).astype(int))


def visibility_operands(
    shape: tuple[int, ...], axis: int, where: Given | None, lengths: Given | None, bias: Given | None
) -> dict[str, jax.Array]:
    """The checked masks of data of `shape`, each with the data's rank."""
    rank, operands = len(shape), {}
    if where is not None:
        operands["where"] = with_rank(where.astype(bool), rank)
    if lengths is not None:
        aligned = aligned_lengths_shape(lengths.shape, rank, axis)
        operands["lengths"] = clamped_lengths(lengths.reshape(aligned), shape[axis])
    if bias is not None:
        operands["bias"] = with_rank(bias, rank)
    return operands
