"""Attention with the arguments and the axis order of `jax.nn` and Flax."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from keepbit._contract.arrays import Shape, broadcasts_to, check_float, check_integers
from keepbit._contract.masks import Band
from keepbit._contract.scalars import as_tuple, check_flag, check_integer, check_positive, check_probability
from keepbit._operators.attention import AttentionOptions, check_attention
from keepbit.jax._arguments import Given, given, info, static, with_rank, without_broadcast
from keepbit.jax._attention import attend, score_operands
from keepbit.jax._held_scores import Einsum, HeldScores, check_einsums, sow
from keepbit.jax._mask import Seed, seed_words
from keepbit.jax._namespace import XP
from keepbit.jax._visibility import clamped_bounds


def _promote(arrays: list[Any], dtype: DTypeLike | None) -> list[jax.Array]:
    """As Flax does: to `dtype`, or else to the common type, made floating."""
    dtype = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(array, dtype) for array in arrays]


def _flag(name: str, value: Any) -> bool:
    return check_flag(name, static(name, value))


def _band(is_causal: Any, local_window_size: Any) -> Band:
    """Both count from the upper left, however many queries and keys there are."""
    is_causal = _flag("is_causal", is_causal)
    if local_window_size is None:
        return Band(None, 0 if is_causal else None)
    sides = as_tuple(static("local_window_size", local_window_size))
    if len(sides) not in (1, 2):
        raise ValueError(f"local_window_size is {local_window_size!r}; it must be an int or (left, right)")
    left, right = (
        min(max(check_integer("a side of local_window_size", side), -(2**62)), 2**62)
        for side in (sides[0], sides[-1])
    )
    return Band(-left, min(right, 0) if is_causal else right)


def _goes_into_the_queries(scale: Any) -> bool:
    """`jax.nn` takes any scale, but the kernels only a static one above 0."""
    if getattr(scale, "ndim", 0) != 0:
        raise ValueError(f"scale has shape {scale.shape}; it must be one number")
    if isinstance(scale, jax.core.Tracer):
        return True
    return isinstance(scale, (numbers.Real, jax.Array, np.ndarray)) and bool(np.asarray(scale) <= 0)


def _check_inputs(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: Any, p: float, broadcast_dropout: bool
) -> AttentionOptions:
    """`attention`'s checks, but for the masks, which have other names and rules here."""
    check_float("query", info(q).dtype)
    scale = None if scale is None else check_positive("scale", static("scale", scale))
    try:
        return check_attention(
            info(q),
            info(k),
            info(v),
            masks={},
            causal=False,
            window=None,
            scale=scale,
            dropout_p=p,
            shared_axes=tuple(range(q.ndim - 2)) if broadcast_dropout else (),
            training=True,
            shard=None,
        )
    except ValueError as error:
        raise ValueError(f"query, key and value do not fit together. With the heads first, {error}") from None


def _for_the_scores(name: str, value: Any, scores: Shape) -> Given:
    """`mask` or `bias`. Unlike `where`, a mask of lower rank lines up from the end."""
    array = given(name, value)
    if not broadcasts_to(array.shape, scores):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the scores' (..., N, T, S), "
            f"{scores}; counted from the end, each axis must have that size or 1"
        )
    return without_broadcast(array)


def _bias(value: Any, scores: Shape, compute: DTypeLike) -> Given:
    """`jax.nn` adds integers and bools too."""
    bias = _for_the_scores("bias", value, scores)
    if not jnp.issubdtype(bias.dtype, jnp.inexact):
        return bias.astype(compute)
    check_float("bias", info(bias).dtype)
    return bias


def _sequence_lengths(name: str, value: Any, batch: Shape, size: int) -> jax.Array:
    lengths = given(name, value)
    check_integers(name, info(lengths))
    if lengths.shape != batch:
        raise ValueError(f"{name} has shape {lengths.shape}; it must be {batch}, one length a sequence")
    return clamped_bounds(name, lengths, size)


