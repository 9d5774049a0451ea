"""Attention on JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import ArrayLike

from keepbit._contract.arrays import Axes
from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import Band, Causal, Window, mask_infos
from keepbit._contract.shard import Shard
from keepbit._operators.attention import ATTENTION, AttentionOptions, attention_operands, check_attention
from keepbit.jax._arguments import Given, given, info, largest_int, statics, with_rank
from keepbit.jax._mask import Seed, seed_words, stream_operands, to_words
from keepbit.jax._namespace import XP, Operands
from keepbit.jax._primitive import run
from keepbit.jax._task import Task
from keepbit.jax._visibility import given_masks, visibility_operands


def score_operands(masks: dict[str, Any], options: AttentionOptions) -> Operands:
    """The checked masks and `sinks`, with 3 axes or more, as the tasks take them."""
    shape = (1, *options.scores) if len(options.scores) == 2 else options.scores
    aligned = attention_operands(masks, len(options.scores))
    return visibility_operands(aligned, shape, -1, options.where_shape is not None)


def attend(
    q: Given, k: Given, v: Given, masks: Operands, options: AttentionOptions, seed: Any, heads_last: bool
) -> list[jax.Array]:
    """The output, and `lse` if it is wanted, for checked arguments. `seed` is the seed's words."""
    scores, band, box = options.scores, options.band, options.box
    rank = max(len(scores), 3)
    operands = {"q": with_rank(q, rank), "k": with_rank(k, rank), "v": with_rank(v, rank)}
    operands |= score_operands(masks, options)
    if "sinks" in operands:  # so that a gradient summed over devices or examples is rounded once
        operands["sinks"] = operands["sinks"].astype(XP.compute_type(operands["q"]))
    if options.p > 0.0:
        operands |= stream_operands(box, seed)
    if isinstance(options.query_start, int):
        band = Band(*(None if side is None else side + options.query_start for side in band))
    else:
        operands["query_start"] = to_words(options.query_start)
    options = options._replace(band=band, query_start=0, box=box.resized(scores))
    task = Task(ATTENTION, options if len(scores) == rank else ATTENTION.batched(options, 1), 0, heads_last)
    out, _, *lse = run(task, operands)
    return [each if len(scores) == rank else each.squeeze(0) for each in (out, *lse)]


def _with_signed_start(shard: Any) -> Any:
    """A band takes the first key's position from the first query's, which must not wrap round if traced."""
    if not isinstance(shard, Shard) or all(isinstance(at, int) for at in shard.start[-2:]):
        return shard
    if max(shard.shape[-2:]) > largest_int() // 2:  # the other half is for the band's sides
        raise ValueError(
            f"shard.shape is {shard.shape}, but from a traced start, causal and window count at most "
            f"{largest_int() // 2} queries or keys; pass ints as the start, or turn on jax_enable_x64"
        )
    signed = (at if isinstance(at, int) else at.astype(int) for at in shard.start[-2:])
    return Shard(shard.shape, (*shard.start[:-2], *signed))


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
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    return_lse: bool = False,
) -> Any:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`. On the CPU it never holds the scores.

    `q` is `(..., H, Q, D)`, `k` is `(..., G, K, D)` and `v` is `(..., G, K, E)`, where `G` divides `H`.
    The masks work as in `masked_softmax`, and `seed`, `shared_axes`, `training` and `shard` as in `dropout`.
    They apply to the scores, `(..., H, Q, K)`. A query that sees nothing gives zeros.

    Args:
        scale: What the scores are multiplied by; `1 / sqrt(D)` by default.
        softcap: A static number `c` above 0, which makes each logit `c * tanh(score / c) + bias`.
        sinks: `(H,)`. One more logit for each head, which joins each row's sum and has no value.
        return_lse: Return `(out, lse)`, where `lse` is `(..., H, Q)`: the log of each row's sum before
            dropout. It is differentiable. With this option, `shard` may split the keys too.
    """
    q, k, v = given("q", q), given("k", k), given("v", v)
    masks = given_masks(where=where, lengths=lengths, starts=starts, bias=bias, sinks=sinks)
    settings = statics(causal=causal, window=window, scale=scale, softcap=softcap, return_lse=return_lse)
    settings |= statics(dropout_p=dropout_p, shared_axes=shared_axes, training=training)
    shard = shard if causal is False and window is None else _with_signed_start(shard)
    options = check_attention(info(q), info(k), info(v), mask_infos(masks, info), **settings, shard=shard)
    results = attend(q, k, v, masks, options, seed_words("seed", seed, options.p, shard), heads_last=False)
    return tuple(results) if options.with_lse else results[0]
