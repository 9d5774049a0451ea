"""Log-probability, entropy and sampling under a mask, on JAX arrays."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from keepbit._contract.arrays import Shape
from keepbit._contract.bitmask import BitMask
from keepbit._contract.indices import check_below
from keepbit._contract.masks import mask_infos, mask_operands
from keepbit._contract.scalars import check_flag
from keepbit._operators.choice import CHOICE, SAMPLE, ChoiceOptions, check_choice
from keepbit.jax import _stream
from keepbit.jax._arguments import Given, given, info, largest_int, on_host, optional_info, static
from keepbit.jax._mask import SEED_SOURCES, Seed, seed_words
from keepbit.jax._namespace import Operands, one_step, standard_promotion
from keepbit.jax._primitive import run
from keepbit.jax._task import Task
from keepbit.jax._visibility import given_masks, visibility_operands
from keepbit.jax._wide import Wide


def _signed(index: Given) -> jax.Array:
    """In JAX's default integer type, with none wrapped round."""
    limits = np.iinfo(index.dtype)
    return jnp.asarray(index.clip(max(-1, limits.min), min(largest_int(), limits.max)).astype(int))


def _checked(
    x: Any, where: Any, temperature: Any, index: Given | None = None
) -> tuple[ChoiceOptions, Operands]:
    x, masks = given("x", x), given_masks(where=where)
    temperature, axis = static("temperature", temperature), x.ndim - 1
    options = check_choice(info(x), mask_infos(masks, info), optional_info(index), temperature)
    masks, is_packed = mask_operands(masks, x.ndim, axis), options.where_shape is not None
    operands = {"x": jnp.asarray(x)} | visibility_operands(masks, x.shape, axis, is_packed)
    if isinstance(index, np.ndarray) and index.size and not jax.export.is_symbolic_dim(x.shape[-1]):
        check_below("index", int(index.max()), x.shape[-1])
    return options, operands if index is None else operands | {"index": _signed(index)}


@standard_promotion()
def masked_log_prob(
    x: ArrayLike,
    index: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`masked_log_softmax` along the last axis, at one index for each row.

    On the CPU it allocates nothing of `x`'s size except the gradient. The result has `x`'s shape without its
    last axis. It is float64 for float64, and otherwise float32.

    Args:
        x: The logits, of a float type. A -inf is hidden.
        index: Integers of the result's shape. A hidden one gives -inf and a negative one 0, and neither has
            a gradient. An index past the end raises a `ValueError`, or gives NaN if it is traced.
        where: As in `masked_softmax`.
        temperature: Divides the logits. It is static, finite and above 0.
        return_entropy: Give `(log_prob, entropy)`, from the same pass.
    """
    return_entropy = check_flag("return_entropy", static("return_entropy", return_entropy))
    options, operands = _checked(x, where, temperature, on_host(given("index", index)))
    log_prob, entropy, _ = run(Task(CHOICE, options), operands)
    return (log_prob, entropy) if return_entropy else log_prob


def masked_entropy(
    x: ArrayLike, where: ArrayLike | BitMask | None = None, *, temperature: float = 1.0
) -> jax.Array:
    """The entropy of each row's `masked_softmax`, in nats. An empty row gives 0.

    See `masked_log_prob` for the arguments, and for the result's shape and type.
    """
    options, operands = _checked(x, where, temperature)
    return run(Task(CHOICE, options), operands)[0]


@one_step("rows")
@standard_promotion()
def _uniform(seed: jax.Array, rows: Shape) -> jax.Array:
    return _stream.uniform(math.prod(rows), Wide(seed[0], seed[1])).reshape(*rows, 2)


def masked_sample(
    x: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    temperature: float = 1.0,
    seed: Seed | None = None,
) -> jax.Array:
    """Draw one position from each row's `masked_softmax`. It is never a hidden one.

    A row that is empty, or has a visible NaN or +inf, gives -1. `seed` works as in `dropout`, with the same
    samples in every front end; it must be given. See `masked_log_prob` for the other arguments.
    """
    options, operands = _checked(x, where, temperature)
    if seed is None:
        raise ValueError(
            f"seed is None, but JAX has no global random state to sample from; pass {SEED_SOURCES}"
        )
    u = _uniform(seed_words("seed", seed, 1.0), rows=operands["x"].shape[:-1])
    task = Task(SAMPLE, options._replace(index_type=jax.dtypes.canonicalize_dtype(int).name))
    return run(task, operands | {"u": u})[0]