def _lengths(scores: Shape, query_lengths: Any, key_lengths: Any) -> jax.Array | None:
    """How many keys each query sees: none, if the query is itself padding."""
    batch, (queries, keys) = scores[:-3], scores[-2:]
    seen = None
    if key_lengths is not None:
        seen = _sequence_lengths("key_value_seq_lengths", key_lengths, batch, keys)
    if query_lengths is None:
        return seen
    real = _sequence_lengths("query_seq_lengths", query_lengths, batch, queries)[..., None, None]
    positions = with_rank(jnp.arange(queries), real.ndim)
    return jnp.where(positions < real, keys if seen is None else seen[..., None, None], 0)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Seed | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    promote_dtype: Callable | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable | None = None,
    qk_attn_weights_einsum: Einsum | None = None,
    attn_weights_value_einsum: Einsum | None = None,
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention`, and an `attention_fn` for Linen's and NNX's layers.

    `query` is `(..., T, N, D)`, and `key` and `value` are `(..., S, G, D)`. Every argument means what it
    does there, with these differences:

    - A query that sees nothing gives zeros, not the mean of `value`, and a residual of -inf.
    - Dropout uses keepbit's mask for the scores, `(..., N, T, S)`, with `dropout_rng` as its seed.
    - The work is in float32 or wider whatever `precision` and `force_fp32_for_softmax` say, and
      `implementation` selects nothing.
    - `module` and Linen's own einsums hold all the scores.

    `mask` is bool, or numbers of which 0 hides. An additive mask goes in `bias`.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be None, 'xla' or 'cudnn'")
    p = check_probability("dropout_rate", static("dropout_rate", dropout_rate))
    p = 0.0 if _flag("deterministic", deterministic) else p
    return_residual = _flag("return_residual", return_residual)
    seed = seed_words("dropout_rng", dropout_rng, p)
    einsums = check_einsums(einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum, precision)

    inputs: list[Any] = [given("query", query), given("key", key), given("value", value)]
    inputs = _promote(inputs, dtype) if promote_dtype is None else promote_dtype(inputs, dtype=dtype)
    given_ranks, result_type = [array.ndim for array in inputs], inputs[0].dtype
    rank = max(4, *given_ranks)
    q, k, v = (with_rank(array, rank).swapaxes(-2, -3) for array in inputs)
    if _goes_into_the_queries(scale):
        q, k, v = _promote([q, k, v], XP.compute_type(q))
        q, scale = q * jnp.asarray(scale, q.dtype), 1.0

    options = _check_inputs(q, k, v, scale, p, _flag("broadcast_dropout", broadcast_dropout))
    options, scores = options._replace(band=_band(is_causal, local_window_size)), options.scores
    candidates = {
        "where": None if mask is None else _for_the_scores("mask", mask, scores),
        "bias": None if bias is None else _bias(bias, scores, XP.compute_type(q)),
        "lengths": _lengths(scores, query_seq_lengths, key_value_seq_lengths),
    }
    masks = {name: array for name, array in candidates.items() if array is not None}
    # The result has the query's rank, unless the keys bring a batch that needs more.
    result_rank = given_ranks[0] if math.prod(scores[:-3]) == 1 else max(given_ranks)

    def as_given(array: jax.Array) -> jax.Array:
        return array.astype(result_type).reshape(array.shape[rank - result_rank :])

    @functools.cache
    def held() -> HeldScores:
        return HeldScores(q, k, score_operands(masks, options), options, einsums)

    if module is not None:
        sow(module, as_given(held().weights()))
    if einsums is None:
        out, *lse = attend(q, k, v, masks, options._replace(with_lse=return_residual), seed, heads_last=True)
    else:
        out, lse = held().output(v, seed), [held().log_sum_exp()] if return_residual else []
    out = as_given(out.swapaxes(-2, -3))
    # `jax.nn`'s residual is `(..., T, N)`, and has no gradient.
    return (out, as_given(jax.lax.stop_gradient(lse[0]).swapaxes(-1, -2))) if return_residual else out


dot_product_attention.__module__ = "keepbit.jax"  # a pickled layer names the public path
