"""Attention with a bool keep mask. It holds all the scores."""

from keepbit._contract.attention import AttentionOptions
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._formulas.dropout import apply_mask
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.softmax import normalize
from keepbit._formulas.visibility import restrict


def _for_each_head(xp: Namespace, grouped: Array, q: Array) -> Array:
    if q.ndim == 2 or grouped.shape[-3] in (1, q.shape[-3]):
        return grouped
    *batch, groups, keys, width = grouped.shape
    heads = q.shape[-3]
    repeated = xp.broadcast_to(grouped[..., None, :, :], (*batch, groups, heads // groups, keys, width))
    return repeated.reshape((*batch, heads, keys, width))


def _weights_and_visible(
    xp: Namespace,
    q: Array,
    k: Array,
    where: Array | None,
    lengths: Array | None,
    bias: Array | None,
    options: AttentionOptions,
) -> tuple[Array, Array]:
    compute = xp.compute_type(q)
    key_axis = q.ndim - 1
    bias = None if bias is None else xp.cast(bias, compute)
    # At p=1 everything is hidden, so that even NaN inputs give zero gradients.
    anything = (xp.positions(k.shape[-2], q) >= 0) if options.p < 1.0 else (xp.positions(k.shape[-2], q) < 0)
    visible = xp.broadcast_to(anything, options.scores)
    visible = restrict(xp, visible, where, lengths, bias, key_axis, options.band, options.query_start)
    queries = xp.where(xp.any(visible, axis=-1)[..., None], xp.cast(q, compute), 0.0)
    keys = _seen(xp, k, q, visible)
    scores = xp.matmul(queries, xp.swapaxes(keys, -1, -2))
    return normalize(xp, scores, visible, bias, SoftmaxOptions(key_axis, options.scale, 1.0), False), visible


def _seen(xp: Namespace, grouped: Array, q: Array, visible: Array) -> Array:
    """`k` or `v` for each head, in the compute type, with zeros for the keys that the head never sees."""
    wide = _for_each_head(xp, xp.cast(grouped, xp.compute_type(q)), q)
    return xp.where(xp.any(visible, axis=-2)[..., None], wide, 0.0)


def attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    where: Array | None,
    lengths: Array | None,
    bias: Array | None,
    keep: Array | None,
    options: AttentionOptions,
) -> Array:
    """`keep` broadcasts to the scores. It is None if nothing is dropped, and may be None at `p=1`."""
    weights, visible = _weights_and_visible(xp, q, k, where, lengths, bias, options)
    out = xp.matmul(apply_mask(xp, weights, keep, options.p), _seen(xp, v, q, visible))
    return xp.cast(xp.where(xp.any(visible, axis=-1)[..., None], out, 0.0), q.dtype)
