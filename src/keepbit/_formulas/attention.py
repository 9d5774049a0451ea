"""Attention with a bool keep mask. It holds all the scores."""

from keepbit._contract.attention import AttentionOptions
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._formulas.dropout import apply_mask
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.softmax import normalize, softmax_backward, times
from keepbit._formulas.visibility import restrict


def _for_each_head(xp: Namespace, grouped: Array, scores: Array) -> Array:
    if scores.ndim == 2 or grouped.shape[-3] in (1, scores.shape[-3]):
        return grouped
    *batch, groups, keys, width = grouped.shape
    heads = scores.shape[-3]
    repeated = xp.broadcast_to(grouped[..., None, :, :], (*batch, groups, heads // groups, keys, width))
    return repeated.reshape((*batch, heads, keys, width))


def visible_scores(
    xp: Namespace,
    q: Array,
    where: Array | None,
    lengths: Array | None,
    bias: Array | None,
    options: AttentionOptions,
) -> Array:
    """A bool array of the scores' shape. `bias` is in the compute type."""
    # At p=1 everything is hidden, so that even NaN inputs give zero gradients.
    unrestricted = xp.full_like(xp.positions(options.scores[-1], q), int(options.p < 1.0), dtype=xp.bool)
    visible = xp.broadcast_to(unrestricted, options.scores)
    return restrict(xp, visible, where, lengths, bias, q.ndim - 1, options.band, options.query_start)


def seeing(xp: Namespace, rows: Array, visible: Array) -> Array:
    """A row for each query, in the compute type, with zeros for the queries that see nothing."""
    return xp.where(xp.any(visible, axis=-1)[..., None], xp.cast(rows, xp.compute_type(rows)), 0.0)


def seen(xp: Namespace, grouped: Array, visible: Array) -> Array:
    """`k` or `v` for each head, in the compute type, with zeros for the keys that the head never sees."""
    wide = _for_each_head(xp, xp.cast(grouped, xp.compute_type(grouped)), visible)
    return xp.where(xp.any(visible, axis=-2)[..., None], wide, 0.0)


def _weights_and_visible(
    xp: Namespace,
    options: AttentionOptions,
    q: Array,
    k: Array,
    where: Array | None = None,
    lengths: Array | None = None,
    bias: Array | None = None,
) -> tuple[Array, Array]:
    bias = None if bias is None else xp.cast(bias, xp.compute_type(q))
    visible = visible_scores(xp, q, where, lengths, bias, options)
    scores = xp.matmul(seeing(xp, q, visible), xp.swapaxes(seen(xp, k, visible), -1, -2))
    softmax = SoftmaxOptions(q.ndim - 1, options.scale, 1.0)
    return normalize(xp, scores, visible, bias, softmax), visible


def attention(
    xp: Namespace, options: AttentionOptions, keep: Array | None, q: Array, k: Array, v: Array, **masks: Array
) -> Array:
    """`keep` broadcasts to the scores. It is None if nothing is dropped, and may be None at `p=1`."""
    weights, visible = _weights_and_visible(xp, options, q, k, **masks)
    out = xp.matmul(apply_mask(xp, weights, keep, options.p), seen(xp, v, visible))
    return xp.cast(seeing(xp, out, visible), q.dtype)


def _summed_to(xp: Namespace, gradient: Array, like: Array) -> Array:
    """Sum over the axes along which `like`, of the same rank, was broadcast."""
    for axis, size in enumerate(like.shape):
        if size != gradient.shape[axis]:
            gradient = xp.sum(gradient, axis=axis, keepdims=True)
    return xp.cast(gradient, like.dtype)


def _for_each_group(xp: Namespace, gradient: Array, grouped: Array, visible: Array) -> Array:
    """The transpose of `seen`."""
    gradient = xp.where(xp.any(visible, axis=-2)[..., None], gradient, 0.0)
    if grouped.ndim > 2 and grouped.shape[-3] != gradient.shape[-3]:
        *batch, heads, keys, width = gradient.shape
        groups = grouped.shape[-3]
        gradient = xp.sum(gradient.reshape((*batch, groups, heads // groups, keys, width)), axis=-3)
    return _summed_to(xp, gradient, grouped)


def attention_backward(
    xp: Namespace,
    options: AttentionOptions,
    keep: Array | None,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    **masks: Array,
) -> dict[str, Array]:
    """The gradients by name, for where autograd cannot be started. `bias` has the rank of the scores."""
    weights, visible = _weights_and_visible(xp, options, q, k, **masks)
    queries, dy = seeing(xp, q, visible), seeing(xp, dy, visible)
    dweights = apply_mask(xp, xp.matmul(dy, xp.swapaxes(seen(xp, v, visible), -1, -2)), keep, options.p)
    dlogits = softmax_backward(xp, SoftmaxOptions(q.ndim - 1, 1.0, 1.0), dweights, weights)
    dq = times(xp, seeing(xp, xp.matmul(dlogits, seen(xp, k, visible)), visible), options.scale)
    dk = times(xp, xp.matmul(xp.swapaxes(dlogits, -1, -2), queries), options.scale)
    dv = xp.matmul(xp.swapaxes(apply_mask(xp, weights, keep, options.p), -1, -2), dy)
    gradients = {
        "dq": _summed_to(xp, dq, q),
        "dk": _for_each_group(xp, dk, k, visible),
        "dv": _for_each_group(xp, dv, v, visible),
    }
    return gradients | {"dbias": _summed_to(xp, dlogits, masks["bias"])} if options.with_dbias else gradients
