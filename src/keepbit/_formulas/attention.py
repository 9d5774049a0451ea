"""Attention with a bool keep mask. It holds all the scores."""

from typing import NamedTuple

from keepbit._contract.attention import AttentionOptions
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._formulas.dropout import apply_mask
from keepbit._formulas.namespace import Array, Namespace
from keepbit._formulas.softmax import form_logits, log_sum_exp, normalize, softmax_backward, times
from keepbit._formulas.visibility import restrict


def _for_each_head(xp: Namespace, grouped: Array, scores: Array) -> Array:
    if scores.ndim == 2 or grouped.shape[-3] in (1, scores.shape[-3]):
        return grouped
    *batch, groups, keys, width = grouped.shape
    heads = scores.shape[-3]
    repeated = xp.broadcast_to(grouped[..., None, :, :], (*batch, groups, heads // groups, keys, width))
    return repeated.reshape((*batch, heads, keys, width))


def visible_scores(xp: Namespace, options: AttentionOptions, q: Array, **masks: Array | None) -> Array:
    """A bool array of the scores' shape. `bias` is in the compute type."""
    # At p=1 everything is hidden, so that even NaN inputs give zero gradients. But `lse` precedes dropout.
    counts = options.p < 1.0 or options.with_lse
    unrestricted = xp.full_like(xp.positions(options.scores[-1], q), int(counts), dtype=xp.bool)
    return restrict(xp, xp.broadcast_to(unrestricted, options.scores), q.ndim - 1, options, **masks)


def zero_empty_queries(xp: Namespace, rows: Array, visible: Array) -> Array:
    """A row for each query, in the compute type, with zeros for the queries that see nothing."""
    return xp.where(xp.any(visible, axis=-1)[..., None], xp.cast(rows, xp.compute_type(rows)), 0.0)


def zero_unseen_keys(xp: Namespace, grouped: Array, visible: Array) -> Array:
    """`k` or `v` for each head, in the compute type, with zeros for the keys that the head never sees."""
    wide = _for_each_head(xp, xp.cast(grouped, xp.compute_type(grouped)), visible)
    return xp.where(xp.any(visible, axis=-2)[..., None], wide, 0.0)


class _Softmax(NamedTuple):
    """With `sinks`, the logits and the weights have one more column than the scores."""

    visible: Array
    for_values: Array  # `visible`, but at p=1 nothing
    tanh: Array | None  # under `softcap`
    logits: Array
    weights: Array


def _softmax(
    xp: Namespace,
    options: AttentionOptions,
    q: Array,
    k: Array,
    bias: Array | None = None,
    sinks: Array | None = None,
    **masks: Array,
) -> _Softmax:
    compute = xp.compute_type(q)
    bias = None if bias is None else xp.cast(bias, compute)
    visible = visible_scores(xp, options, q, bias=bias, **masks)
    scores = xp.matmul(
        zero_empty_queries(xp, q, visible), xp.swapaxes(zero_unseen_keys(xp, k, visible), -1, -2)
    )
    if options.softcap is None:
        tanh, logits = None, form_logits(xp, scores, visible, bias, options.scale)
    else:
        tanh = xp.tanh(times(xp, xp.where(visible, scores, 0.0), options.scale / options.softcap))
        logits = form_logits(xp, tanh, visible, bias, options.softcap)
    if sinks is not None:
        column = xp.broadcast_to(xp.cast(sinks, compute), (*options.scores[:-1], 1))
        logits = xp.concatenate([logits, column], axis=-1)
    weights = normalize(xp, logits, SoftmaxOptions(q.ndim - 1, 1.0, 1.0))
    return _Softmax(visible, visible if options.p < 1.0 else visible & False, tanh, logits, weights)


def _of_keys(array: Array, masks: dict[str, Array]) -> Array:
    return array[..., :-1] if "sinks" in masks else array


def attention(
    xp: Namespace, options: AttentionOptions, keep: Array | None, q: Array, k: Array, v: Array, **masks: Array
) -> dict[str, Array]:
    """`out`, and `lse` if it is wanted.

    `keep` broadcasts to the scores. It is None if nothing is dropped, and may be None at `p=1`.
    """
    softmax = _softmax(xp, options, q, k, **masks)
    dropped = apply_mask(xp, _of_keys(softmax.weights, masks), keep, options.p)
    out = xp.matmul(dropped, zero_unseen_keys(xp, v, softmax.for_values))
    results = {"out": xp.cast(zero_empty_queries(xp, out, softmax.for_values), v.dtype)}
    return results | {"lse": log_sum_exp(xp, softmax.logits)} if options.with_lse else results


def _summed_to(xp: Namespace, gradient: Array, like: Array) -> Array:
    """Sum over the axes along which `like`, of the same rank, was broadcast."""
    for axis, size in enumerate(like.shape):
        if size != gradient.shape[axis]:
            gradient = xp.sum(gradient, axis=axis, keepdims=True)
    return xp.cast(gradient, like.dtype)


def _for_each_group(xp: Namespace, gradient: Array, grouped: Array, visible: Array) -> Array:
    """The transpose of `zero_unseen_keys`."""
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
    dlse: Array | None = None,
    **masks: Array,
) -> dict[str, Array]:
    """The gradients by name, for where autograd cannot be started. `bias` has the rank of the scores."""
    options = options._replace(with_lse=dlse is not None)
    visible, for_values, tanh, _, weights = _softmax(xp, options, q, k, **masks)
    queries, dy = zero_empty_queries(xp, q, visible), zero_empty_queries(xp, dy, for_values)
    dweights = apply_mask(
        xp, xp.matmul(dy, xp.swapaxes(zero_unseen_keys(xp, v, for_values), -1, -2)), keep, options.p
    )
    if "sinks" in masks:
        dweights = xp.concatenate([dweights, xp.zeros_like(weights[..., -1:])], axis=-1)
    dall = softmax_backward(xp, SoftmaxOptions(q.ndim - 1, 1.0, 1.0), dweights, weights)
    if dlse is not None:
        dall = dall + weights * xp.where(weights != 0.0, dlse.reshape((*weights.shape[:-1], 1)), 0.0)
    dlogits = _of_keys(dall, masks)
    dscores = dlogits if tanh is None else dlogits * (1.0 - tanh * tanh)
    dq = times(
        xp,
        zero_empty_queries(xp, xp.matmul(dscores, zero_unseen_keys(xp, k, visible)), visible),
        options.scale,
    )
    dk = times(xp, xp.matmul(xp.swapaxes(dscores, -1, -2), queries), options.scale)
    dv = xp.matmul(xp.swapaxes(apply_mask(xp, _of_keys(weights, masks), keep, options.p), -1, -2), dy)
    gradients = {
        "dq": _summed_to(xp, dq, q),
        "dk": _for_each_group(xp, dk, k, visible),
        "dv": _for_each_group(xp, dv, v, visible),
    }
    if options.with_dbias:
        gradients["dbias"] = _summed_to(xp, dlogits, masks["bias"])
    return gradients | {"dsinks": dall[..., -1:]} if options.with_dsinks else gradients
