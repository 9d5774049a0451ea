"""`jax.numpy` as the formulas' namespace."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from keepbit._formulas import Namespace


class _JaxNamespace(Namespace):
    def cast(self, array: jax.Array, dtype: Any) -> jax.Array:
        return array.astype(dtype)

    def detach(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def positions(self, count: int, like: jax.Array) -> jax.Array:
        return jnp.arange(count)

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


XP = _JaxNamespace(jnp)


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


def repeat(count: int, step: Callable[[jax.Array, Any], Any], state: Any, straight: bool = False) -> Any:
    loop = functools.partial(jax.lax.fori_loop, 0, count, step)
    if not straight:
        return loop(state)
    # An accelerator would launch a kernel for each step; the CPU compiles the loop several times faster.
    return jax.lax.platform_dependent(state, cpu=loop, default=functools.partial(loop, unroll=True))
