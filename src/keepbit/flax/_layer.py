"""What the NNX and the Linen dropout layers share."""

from collections.abc import Callable, Sequence

import jax

from keepbit._contract.arrays import check_float
from keepbit._contract.scalars import as_tuple, check_axis, check_flag, check_probability
from keepbit.jax import dropout
from keepbit.jax._arguments import given, info, static


def drop(
    inputs: jax.Array,
    rate: float,
    broadcast_dims: Sequence[int],
    deterministic: bool,
    next_key: Callable[[], jax.Array],
) -> jax.Array:
    """Calls `next_key` only where Flax's layers take a key, so the stream's later keys stay the same."""
    rate = check_probability("rate", static("rate", rate))
    if rate == 0.0 or check_flag("deterministic", static("deterministic", deterministic)):
        return inputs
    # A bad argument must not cost the stream a key, so the checks come first.
    x = given("inputs", inputs)
    check_float("inputs", info(x).dtype)
    axes = {check_axis("an axis in broadcast_dims", axis, x.ndim) for axis in as_tuple(broadcast_dims)}
    return dropout(x, rate, seed=None if rate == 1.0 else next_key(), shared_axes=tuple(axes))
