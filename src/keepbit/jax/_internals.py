"""Every private name of JAX that keepbit uses. Each has a test that fails when it moves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive


def lower_with_devices(primitive: Primitive) -> None:
    """Have JAX tell the primitive's lowering rule which devices the program is for."""
    prim_requires_devices_during_lowering.add(primitive)


def einsum_through(dot_general: Callable[..., jax.Array], precision: Any) -> Callable[..., jax.Array]:
    return functools.partial(jnp.einsum, precision=precision, _dot_general=dot_general)
