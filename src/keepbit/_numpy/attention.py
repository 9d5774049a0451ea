"""Attention on NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, Axes, check_alike
from keepbit._contract.bitmask import BitMask
from keepbit._contract.kernel import Result
from keepbit._contract.masks import Causal, Window, mask_infos
from keepbit._contract.shard import Shard
from keepbit._numpy.arrays import Array, as_input, given_masks, info
from keepbit._numpy.launch import launch
from keepbit._numpy.seeds import Seed, resolve_seed, resolve_seed_again
from keepbit._operators import attention as operators
from keepbit._operators.attention import ATTENTION, ATTENTION_BACKWARD, AttentionOptions


def _checked(
    q: Any, k: Any, v: Any, masks: dict[str, Any], *settings: Any
) -> tuple[AttentionOptions, dict[str, Any]]:
    """The options and the operands."""
    q, k, v = as_input("q", q), as_input("k", k), as_input("v", v)
    options = operators.check_attention(info(q), info(k), info(v), mask_infos(masks, info), *settings)
    return options, {"q": q, "k": k, "v": v, **operators.attention_operands(masks, q.ndim)}


def _gradient_like(name: str, gradient: Any, result_name: str, result: Result) -> Array:
    gradient = as_input(name, gradient)
    check_alike(name, info(gradient), result_name, ArrayInfo(result.shape, result.dtype))
    return gradient


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    seed: Seed = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    return_lse: bool = False,
) -> Any:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`, without ever holding all the scores.

    `where`, `lengths`, `starts`, `causal`, `window` and `bias` work as in `masked_softmax`, and `seed`,
    `shared_axes`, `training` and `shard` as in `dropout`. They apply to the scores, `(..., H, Q, K)`.

    Args:
        q: `(..., H, Q, D)`: heads, queries and features. Batch axes of size 1 broadcast, and a 2-d array
            is a single head.
        k: `(..., G, K, D)`, where `G` divides `H`. Head `h` uses group `h // (H // G)`.
        v: `(..., G, K, E)`.
        scale: What the scores are multiplied by; `1 / sqrt(D)` by default.
        softcap: A number `c` above 0, which makes each logit `c * tanh(score / c) + bias`.
        sinks: `(H,)`. One more logit for each head, which joins each row's sum and has no value.
        return_lse: Return `(out, lse)`, where `lse` is `(..., H, Q)`: the log of each row's sum before
            dropout. With this option, `shard` may split the keys too.
        dropout_p: The chance to drop a weight, after the softmax.

    Returns:
        `(..., H, Q, E)`. A query that sees nothing gives zeros.
    """
    masks = given_masks(where=where, lengths=lengths, starts=starts, bias=bias, sinks=sinks)
    settings = causal, window, scale, dropout_p, shared_axes, training, shard, softcap
    options, operands = _checked(q, k, v, masks, *settings, return_lse)
    results = launch(ATTENTION, options, **operands, seed=resolve_seed(seed, options.p, shard))
    return (results["out"], results["lse"]) if options.with_lse else results["out"]


def attention_backward(
    dy: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    where: ArrayLike | BitMask | None = None,
    *,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    dlse: ArrayLike | None = None,
    return_dbias: bool = False,
    return_dsinks: bool = False,
) -> tuple[Array, ...]:
    """`(dq, dk, dv)`, and then `dbias` and `dsinks` if asked for, given the gradient `dy` of the output.

    `dlse` is the gradient of `lse`, if your loss uses it, as when `shard` splits the keys. Pass the other
    arguments as in the forward call, which is recomputed. With dropout, `seed` must be the same int.
    """
    masks = given_masks(where=where, lengths=lengths, starts=starts, bias=bias, sinks=sinks)
    settings = causal, window, scale, dropout_p, shared_axes, training, shard, softcap
    options, operands = _checked(q, k, v, masks, *settings, dlse is not None)
    results = ATTENTION.describe(options, q=info(operands["q"]), v=info(operands["v"]))
    given = {"dy": _gradient_like("dy", dy, "the result", results["out"])}
    if dlse is not None:
        given["dlse"] = np.ascontiguousarray(_gradient_like("dlse", dlse, "lse", results["lse"]))
    options = options._replace(
        with_dbias=operators.check_wanted_gradient("bias", return_dbias, bias is not None),
        with_dsinks=operators.check_wanted_gradient("sinks", return_dsinks, sinks is not None),
    )
    operands["seed"] = resolve_seed_again(seed, options.p, shard)
    forward = launch(ATTENTION, options, **operands)
    gradients = launch(
        ATTENTION_BACKWARD, options, **operands, **given, out=forward["out"], stats=forward["stats"]
    )
    if options.with_dsinks:
        shares = np.moveaxis(gradients["dsinks"][None], -3, 0)  # by head
        totals = shares.sum(tuple(range(1, shares.ndim)), np.float64)
        gradients["dsinks"] = totals.astype(masks["sinks"].dtype)
    return tuple(gradients.values())
