"""Attention on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keepbit._contract.arrays import ArrayInfo, Axes, check_alike, compute_type
from keepbit._contract.attention import check_attention, check_bias_gradient
from keepbit._contract.shard import Shard
from keepbit._contract.softmax import Causal, Window, aligned_lengths
from keepbit._cpu.attention.launch import attention_call, attention_program
from keepbit._cpu.program import run
from keepbit._cpu.threads.teams import default_team, get_num_threads
from keepbit._layout.attention_records import Gradients, Inputs
from keepbit._numpy.arrays import (
    Array,
    address,
    as_input,
    as_optional_input,
    empty_like,
    info,
    optional_info,
    optional_layout,
)
from keepbit._numpy.seeds import Seed, resolve_seed, resolve_seed_again
from keepbit._numpy.softmax import as_lengths


class _Attention:
    """One call's checked arguments."""

    def __init__(self, q: Any, k: Any, v: Any, where: Any, lengths: Any, bias: Any, *settings: Any) -> None:
        q, k, v, lengths = as_input("q", q), as_input("k", k), as_input("v", v), as_lengths(lengths)
        where, bias = as_optional_input("where", where), as_optional_input("bias", bias)
        masks = optional_info(where), optional_info(lengths), optional_info(bias)
        self.options = check_attention(info(q), info(k), info(v), *masks, *settings)
        self.inputs = q, k, v, bias, where, aligned_lengths(lengths, q.ndim, q.ndim - 1)
        self.result = ArrayInfo((*self.options.scores[:-1], v.shape[-1]), info(q).dtype)

    def forward(self, seed: int) -> tuple[Array, Array]:
        shape, dtype = self.result
        out, stats = np.empty(shape, dtype), np.empty((*shape[:-1], 2), compute_type(dtype))
        self.run(seed, out, stats)
        return out, stats

    def run(self, seed: int, out: Array, stats: Array, *gradients: Array | None) -> None:
        inputs, options = (*self.inputs, out), self.options
        program = attention_program(
            Inputs._make((*map(optional_layout, inputs), options.scores, options.box.whole)),
            Gradients._make(map(optional_layout, gradients)) if gradients else None,
            get_num_threads(),
        )
        run(
            program,
            attention_call(options, seed, *map(address, (*inputs, stats, *gradients))),
            default_team(),
        )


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
    call = _Attention(
        q, k, v, where, lengths, bias, causal, window, scale, dropout_p, shared_axes, training, shard
    )
    return call.forward(resolve_seed(seed, call.options.p, shard))[0]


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
    call = _Attention(
        q, k, v, where, lengths, bias, causal, window, scale, dropout_p, shared_axes, training, shard
    )
    dy = as_input("dy", dy)
    check_alike("dy", info(dy), "the result", call.result)
    count = 4 if check_bias_gradient(return_dbias, bias is not None) else 3
    number = resolve_seed_again(seed, call.options.p, shard)
    gradients = tuple(empty_like(array) for array in call.inputs[:count] if array is not None)
    call.run(number, *call.forward(number), dy, *(*gradients, None)[:4])
    return gradients
