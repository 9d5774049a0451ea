"""Attention step by step, holding all the scores.

Results are float64. With `compute=np.float32` they instead show how much plain arithmetic errs: every
step is in that type.
"""

from types import SimpleNamespace

import numpy as np

from tests.reference.dropout import apply_mask
from tests.reference.softmax import normalize, sum_to_shape, visible
from tests.reference.stream import keep_mask


def _repeat_heads(array, q):
    if array.ndim == 2 or array.shape[-3] == q.shape[-3]:
        return array
    return np.repeat(array, q.shape[-3] // array.shape[-3], axis=-3)


def _sum_heads(gradient, array):
    """The transpose of `_repeat_heads` and of the batch's broadcast."""
    if array.ndim > 2 and gradient.shape[-3] != array.shape[-3]:
        *batch, heads, keys, size = gradient.shape
        groups = array.shape[-3]
        gradient = gradient.reshape(*batch, groups, heads // groups, keys, size).sum(-3)
    return sum_to_shape(gradient, array.shape)


def _forward(
    q,
    k,
    v,
    where,
    *,
    bias=None,
    scale=None,
    softcap=None,
    sinks=None,
    return_lse=False,
    dropout_p=0.0,
    seed=None,
    shared_axes=(),
    training=True,
    shard=None,
    compute=np.float64,
    **masks,
):
    q, k, v = (_repeat_heads(array, q).astype(compute) for array in (q, k, v))
    shape = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
    scale = compute(max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    bias = compute(0) if bias is None else bias.astype(compute)
    p = dropout_p if training else 0.0
    shown = visible(shape, where, shard=shard, **masks) & (bias != -np.inf) & (p < 1 or return_lse)
    # What takes no part may hold NaN, which a weight of 0 would not cancel.
    sees, seen = shown.any(-1)[..., None], shown.any(-2)[..., None]
    q, k, v = np.where(sees, q, 0), np.where(seen, k, 0), np.where(seen, v, 0)
    v = v if p < 1 else np.zeros_like(v)
    scores = q @ k.mT * scale
    tanh = 0 if softcap is None else np.tanh(scores / compute(softcap))
    logits = np.where(shown, (scores if softcap is None else tanh * compute(softcap)) + bias, -np.inf)
    sinks = compute(-np.inf) if sinks is None else sinks.astype(compute).reshape((-1, 1, 1)[-len(shape) :])
    logits = np.concatenate([logits, np.broadcast_to(sinks, (*shape[:-1], 1))], -1)
    weights, sink_weights = np.split(normalize(logits, True, -1), [shape[-1]], -1)
    keep = keep_mask(shape, p, seed=seed, shared_axes=shared_axes, shard=shard)
    dropped = apply_mask(weights, keep, p)
    return SimpleNamespace(
        **{"q": q, "k": k, "v": v, "scale": scale, "p": p, "keep": keep, "slope": 1 - tanh * tanh},
        **{"weights": weights, "sink_weights": sink_weights, "dropped": dropped},
        out=dropped @ v,
        logits=logits,
    )


@np.errstate(all="ignore")
def attention(q, k, v, where=None, **options):
    return _forward(q, k, v, where, **options).out


@np.errstate(all="ignore")
def attention_lse(q, k, v, where=None, **options):
    logits = _forward(q, k, v, where, **options | {"return_lse": True}).logits
    row_max = np.nan_to_num(logits.max(-1), neginf=0)
    return row_max + np.log(np.exp(logits - row_max[..., None]).sum(-1))


def _dsinks(shares):
    return np.moveaxis(shares[None], -3, 0).sum(tuple(range(1, shares.ndim + 1)))


@np.errstate(all="ignore")
def attention_backward(dy, q, k, v, where=None, *, dlse=None, compute=np.float64, **options):
    """`(dq, dk, dv, dbias, dsinks)`; the last two are None without their inputs."""
    saved = _forward(q, k, v, where, compute=compute, **options | {"return_lse": dlse is not None})
    dy = dy.astype(compute)
    dweights = apply_mask(dy @ saved.v.mT, saved.keep, saved.p)
    delta = (dy * saved.out).sum(-1, keepdims=True) - (0 if dlse is None else dlse.astype(compute)[..., None])
    dlogits = saved.weights * (dweights - delta)
    dscores, bias = dlogits * saved.slope, options.get("bias")
    return (
        sum_to_shape(dscores @ saved.k * saved.scale, q.shape),
        _sum_heads(dscores.mT @ saved.q * saved.scale, k),
        _sum_heads(saved.dropped.mT @ dy, v),
        None if bias is None else sum_to_shape(dlogits, bias.shape),
        None if options.get("sinks") is None else _dsinks(-saved.sink_weights * delta),
    )


def _dot_error(left, right):
    """Of `left @ right.mT`: the size of its terms, and more for a long sum that does not cancel."""
    return abs(left) @ abs(right).mT + abs(left @ right.mT) * left.shape[-1] / 16


def _logits_variance(saved, bias=None, softcap=None, **_):
    error = _dot_error(saved.q, saved.k) * saved.scale
    if softcap is not None:  # where the cap holds a logit, the score's error does not reach it
        error = error * saved.slope + softcap * np.sqrt(1 - saved.slope)
    return np.where(saved.weights > 0, (error + (0 if bias is None else abs(bias.astype(float)))) ** 2, 0)


def _slope_variance(saved, softcap=None, **_):
    """Of `1 - tanh**2`, which cancels, and moves with the score."""
    if softcap is None:
        return 0
    return 1 + (2 * saved.slope * _dot_error(saved.q, saved.k) * saved.scale / softcap) ** 2


def _dbias_variance(dlogits_variance, bias, dlse):
    """A bias that is constant along the keys gets each row's `dlse` less its sink's share, in a long sum."""
    variance = sum_to_shape(dlogits_variance, bias.shape)
    if dlse is None or bias.shape[-1:] not in ((), (1,)):
        return variance
    squares, total = (sum_to_shape(dlse.astype(float)[..., None] ** power, bias.shape) for power in (2, 1))
    return variance + squares + (total * dlse.size / max(bias.size, 1) / 16) ** 2


@np.errstate(all="ignore")
def lse_conditioning(q, k, v, where=None, **options):
    """In epsilons. The sum's relative error, which is about one, is its log's absolute error."""
    saved = _forward(q, k, v, where, **options | {"return_lse": True})
    variance = (saved.weights**2 * _logits_variance(saved, **options)).sum(-1)
    return np.sqrt(1 + np.nan_to_num(variance, posinf=0))


@np.errstate(all="ignore")
def attention_conditioning(dy, q, k, v, where=None, dlse=None, **options):
    """How far rounding can be expected to move `(out, dq, dk, dv, dbias, dsinks)`, in epsilons.

    The dot products along the last axis err independently, so their errors' squares are carried through the
    formulas above. Without `dy`, only `out` is given.
    """
    saved = _forward(q, k, v, where, **options | {"return_lse": dlse is not None})
    bias = options.get("bias")
    weights, logits_variance = saved.weights, _logits_variance(saved, **options)
    # A weight's relative error is its own logit's, less the weighted mean of its row's.
    mean_variance = (weights**2 * logits_variance).sum(-1, keepdims=True)
    relative_variance = np.maximum(logits_variance * (1 - 2 * weights) + mean_variance, 0)
    dropped_variance = saved.dropped**2 * relative_variance
    variances = [dropped_variance @ saved.v**2]
    if dy is not None:
        dy = dy.astype(float)
        dweights = apply_mask(dy @ saved.v.mT, saved.keep, saved.p)
        dweights_error = apply_mask(_dot_error(dy, saved.v), saved.keep, saved.p)
        delta = (dy * saved.out).sum(-1, keepdims=True) - (0 if dlse is None else dlse[..., None])
        delta_variance = (weights * dweights_error).sum(-1, keepdims=True) ** 2
        delta_variance += ((weights * dweights) ** 2 * relative_variance).sum(-1, keepdims=True)
        dlogits_variance = weights**2 * (
            (dweights - delta) ** 2 * relative_variance + dweights_error**2 + delta_variance
        )
        dscores_variance = dlogits_variance * saved.slope**2
        dscores_variance += (weights * (dweights - delta)) ** 2 * _slope_variance(saved, **options)
        variances += [
            sum_to_shape(dscores_variance @ (saved.k * saved.scale) ** 2, q.shape),
            _sum_heads(dscores_variance.mT @ (saved.q * saved.scale) ** 2, k),
            _sum_heads(dropped_variance.mT @ dy**2, v),
        ]
        variances.append(0.0 if bias is None else _dbias_variance(dlogits_variance, bias, dlse))
        variances.append(_dsinks(saved.sink_weights**2 * (delta_variance + delta**2 * (1 + mean_variance))))
    return [np.sqrt(np.nan_to_num(variance, posinf=0)) for variance in variances]
