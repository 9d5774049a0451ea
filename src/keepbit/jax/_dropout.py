"""Dropout on JAX arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from keepbit._contract.arrays import Axes, Shape, check_float
from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.scalars import check_live_probability, check_probability, check_shape
from keepbit._contract.shard import Shard
from keepbit._operators import dropout as operators
from keepbit._operators.dropout import check_addends, check_keep
from keepbit.jax._arguments import broadcastable, given, info, optional, optional_info, static
from keepbit.jax._mask import Seed, seed_words, stream_operands
from keepbit.jax._namespace import XP, Operands
from keepbit.jax._primitive import run
from keepbit.jax._task import Task

jax.tree_util.register_pytree_with_keys(
    BitMask,
    lambda mask: ([(jax.tree_util.GetAttrKey("bits"), mask.bits)], mask.shape),
    lambda shape, leaves: rebuild_bitmask(next(iter(leaves)), shape),
)


def _check_mask(
    shape: Shape, p: Any, seed: Any, shared_axes: Any, training: Any, shard: Any
) -> tuple[DropoutOptions, Operands]:
    p = check_live_probability("p", static("p", p), static("training", training))
    box = check_mask_box(shape, static("shared_axes", shared_axes), shard)
    return DropoutOptions(box.resized(shape), p), stream_operands(box, seed_words("seed", seed, p, shard))


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    *,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
) -> jax.Array:
    """Set each element to 0 with chance `p`, and multiply the others by `1 / (1 - p)`.

    Backward keeps only the seed, and makes the mask again.

    Args:
        x: A float16, bfloat16, float32 or float64 array.
        p: The chance to drop, from 0 to 1. It is static.
        seed: A key, typed or legacy, or an int; it may be traced. It is required if a mask is drawn.
        shared_axes: The axes along which the mask is the same.
        training: If false, nothing is dropped.
        shard: Says that `x` is a box of a larger array, and gives that box of the larger result.
            Its `start` may be traced. An array that `jit` itself splits needs no `shard`.
    """
    x = given("x", x)
    check_float("x", info(x).dtype)
    options, stream = _check_mask(x.shape, p, seed, shared_axes, training, shard)
    if options.p == 0.0:
        return jnp.asarray(x)
    return run(Task(operators.DROPOUT, options), {"x": jnp.asarray(x)} | stream)[0]


def dropout_add(
    x: ArrayLike,
    residual: ArrayLike,
    p: float,
    *,
    bias: ArrayLike | None = None,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
) -> jax.Array:
    """`residual + dropout(x + bias)` in one pass, in the promoted type of the three.

    `residual` and `bias` broadcast to `x`. See `dropout` for the other arguments.
    """
    x, residual, addend = given("x", x), given("residual", residual), optional("bias", bias)
    check_addends("x", info(x), info(residual), optional_info(addend))
    options, stream = _check_mask(x.shape, p, seed, shared_axes, training, shard)
    operands = {"x": jnp.asarray(x), "residual": broadcastable(residual, x.ndim)}
    if addend is not None:
        operands["bias"] = broadcastable(addend, x.ndim)
    return run(Task(operators.DROPOUT, options), operands | stream)[0]


def keep_mask(
    shape: int | Sequence[int],
    p: float,
    *,
    seed: Seed | None,
    shared_axes: Axes = (),
    shard: Shard | None = None,
) -> BitMask:
    """The mask that `dropout` applies to an array of `shape`, at one bit an element."""
    shape = check_shape("shape", static("shape", shape))
    options, stream = _check_mask(shape, p, seed, shared_axes, True, shard)
    return BitMask(run(Task(operators.KEEP_MASK, options), stream)[0], options.box.shape)


def apply_mask(x: ArrayLike, keep: BitMask | ArrayLike | None, p: float) -> jax.Array:
    """Dropout with a mask that you give.

    `keep` is a `BitMask` or a bool array of `x`'s rank, each axis of `x`'s size or 1. With None,
    nothing is dropped or scaled.
    """
    x = given("x", x)
    check_float("x", info(x).dtype)
    p = check_probability("p", static("p", p))
    if keep is None:
        return jnp.asarray(x)
    if isinstance(keep, BitMask):
        operators.check_packed_keep(keep, x.shape)
        operands = {"x": jnp.asarray(x), "bits": jnp.asarray(given("keep.bits", keep.bits))}
        return run(Task(operators.APPLY_MASK, MaskOptions(keep.shape, p)), operands)[0]
    keep = given("keep", keep)
    check_keep(info(keep), x.shape)
    # XLA makes one pass of this by itself.
    return operators.apply_mask(XP, jnp.asarray(x), broadcastable(keep, x.ndim), p)
