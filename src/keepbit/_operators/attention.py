"""Attention with dropout. Its formulas hold all the scores, and its kernels never do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, compute_type
from keepbit._contract.dropout import DropoutOptions, MaskBox, check_mask_box, check_shared_axes
from keepbit._contract.kernel import Result, Results
from keepbit._contract.masks import Band, Infos, check_band, check_masks, mask_operands
from keepbit._contract.scalars import check_flag, check_live_probability, check_positive
from keepbit._contract.shard import check_shard
from keepbit._formulas.namespace import Array, Named, Namespace
from keepbit._formulas.visibility import restrict
from keepbit._operators.definition import Definition, Gradient, Needs, Saves
from keepbit._operators.dropout import apply_mask
from keepbit._operators.softmax import (
    SOFTMAX_BACKWARD,
    SoftmaxOptions,
    exponentiate,
    form_logits,
    normalize,
    times,
)

# A true sum is 0, or at least 1. Stats filled with this tell the CPU's backward to work out its own.
NO_STATS = 0.5


class AttentionOptions(NamedTuple):
    scores: Shape  # (..., H, Q, K), with the batch axes broadcast
    scale: float
    band: Band  # in the whole's positions
    query_start: Any  # the first query's position in the whole, less the first key's
    p: float  # 0 in eval
    box: MaskBox
    seed_is_given: bool = False
    softcap: float | None = None
    where_shape: Shape | None = None  # as in softmax
    with_lse: bool = False
    with_dbias: bool = False  # these two are for backward
    with_dsinks: bool = False

    @property
    def dropout(self) -> DropoutOptions:
        return DropoutOptions(self.box, self.p, seed_is_given=self.seed_is_given)


def _check_inputs(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo) -> Shape:
    """Return the shape of the scores."""
    check_float("q", q.dtype)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v have types {q.dtype}, {k.dtype} and {v.dtype}; they must have one type")

    def refuse(rule: str) -> ValueError:
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        return ValueError(f"q, k and v have shapes {shapes}; {rule}")

    if not len(q.shape) == len(k.shape) == len(v.shape) >= 2:
        raise refuse("they must have one rank, 2 or more: (..., H, Q, D), (..., G, K, D) and (..., G, K, E)")
    if q.shape[-1] != k.shape[-1]:
        raise refuse("q and k must have the same last axis, D")
    if tuple(k.shape[-3:-1]) != tuple(v.shape[-3:-1]):
        raise refuse("k and v must have the same heads and keys, G and K")
    if len(q.shape) > 2:
        heads, groups = q.shape[-3], k.shape[-3]
        if heads != groups and (groups == 0 or heads % groups != 0):
            raise refuse(f"the {groups} heads of k and v must divide the {heads} heads of q")
    batch = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide):
            raise refuse("each batch axis must have one size in all three, or 1")
        batch.append(wide[0] if wide else 1)
    return (*batch, *q.shape[-3:-1], k.shape[-2])


def _check_sinks(sinks: ArrayInfo, scores: Shape) -> None:
    check_float("sinks", sinks.dtype)
    heads = scores[-3] if len(scores) > 2 else 1
    if tuple(sinks.shape) != (heads,):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; it must be ({heads},), one logit for each head"
        )


def attention_operands(masks: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """`mask_operands`, and `sinks` in a shape that broadcasts to the scores."""
    operands = mask_operands(masks, rank, rank - 1)
    if "sinks" in masks:
        operands["sinks"] = masks["sinks"].reshape((*(1,) * (rank - 3), *masks["sinks"].shape, 1, 1)[-rank:])
    return operands


def check_attention(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    masks: Infos,
    causal: Any,
    window: Any,
    scale: Any,
    dropout_p: Any,
    shared_axes: Any,
    training: Any,
    shard: Any,
    softcap: Any = None,
    return_lse: Any = False,
) -> AttentionOptions:
    """`masks` has `sinks` too, if that is given."""
    scores = _check_inputs(q, k, v)
    key_axis = len(scores) - 1
    where_shape = check_masks("the scores", scores, key_axis, masks)
    if "sinks" in masks:
        _check_sinks(masks["sinks"], scores)
    if softcap is not None:
        # A larger cap changes no logit that the type can tell apart, but `scale / softcap` would underflow.
        softcap = min(check_positive("softcap", softcap), 2.0**500 if q.dtype == "float64" else 2.0**60)
    with_lse = check_flag("return_lse", return_lse)
    p = check_live_probability("dropout_p", dropout_p, training)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else check_positive("scale", scale)
    box = check_mask_box(scores, shared_axes, shard)
    whole, query_start = (scores, 0) if shard is None else (shard.shape, shard.start[-2])
    if whole[-1] != scores[-1] and not with_lse:
        raise NotImplementedError(
            f"shard cuts the keys, {scores[-1]} of {whole[-1]}; pass return_lse=True, and weight the pieces "
            "by the softmax of their lse, or else cut only the batch, the heads or the queries"
        )
    axes = check_shared_axes(shared_axes, len(scores))
    if p > 0.0 and key_axis in axes:
        raise NotImplementedError(
            f"shared_axes is {shared_axes!r}, which shares the mask along the keys; share other axes, "
            "or drop whole queries from the output with dropout(..., shared_axes=-1)"
        )
    band = check_band(causal, window, whole, key_axis)
    if band.low is None and band.high is None:
        query_start = 0
    elif shard is not None:  # the band needs the queries' start, even if they share the mask
        check_shard(shard, scores, tuple(axis for axis in axes if axis < key_axis - 1))
        if whole[-1] != scores[-1]:
            query_start = query_start - shard.start[-1]
    return AttentionOptions(
        scores, scale, band, query_start, p, box, softcap=softcap, where_shape=where_shape, with_lse=with_lse
    )


def check_wanted_gradient(name: str, is_wanted: Any, is_given: bool) -> bool:
    if check_flag(f"return_d{name}", is_wanted) and not is_given:
        raise ValueError(f"return_d{name} is True, but {name} is None; pass the forward call's {name}")
    return bool(is_wanted)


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


def _scores(xp: Namespace, q: Array, k: Array, visible: Array) -> Array:
    return xp.matmul(
        zero_empty_queries(xp, q, visible), xp.swapaxes(zero_unseen_keys(xp, k, visible), -1, -2)
    )


def _with_sinks(xp: Namespace, logits: Array, sinks: Array) -> Array:
    column = xp.broadcast_to(xp.cast(sinks, logits.dtype), (*logits.shape[:-1], 1))
    return xp.concatenate([logits, column], axis=-1)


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
    scores = _scores(xp, q, k, visible)
    if options.softcap is None:
        tanh, logits = None, form_logits(xp, scores, visible, bias, options.scale)
    else:
        tanh = xp.tanh(times(xp, xp.where(visible, scores, 0.0), options.scale / options.softcap))
        logits = form_logits(xp, tanh, visible, bias, options.softcap)
    if sinks is not None:
        logits = _with_sinks(xp, logits, sinks)
    weights = normalize(xp, logits, SoftmaxOptions(q.ndim - 1, 1.0, 1.0))
    return _Softmax(visible, visible if options.p < 1.0 else visible & False, tanh, logits, weights)


def _of_keys(array: Array, masks: dict[str, Array]) -> Array:
    return array[..., :-1] if "sinks" in masks else array


def _tangent_of_logits(xp: Namespace, options: AttentionOptions, softmax: _Softmax, given: Named) -> Array:
    """It may be anything where the weight is 0."""
    pairs = [pair for pair in (("dq", "k"), ("q", "dk")) if set(pair) <= given.keys()]
    terms = [_scores(xp, given[left], given[right], softmax.visible) for left, right in pairs]
    if terms:
        dlogits = times(xp, sum(terms[1:], terms[0]), options.scale)
    else:
        dlogits = xp.zeros_like(_of_keys(softmax.weights, given))
    if softmax.tanh is not None:
        dlogits = dlogits * (1.0 - softmax.tanh * softmax.tanh)
    if "dbias" in given:
        dlogits = dlogits + xp.cast(given["dbias"], dlogits.dtype)
    if "sinks" not in given:
        return dlogits
    return _with_sinks(xp, dlogits, given["dsinks"] if "dsinks" in given else xp.zeros_like(given["sinks"]))


def _log_sum_exp(xp: Namespace, logits: Array) -> Array:
    """Along the last axis. An empty row gives -inf, and no gradient."""
    if logits.shape[-1] == 0:
        return xp.sum(logits, axis=-1) - math.inf
    row_max, _, _, row_sum = exponentiate(xp, logits, SoftmaxOptions(logits.ndim - 1, 1.0, 1.0))
    return (row_max + xp.log(row_sum))[..., 0]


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


_INPUTS = ("q", "k", "v", "bias", "where", "lengths", "starts", "sinks")


class _OverScores(Definition):
    options_type, is_batched, has_products = AttentionOptions, True, True
    products: tuple[int, int]  # how many are like `q @ k.mT`, and how many like `weights @ v`

    def draw(self, options: AttentionOptions) -> DropoutOptions:
        return options.dropout

    def flops(self, options: AttentionOptions, operands: Named) -> int:
        like_scores, like_output = self.products
        widths = like_scores * operands["q"].shape[-1] + like_output * operands["v"].shape[-1]
        return 2 * math.prod(options.scores) * widths

    def batched(self, options: AttentionOptions, size: int) -> AttentionOptions:
        return options._replace(scores=(size, *options.scores), box=options.box.batched())

    def split_axes(self, options: AttentionOptions, rank: int) -> Sequence[int]:
        return range(rank - 2)

    def resized(self, options: AttentionOptions, shape: Shape) -> AttentionOptions:
        scores = (*shape[:-2], *options.scores[-2:])
        return options._replace(scores=scores, box=options.box.resized(scores))


class Attention(_OverScores):
    name, operands, results = "attention", (*_INPUTS, "seed"), ("out", "stats", "lse")
    constant_results, broadcasts, products = ("stats",), ("q", "k", "v"), (1, 1)

    def describe(self, options: AttentionOptions, q: ArrayInfo, v: ArrayInfo, **_: ArrayInfo) -> Results:
        rows, compute = options.scores[:-1], compute_type(q.dtype)
        results = {
            "out": Result((*rows, v.shape[-1]), q.dtype, ordered_as="q"),
            # For backward alone: each row's maximum and sum, with its sink. The sum is 0 if it sees no key.
            # They hold only for logits that are rounded to the very same bits as forward's were.
            "stats": Result((*rows, 2), compute),
        }
        return results | {"lse": Result(rows, compute)} if options.with_lse else results

    def formula(
        self,
        xp: Namespace,
        options: AttentionOptions,
        keep: Array | None,
        q: Array,
        k: Array,
        v: Array,
        **masks: Array,
    ) -> Named:
        softmax = _softmax(xp, options, q, k, **masks)
        dropped = apply_mask(xp, _of_keys(softmax.weights, masks), keep, options.p)
        out = xp.matmul(dropped, zero_unseen_keys(xp, v, softmax.for_values))
        # Backward may yet get the kernel, whose logits round otherwise.
        stat = xp.full_like(xp.sum(xp.detach(out), axis=-1, keepdims=True), NO_STATS)
        results = {
            "out": xp.cast(zero_empty_queries(xp, out, softmax.for_values), v.dtype),
            "stats": xp.concatenate([stat, stat], axis=-1),
        }
        return results | {"lse": _log_sum_exp(xp, softmax.logits)} if options.with_lse else results

    def aligned(self, options: AttentionOptions, operands: Named) -> Named:
        rank = len(options.scores)
        operands = attention_operands(operands, rank)
        if "bias" in operands and (missing := rank - len(operands["bias"].shape)):
            operands["bias"] = operands["bias"].reshape((*(1,) * missing, *operands["bias"].shape))
        return operands

    def saves(self, options: AttentionOptions, needs: Needs) -> Saves:
        return options, (*self.operands, "out", "stats")

    def gradient(self, options: AttentionOptions, needs: Needs) -> Gradient:
        incoming = ("dy", "dstats", "dlse") if options.with_lse else ("dy",)
        options = options._replace(with_lse=False, with_dbias="bias" in needs, with_dsinks="sinks" in needs)
        found = {name: f"d{name}" for name in ("q", "k", "v", "bias", "sinks")}
        return Gradient(ATTENTION_BACKWARD, options, incoming, found)

    def backward(
        self, xp: Namespace, options: AttentionOptions, needs: Needs, saved: Named, grads: Named
    ) -> Named | None:
        if "out" not in grads:  # only `lse` was used
            grads = grads | {"out": xp.zeros_like(saved["out"])}
        return super().backward(xp, options, needs, saved, grads)

    def tangent(self, xp: Namespace, options: AttentionOptions, known: Named, tangents: Named) -> Named:
        operands = {name: array for name, array in known.items() if name not in self.results}
        return xp.run(
            ATTENTION_TANGENT, options, **operands, **{f"d{name}": t for name, t in tangents.items()}
        )


class AttentionTangent(_OverScores):
    """Forward mode. It is one operator, so that no compiler unrolls its blocks, and no tape keeps them."""

    name, operands = "attention_tangent", (*_INPUTS, "dq", "dk", "dv", "dbias", "dsinks", "seed")
    results, products, is_by_blocks = ("out", "lse"), (3, 2), True

    def describe(self, options: AttentionOptions, **operands: ArrayInfo) -> Results:
        results = ATTENTION.describe(options, **operands)
        return {name: results[name] for name in self.results if name in results}

    def formula(
        self, xp: Namespace, options: AttentionOptions, keep: Array | None, **operands: Array
    ) -> Named:
        q, k, v = operands["q"], operands["k"], operands["v"]
        masks = {name: operands[name] for name in _INPUTS[3:] if name in operands}
        softmax = _softmax(xp, options, q, k, **masks)
        dlogits = _tangent_of_logits(xp, options, softmax, operands)
        dweights = SOFTMAX_BACKWARD.formula(
            xp, SoftmaxOptions(q.ndim - 1, 1.0, 1.0), dlogits, softmax.weights
        )

        def product(weights: Array, values: Array) -> Array:
            dropped = apply_mask(xp, _of_keys(weights, masks), keep, options.p)
            return xp.matmul(dropped, zero_unseen_keys(xp, values, softmax.for_values))

        out = product(dweights["out"], v)
        if "dv" in operands:
            out = out + product(softmax.weights, operands["dv"])
        results = {"out": xp.cast(zero_empty_queries(xp, out, softmax.for_values), v.dtype)}
        if options.with_lse:
            results["lse"] = xp.sum(softmax.weights * xp.where(softmax.weights != 0.0, dlogits, 0.0), axis=-1)
        return results


class AttentionBackward(_OverScores):
    """`out` and `stats` only spare the kernel some work: the formula makes them again from the inputs."""

    name, operands = "attention_backward", (*_INPUTS, "out", "stats", "dy", "dlse", "seed")
    results, packed, products = ("dq", "dk", "dv", "dbias", "dsinks"), ("stats", "dlse"), (3, 2)

    def describe(self, options: AttentionOptions, **operands: ArrayInfo) -> Results:
        names = ("q", "k", "v", "bias") if options.with_dbias else ("q", "k", "v")
        results = {
            f"d{name}": Result(operands[name].shape, operands[name].dtype, like=name) for name in names
        }
        if options.with_dsinks:  # each row's share, for the front end to sum
            results["dsinks"] = Result((*options.scores[:-1], 1), compute_type(operands["q"].dtype))
        return results

    def formula(
        self, xp: Namespace, options: AttentionOptions, keep: Array | None, **operands: Array
    ) -> Named:
        """`bias` has the rank of the scores."""
        q, k, v, dy, dlse = operands["q"], operands["k"], operands["v"], operands["dy"], operands.get("dlse")
        masks = {name: operands[name] for name in _INPUTS[3:] if name in operands}
        options = options._replace(with_lse=dlse is not None)
        visible, for_values, tanh, _, weights = _softmax(xp, options, q, k, **masks)
        queries, dy = zero_empty_queries(xp, q, visible), zero_empty_queries(xp, dy, for_values)
        dweights = apply_mask(
            xp, xp.matmul(dy, xp.swapaxes(zero_unseen_keys(xp, v, for_values), -1, -2)), keep, options.p
        )
        if "sinks" in masks:
            dweights = xp.concatenate([dweights, xp.zeros_like(weights[..., -1:])], axis=-1)
        dall = SOFTMAX_BACKWARD.formula(xp, SoftmaxOptions(q.ndim - 1, 1.0, 1.0), dweights, weights)["out"]
        if dlse is not None:
            dall = dall + weights * xp.where(weights != 0.0, dlse.reshape((*weights.shape[:-1], 1)), 0.0)
        dlogits = _of_keys(dall, masks)
        dscores = dlogits if tanh is None else dlogits * (1.0 - tanh * tanh)
        dq = zero_empty_queries(xp, xp.matmul(dscores, zero_unseen_keys(xp, k, visible)), visible)
        dk = times(xp, xp.matmul(xp.swapaxes(dscores, -1, -2), queries), options.scale)
        dv = xp.matmul(xp.swapaxes(apply_mask(xp, _of_keys(weights, masks), keep, options.p), -1, -2), dy)
        gradients = {
            "dq": _summed_to(xp, times(xp, dq, options.scale), q),
            "dk": _for_each_group(xp, dk, k, visible),
            "dv": _for_each_group(xp, dv, v, visible),
        }
        if options.with_dbias:
            gradients["dbias"] = _summed_to(xp, dlogits, masks["bias"])
        return gradients | {"dsinks": dall[..., -1:]} if options.with_dsinks else gradients


ATTENTION, ATTENTION_TANGENT, ATTENTION_BACKWARD = Attention(), AttentionTangent(), AttentionBackward()
