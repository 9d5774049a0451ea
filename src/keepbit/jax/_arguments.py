"""From what a caller passes to what the checks and the tasks take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepbit._contract.arrays import ArrayInfo, is_masked_array
from keepbit._contract.bitmask import BitMask

Given = jax.Array | np.ndarray


def static(name: str, value: Any) -> Any:
    """An option that is compiled in, so that its value must be known now."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is a traced value; it must be static, so pass a Python value, and name it in "
            "static_argnames if it is an argument of a jitted function"
        )
    return np.asarray(value) if isinstance(value, jax.Array) else value


def statics(**options: Any) -> dict[str, Any]:
    return {name: static(name, value) for name, value in options.items()}


def given(name: str, value: Any) -> Given:
    """A host array stays on the host, where its integers still have all their bits."""
    if isinstance(value, jax.Array):
        return value
    if is_masked_array(value):
        raise TypeError(
            f"{name} is a numpy.ma array, whose mask would be lost; pass {name}.filled(...), "
            "or its data with the mask as an argument of its own"
        )
    if isinstance(value, BitMask):
        raise TypeError(f"{name} is a BitMask; it must be an array, such as {name}.to_bool()")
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


def without_broadcast(array: Given) -> Given:
    """Undo a host array's broadcasts, which a copy to the device would expand."""
    if isinstance(array, jax.Array) or 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def broadcastable(array: Given, rank: int) -> jax.Array:
    """An argument that broadcasts to data of `rank`, with that rank."""
    return with_rank(without_broadcast(array), rank)


def largest_int() -> int:
    """Of JAX's default integer type, which 64-bit mode chooses."""
    return int(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max)


def on_host(array: Given) -> Given:
    """A NumPy array, unless it is traced or on an accelerator."""
    if isinstance(array, jax.core.Tracer):
        return array
    is_readable = isinstance(array, np.ndarray) or (
        array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices())
    )
    return np.asarray(array) if is_readable else array
