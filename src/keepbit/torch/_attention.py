"""Fused attention with dropout."""

from torch import Tensor

from keepbit._contract.arrays import Axes
from keepbit._contract.attention import check_attention
from keepbit._contract.shard import Shard
from keepbit._contract.softmax import Causal, Window, aligned_lengths
from keepbit.torch._distributed import on_dtensors
from keepbit.torch._modes import adjusted, count_modes, drops
from keepbit.torch._operators.attention import ATTENTION
from keepbit.torch._seeds import Seed
from keepbit.torch._softmax import Lengths, lengths_beside
from keepbit.torch._tensors import (
    autocast_type,
    check_beside,
    check_tensor,
    info,
    is_dtensor,
    optional_info,
    with_rank,
    without_broadcast,
)


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_type(tensor)
    if dtype == tensor.dtype:
        return tensor
    if tensor.requires_grad or is_dtensor(tensor):  # each repeat has a gradient of its own
        return tensor.to(dtype)
    return without_broadcast(tensor).to(dtype).expand(tensor.shape)


@drops
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    where: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
) -> Tensor:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`, without ever holding the scores.

    `q` is `(..., H, Q, D)`, `k` is `(..., G, K, D)` and `v` is `(..., G, K, E)`, where `G` divides `H`.
    The result is `(..., H, Q, E)`, with its axes in memory in `q`'s order. Under autocast the three are
    cast to its type.

    `where`, `lengths`, `causal`, `window` and `bias` are `masked_softmax`'s, and `seed`, `shared_axes`,
    `training` and `shard` are `dropout`'s. All speak of the scores, `(..., H, Q, K)`. `scale` defaults to
    `1 / sqrt(D)`. A query that sees nothing gives zeros.
    """
    if count_modes():
        dropout_p, training, seed = adjusted(q, dropout_p, training, seed)
    settings = causal, window, scale, dropout_p, shared_axes, training, shard
    call = ATTENTION.repeat((q, k, v, bias, where, lengths), settings, seed)
    if type(call) is tuple:
        return call[0]
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor)
    lengths = lengths_beside(q, lengths)
    check_beside("q", q, k=k, v=v, where=where, lengths=lengths, bias=bias)
    q, k, v = (_autocast(tensor) for tensor in (q, k, v))
    masks = optional_info(where), optional_info(lengths), optional_info(bias)
    options = check_attention(info(q), info(k), info(v), *masks, *settings)._replace(
        seed_is_given=seed is not None
    )
    seed = ATTENTION.seed(seed, q, options.p, shard)
    bias = None if bias is None else with_rank(bias, q.ndim)
    operands = {"bias": bias, "where": where, "lengths": aligned_lengths(lengths, q.ndim, q.ndim - 1)}
    if is_dtensor(q):
        return on_dtensors().attention(options, q, k, v, seed, **operands)
    return ATTENTION(options, call, q=q, k=k, v=v, seed=seed, **operands)[0]
