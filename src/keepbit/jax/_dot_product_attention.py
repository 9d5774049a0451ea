"""Attention with the arguments and the axis order of `jax.nn` and Flax."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from keepbit._contract.arrays import INTEGERS
from keepbit._contract.attention import check_attention
from keepbit._contract.scalars import as_tuple, check_flag, check_integer, check_probability
from keepbit._contract.softmax import Band
from keepbit.jax._arguments import (
    clamped_lengths,
    given,
    info,
    optional_info,
    static,
    visibility_operands,
    with_rank,
)
from keepbit.jax._attention import attend
from keepbit.jax._held_scores import Einsum, HeldScores, check_einsums, sow
from keepbit.jax._mask import Seed, seed_words
from keepbit.jax._namespace import XP


def _promote(arrays: list[Any], dtype: DTypeLike | None) -> list[jax.Array]:
    """As Flax does: to `dtype`, or else to the common type, made floating."""
    dtype = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(array, dtype) for array in arrays]


def _band(is_causal: Any, local_window_size: Any) -> Band:
    """Both count from the upper left, however many queries and keys there are."""
    is_causal = check_flag("is_causal", static("is_causal", is_causal))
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
    if isinstance(scale, jax.core.Tracer):
        return True
    return isinstance(scale, (numbers.Real, jax.Array, np.ndarray)) and bool(np.all(np.asarray(scale) <= 0))


def _sequence_lengths(name: str, value: Any, batch: tuple[int, ...], size: int) -> jax.Array:
    lengths = given(name, value)
    if lengths.dtype.name not in INTEGERS:
        raise TypeError(f"{name} has type {lengths.dtype}; convert it to an integer type")
    if lengths.shape != batch:
        raise ValueError(f"{name} has shape {lengths.shape}; it must be {batch}, one length a sequence")
    return clamped_lengths(lengths, size)


def _lengths(query: jax.Array, keys: int, query_lengths: Any, key_lengths: Any) -> jax.Array | None:
    """How many keys each query sees: none, if the query is itself padding."""
    batch, queries = query.shape[:-3], query.shape[-3]
    seen = (
        None if key_lengths is None else _sequence_lengths("key_value_seq_lengths", key_lengths, batch, keys)
    )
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
    - `return_residual`, `module` and Linen's own einsums hold all the scores.

    `mask` is bool, or numbers of which 0 hides. An additive mask goes in `bias`.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be None, 'xla' or 'cudnn'")
    p = check_probability("dropout_rate", static("dropout_rate", dropout_rate))
    training = not check_flag("deterministic", static("deterministic", deterministic))
    seed = seed_words("dropout_rng", dropout_rng, p if training else 0.0)
    einsums = check_einsums(einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum, precision)

    inputs: list[Any] = [given("query", query), given("key", key), given("value", value)]
    inputs = _promote(inputs, dtype) if promote_dtype is None else promote_dtype(inputs, dtype=dtype)
    given_rank, result_type = max(array.ndim for array in inputs), inputs[0].dtype
    rank = max(4, given_rank)
    query, key, value = (with_rank(array, rank) for array in inputs)
    if _goes_into_the_queries(scale):
        query, key, value = _promote([query, key, value], XP.compute_type(query))
        query, scale = query * jnp.asarray(scale, query.dtype), 1.0
    where = None if mask is None else with_rank(given("mask", mask).astype(bool), rank)
    if bias is not None:
        bias = with_rank(given("bias", bias), rank)
        bias = bias if jnp.issubdtype(bias.dtype, jnp.inexact) else bias.astype(XP.compute_type(query))
    lengths = _lengths(query, key.shape[-3], query_seq_lengths, key_value_seq_lengths)

    q, k, v = (array.swapaxes(-2, -3) for array in (query, key, value))
    shared = check_flag("broadcast_dropout", static("broadcast_dropout", broadcast_dropout))
    options = check_attention(
        info(q),
        info(k),
        info(v),
        optional_info(where),
        optional_info(lengths),
        optional_info(bias),
        causal=False,
        window=None,
        scale=static("scale", scale),
        dropout_p=p,
        shared_axes=tuple(range(rank - 2)) if shared else (),
        training=training,
        shard=None,
    )._replace(band=_band(is_causal, local_window_size))

    def as_given(array: jax.Array) -> jax.Array:
        return array.astype(result_type).reshape(array.shape[rank - given_rank :])

    @functools.cache
    def held() -> HeldScores:
        masks = visibility_operands(options.scores, rank - 1, where, lengths, bias)
        return HeldScores(query, key, masks, options, einsums)

    if module is not None:
        sow(module, as_given(held().weights()))
    if einsums is None:
        out = attend(q, k, v, where, lengths, bias, options, seed, heads_last=True).swapaxes(-2, -3)
    else:
        out = held().output(value, seed)
    return (as_given(out), as_given(held().log_sum_exp())) if return_residual else as_given(out)
