"""Attention on NumPy arrays."""

from typing import Any

from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, Axes, check_alike
from keepbit._contract.attention import (
    ATTENTION,
    ATTENTION_BACKWARD,
    AttentionOptions,
    check_attention,
    check_bias_gradient,
)
from keepbit._contract.shard import Shard
from keepbit._contract.softmax import Causal, Window, aligned_lengths
from keepbit._numpy.arrays import Array, as_input, as_optional_input, info, optional_info
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed, resolve_seed_again
from keepbit._numpy.softmax import as_lengths


def _checked(
    q: Any, k: Any, v: Any, where: Any, lengths: Any, bias: Any, *settings: Any
) -> tuple[AttentionOptions, dict[str, Any]]:
    """The options and the operands."""
    q, k, v, lengths = as_input("q", q), as_input("k", k), as_input("v", v), as_lengths(lengths)
    where, bias = as_optional_input("where", where), as_optional_input("bias", bias)
    masks = optional_info(where), optional_info(lengths), optional_info(bias)
    options = check_attention(info(q), info(k), info(v), *masks, *settings)
    lengths = aligned_lengths(lengths, q.ndim, q.ndim - 1)
    return options, {"q": q, "k": k, "v": v, "where": where, "lengths": lengths, "bias": bias}


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    where: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: Seed = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
) -> Array:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`, without ever holding all the scores.

    `where`, `lengths`, `causal`, `window` and `bias` are `masked_softmax`'s, and `seed`, `shared_axes`,
    `training` and `shard` are `dropout`'s. All speak of the scores, `(..., H, Q, K)`.

    Args:
        q: `(..., H, Q, D)`. Batch axes of 1 broadcast, and rank 2 has no heads.
        k: `(..., G, K, D)`, where `G` divides `H`. Head `h` uses group `h // (H // G)`.
        v: `(..., G, K, E)`.
        scale: What the scores are multiplied by; `1 / sqrt(D)` by default.
        dropout_p: The chance to drop a weight, after the softmax.

    Returns:
        `(..., H, Q, E)`. A query that sees nothing gives zeros.
    """
    options, operands = _checked(
        q, k, v, where, lengths, bias, causal, window, scale, dropout_p, shared_axes, training, shard
    )
    return launch(ATTENTION, options, **operands, seed=resolve_seed(seed, options.p, shard))["out"]


def attention_backward(
    dy: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    where: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    return_dbias: bool = False,
) -> tuple[Array, ...]:
    """`(dq, dk, dv)`, and `dbias` too with `return_dbias`, given the gradient `dy` of `attention`'s result.

    The other arguments are the forward call's, which runs again. So with dropout, `seed` must be the int
    that it had.
    """
    options, operands = _checked(
        q, k, v, where, lengths, bias, causal, window, scale, dropout_p, shared_axes, training, shard
    )
    dy = as_input("dy", dy)
    shape, dtype, *_ = ATTENTION.describe(options, q=info(operands["q"]), v=info(operands["v"]))["out"]
    check_alike("dy", info(dy), "the result", ArrayInfo(shape, dtype))
    options = options._replace(with_dbias=check_bias_gradient(return_dbias, bias is not None))
    operands["seed"] = resolve_seed_again(seed, options.p, shard)
    forward = launch(ATTENTION, options, **operands)
    return tuple(launch(ATTENTION_BACKWARD, options, **operands, **forward, dy=dy).values())
