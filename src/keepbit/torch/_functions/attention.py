"""Fused attention with dropout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from keepbit._contract.arrays import Axes
from keepbit._contract.bitmask import BitMask
from keepbit._contract.masks import Causal, Infos, Window, mask_infos
from keepbit._contract.shard import Shard
from keepbit._operators import attention as definitions
from keepbit._operators.attention import check_attention
from keepbit.torch._arguments.seeds import Seed, resolve_seed
from keepbit.torch._arguments.tensors import (
    autocast_target,
    autocast_type,
    check_beside,
    check_tensor,
    info,
    is_dtensor,
    product_type,
    without_broadcast,
)
from keepbit.torch._arguments.visibility import Bounds, given_masks
from keepbit.torch._functions.distributed import on_dtensors
from keepbit.torch._functions.observers import adjusted, count_modes
from keepbit.torch._private.autograd import may_run_again
from keepbit.torch._private.dispatch import is_bare_call
from keepbit.torch._runtime.operator import Operator
from keepbit.torch._runtime.schema import BOX

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? where, Tensor? lengths, Tensor? seed"
_OPTIONS = (
    "SymInt[] attention_scores, float attention_scale, SymInt? band_low, SymInt? band_high, "
    f"SymInt attention_query_start, float attention_p, {BOX}"
)
_OPTIONAL = "Tensor? starts=None, Tensor? sinks=None, float? softcap=None, SymInt[]? where_shape=None"
_FORWARD = f"{_INPUTS}, {_OPTIONS}, SymInt seed_number, bool seed_is_given, {_OPTIONAL}"
_BACKWARD = (
    f"{_INPUTS}, Tensor out, Tensor stats, Tensor dy, {_OPTIONS}, SymInt forward_seed_number, "
    f"bool forward_seed_is_given, bool with_dbias, {_OPTIONAL}, Tensor? dlse=None"
)
_TANGENT = (
    f"{_INPUTS}, Tensor? dq, Tensor? dk, Tensor? dv, Tensor? dbias, Tensor? dsinks, {_OPTIONS}, "
    f"SymInt seed_number, bool seed_is_given, bool with_lse, {_OPTIONAL}"
)
_GRADIENTS = "Tensor, Tensor, Tensor, Tensor"


class _Attention(Operator):
    remakes_results = saves_seed = True

    def seed(self, seed: Any, like: Tensor, p: float, shard: Any) -> Tensor | int | None:
        resolved = resolve_seed(seed, like, p, shard)
        if isinstance(resolved, Tensor):  # Backward needs it, and the caller may step their own before then.
            return resolved if seed is None else resolved.clone()
        if seed is None and resolved is not None and is_bare_call() and may_run_again():
            # A checkpoint's two passes must save alike, even if a dispatch mode in one hides the number.
            return torch.full((), resolved, device=like.device)
        return resolved


ATTENTION = _Attention(
    definitions.ATTENTION,
    f"attention({_FORWARD}) -> (Tensor, Tensor)",
    with_lse=f"attention_with_lse({_FORWARD}) -> (Tensor, Tensor, Tensor)",
)
Operator(
    definitions.ATTENTION_BACKWARD,
    f"attention_backward({_BACKWARD}) -> ({_GRADIENTS})",
    with_dsinks=f"attention_backward_with_dsinks({_BACKWARD}) -> ({_GRADIENTS}, Tensor)",
)
Operator(definitions.ATTENTION_TANGENT, f"attention_tangent({_TANGENT}) -> (Tensor, Tensor)")


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_type(tensor)
    if dtype == tensor.dtype:
        return tensor
    if tensor.requires_grad or is_dtensor(tensor):  # each repeat has a gradient of its own
        return tensor.to(dtype)
    return without_broadcast(tensor).to(dtype).expand(tensor.shape)


def _check(operands: Infos, autocast: str | None, seed_is_given: bool, *settings: Any) -> Any:
    """The options, or None if autocast has yet to cast."""
    q, k, v = operands["q"], operands["k"], operands["v"]
    if product_type(q.dtype, autocast) != q.dtype:
        return None
    return check_attention(q, k, v, operands, *settings)._replace(seed_is_given=seed_is_given)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    where: Tensor | BitMask | None = None,
    *,
    lengths: Bounds | None = None,
    starts: Bounds | None = None,
    causal: Causal = False,
    window: Window | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Seed | None = None,
    shared_axes: Axes = (),
    training: bool = True,
    shard: Shard | None = None,
    return_lse: bool = False,
) -> Any:
    """`dropout(masked_softmax(q @ k.mT, ...), dropout_p, ...) @ v`, without ever holding the scores.

    `q` is `(..., H, Q, D)`, `k` is `(..., G, K, D)` and `v` is `(..., G, K, E)`, where `G` divides `H`.
    The result is `(..., H, Q, E)`, with its axes in memory in `q`'s order. Under autocast the three are
    cast to its type.

    `where`, `lengths`, `starts`, `causal`, `window` and `bias` work as in `masked_softmax`, and `seed`,
    `shared_axes`, `training` and `shard` as in `dropout`. They apply to the scores, `(..., H, Q, K)`. `scale`
    defaults to `1 / sqrt(D)`. A query that sees nothing gives zeros.

    Args:
        softcap: A number `c` above 0, which makes each logit `c * tanh(score / c) + bias`.
        sinks: `(H,)`. One more logit for each head, which joins each row's sum and has no value.
        return_lse: Return `(out, lse)`, where `lse` is `(..., H, Q)`: the log of each row's sum before
            dropout. It has a gradient. With this option, `shard` may split the keys too.
    """
    if count_modes():
        dropout_p, training, seed = adjusted("attention", q, dropout_p, training, seed)
    settings = causal, window, scale, dropout_p, shared_axes, training, shard, softcap, return_lse
    tensors = q, k, v, bias, where, lengths, starts, sinks
    if results := ATTENTION.run_if_plain(
        _check, tensors, (autocast_target(q), seed is not None, *settings), seed
    ):
        return (results[0], results[2]) if return_lse else results[0]
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor)
    check_beside("q", q, k=k, v=v)
    masks = given_masks("q", q, where=where, lengths=lengths, starts=starts, bias=bias, sinks=sinks)
    given = {"q": _autocast(q), "k": _autocast(k), "v": _autocast(v)} | masks
    options = _check(mask_infos(given, info), None, seed is not None, *settings)
    operands = ATTENTION.aligned(options, given) | {"seed": ATTENTION.seed(seed, q, options.p, shard)}
    if is_dtensor(q):
        return on_dtensors().attention(options, **operands)
    out, _, lse = ATTENTION(options, **operands)
    return (out, lse) if options.with_lse else out
