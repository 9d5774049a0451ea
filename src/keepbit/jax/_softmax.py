"""Masked softmax on JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import Causal, Window, mask_infos, mask_operands
from keepbit._operators.softmax import SOFTMAX, check_softmax
from keepbit.jax._arguments import given, info, statics
from keepbit.jax._primitive import run
from keepbit.jax._task import Task
from keepbit.jax._visibility import given_masks, visibility_operands


def _softmax(log: bool, x: Any, masks: dict[str, Any], **settings: Any) -> jax.Array:
    x = given("x", x)
    options = check_softmax(info(x), mask_infos(masks, info), **statics(**settings), log=log)
    axis, is_packed = options.axis, options.where_shape is not None
    operands = visibility_operands(mask_operands(masks, x.ndim, axis), x.shape, axis, is_packed)
    return run(Task(SOFTMAX, options), {"x": jnp.asarray(x)} | operands)[0]


def masked_softmax(
    x: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> jax.Array:
    """`softmax((x * scale + bias) / temperature)` along `axis`, over the visible elements.

    A hidden element gives exactly 0 whatever it holds, and a row with nothing visible gives zeros and
    zero gradients. `where`, `lengths`, `starts` and `bias` may be traced; the other options are static.

    Args:
        x: A float16, bfloat16, float32 or float64 array. A -inf in it is hidden.
        where: Bool, integer or a `BitMask`; false hides. It broadcasts to `x`, and has `x`'s rank unless
            every axis but its last is 1.
        axis: The axis to normalize.
        lengths: Integers that hide position `j` if `j >= length`. Its axes match the leading axes of
            `x`, not counting `axis`.
        starts: Integers that hide position `j` if `j < start`, shaped as `lengths` is.
        causal: True, "upper_left" or "lower_right". True needs the last two axes to be equal.
        window: `(left, right)`, how far from the diagonal a row sees; None sets no limit.
        bias: A float array that broadcasts to `x`. A -inf in it hides.
        scale: A finite number above 0.
        temperature: A finite number above 0.
    """
    options = {"axis": axis, "causal": causal, "window": window, "scale": scale, "temperature": temperature}
    return _softmax(False, x, given_masks(where=where, lengths=lengths, starts=starts, bias=bias), **options)


def masked_log_softmax(
    x: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    axis: int = -1,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
) -> jax.Array:
    """The logarithm of `masked_softmax`, with the same arguments. A hidden element gives -inf."""
    options = {"axis": axis, "causal": causal, "window": window, "scale": scale, "temperature": temperature}
    return _softmax(True, x, given_masks(where=where, lengths=lengths, starts=starts, bias=bias), **options)
