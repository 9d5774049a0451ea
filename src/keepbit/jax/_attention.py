"""Attention on JAX arrays."""

from typing import Any

import jax
from jax.typing import ArrayLike

from keepbit._contract.arrays import Axes
from keepbit._contract.attention import AttentionOptions, check_attention
from keepbit._contract.masks import Band, Causal, Window, fitted_bounds
from keepbit._contract.shard import Shard
from keepbit.jax._arguments import (
    Given,
    given,
    info,
    optional,
    static,
    visibility_operands,
    with_rank,
)
from keepbit.jax._attention_tasks import Attention
from keepbit.jax._mask import Mask, Seed, seed_words, stream_operands, to_words
from keepbit.jax._primitive import run


def attend(
    q: Given,
    k: Given,
    v: Given,
    where: Given | None,
    lengths: Given | None,
    bias: Given | None,
    options: AttentionOptions,
    seed: Any,
    heads_last: bool = False,
) -> jax.Array:
    """Attention on checked arguments. `seed` is the seed's words."""
    scores, band, box = options.scores, options.band, options.box
    arrays = {"q": q, "k": k, "v": v}
    arrays |= visibility_operands(scores, len(scores) - 1, where, lengths, bias)
    rank = max(len(scores), 3)
    operands = {name: with_rank(array, rank) for name, array in arrays.items()}
    if options.p > 0.0:
        operands |= stream_operands(box, seed)
    if isinstance(options.query_start, int):
        band = Band(*(None if side is None else side + options.query_start for side in band))
    else:
        operands["query_start"] = to_words(options.query_start)
    mask = Mask(options.p, (1,) * (rank - len(scores)) + box.whole)
    out = run(Attention(options.scale, band, mask, heads_last), operands)[0]
    return out if len(scores) == rank else out[0]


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
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
) -> jax.Array:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`. On the CPU it never holds the scores.

    `q` is `(..., H, Q, D)`, `k` is `(..., G, K, D)` and `v` is `(..., G, K, E)`, where `G` divides `H`.
    `scale` defaults to `1 / sqrt(D)`. The other arguments are `masked_softmax`'s and `dropout`'s, and
    speak of the scores, `(..., H, Q, K)`. A query that sees nothing gives zeros.
    """
    q, k, v = given("q", q), given("k", k), given("v", v)
    masks = optional("where", where), optional("lengths", fitted_bounds(lengths)), optional("bias", bias)
    options = check_attention(
        info(q),
        info(k),
        info(v),
        {
            name: info(mask)
            for name, mask in zip(("where", "lengths", "bias"), masks, strict=True)
            if mask is not None
        },
        static("causal", causal),
        static("window", window),
        static("scale", scale),
        static("dropout_p", dropout_p),
        static("shared_axes", shared_axes),
        static("training", training),
        shard,
    )
    return attend(q, k, v, *masks, options, seed_words("seed", seed, options.p, shard))
