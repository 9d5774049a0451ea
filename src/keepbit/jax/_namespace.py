"""`jax.numpy` as the formulas' namespace."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepbit._contract.arrays import Shape
from keepbit._formulas.namespace import Namespace

Operands = dict[str, Any]
Results = Sequence[Any]


class JaxNamespace(Namespace):
    def cast(self, array: jax.Array, dtype: Any) -> jax.Array:
        return array.astype(dtype)

    def spread(self, array: jax.Array, like: jax.Array) -> jax.Array:
        sharding = jax.typeof(like).sharding
        if not sharding.mesh.explicit_axes:
            return jnp.broadcast_to(array, like.shape)
        # A broadcast cannot also move an array that is split in another way.
        spec = (None if size == 1 else entry for size, entry in zip(array.shape, sharding.spec, strict=True))
        moved = jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))
        return jnp.broadcast_to(moved, like.shape, out_sharding=sharding)

    def unpack(self, bits: jax.Array, shape: Shape) -> jax.Array:
        """The first axes of `shape` are 1, and stand for any that `vmap` gave the bytes."""
        unpacked = (*bits.shape[:-1], *shape[bits.ndim - 1 :])
        if bits.size == 0:  # `unpackbits` fails on a batch of no examples
            return jnp.zeros_like(bits, bool, unpacked)
        return jnp.unpackbits(bits, axis=-1, count=math.prod(shape), bitorder="little").reshape(unpacked) != 0

    def checked(self, name: str, index: Any, count: int | None, rule: Any = "in range") -> Any:
        """A host array stays on the host, where its integers still have all their bits."""
        return (
            super().checked(name, index, count, rule) if isinstance(index, np.ndarray) else index.astype(int)
        )

    def count_of(self, index: Any) -> int | None:
        # Each count is compiled apart, so it goes by the index's size where it can.
        return max(super().count_of(index) or 0, len(index)) if isinstance(index, np.ndarray) else None

    def unfused(self, addend: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(addend), jnp.nan, addend)  # a selection does it; a fence does not

    def detach(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def segment_sum(self, rows: jax.Array, index: jax.Array, count: int) -> jax.Array:
        return jax.ops.segment_sum(rows, index, count)

    def segment_max(self, rows: jax.Array, index: jax.Array, count: int) -> jax.Array:
        return jax.ops.segment_max(rows, index, count)

    def fence(self, array: jax.Array) -> jax.Array:
        # XLA would fold `(x * a) * s` into one constant, which changes bits.
        return jax.lax.optimization_barrier(array)

    def matmul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # By default, accelerators multiply float32 in a narrower type.
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


XP = JaxNamespace(jnp)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """The formulas rely on NumPy's rules, whatever stricter ones the caller has chosen."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def one_step(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A `jit` that `disable_jit` leaves on, so that `debug_nans` and `debug_infs` see only the results.

    On their way to a finite result, the formulas hold -inf and NaN in hidden places.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(function, static_argnames=static_argnames)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            with jax.disable_jit(False):
                return compiled(*arguments, **options)

        return call

    return decorate
