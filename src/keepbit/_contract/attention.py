"""Attention's checks and kernels."""

from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, compute_type
from keepbit._contract.dropout import DropoutOptions, MaskBox, check_mask_box, check_shared_axes
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.scalars import check_flag, check_positive, check_probability
from keepbit._contract.shard import check_shard
from keepbit._contract.softmax import Band, check_band, check_masks


class AttentionOptions(NamedTuple):
    scores: Shape  # (..., H, Q, K), with the batch axes broadcast
    scale: float
    band: Band  # in the whole's positions
    query_start: Any  # the first query's position in the whole
    p: float  # 0 in eval
    box: MaskBox
    seed_is_given: bool = False
    with_dbias: bool = False  # for backward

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


def check_attention(
    q: ArrayInfo,
    k: ArrayInfo,
    v: ArrayInfo,
    where: ArrayInfo | None,
    lengths: ArrayInfo | None,
    bias: ArrayInfo | None,
    causal: Any,
    window: Any,
    scale: Any,
    dropout_p: Any,
    shared_axes: Any,
    training: Any,
    shard: Any,
) -> AttentionOptions:
    scores = _check_inputs(q, k, v)
    key_axis = len(scores) - 1
    check_masks("the scores", scores, key_axis, where, lengths, bias)
    p = check_probability("dropout_p", dropout_p)
    if not check_flag("training", training):
        p = 0.0
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else check_positive("scale", scale)
    box = check_mask_box(scores, shared_axes, shard)
    whole, query_start = (scores, 0) if shard is None else (shard.shape, shard.start[-2])
    if whole[-1] != scores[-1]:
        raise NotImplementedError(
            f"shard cuts the keys, {scores[-1]} of {whole[-1]}; cut the batch, the heads or the queries"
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
        check_shard(shard, scores, tuple(axis for axis in axes if axis != key_axis - 1))
    return AttentionOptions(scores, scale, band, query_start, p, box)


def check_bias_gradient(return_dbias: Any, has_bias: bool) -> bool:
    if check_flag("return_dbias", return_dbias) and not has_bias:
        raise ValueError("return_dbias is True, but bias is None; pass the forward call's bias")
    return bool(return_dbias)


def _describe(options: AttentionOptions, q: ArrayInfo, v: ArrayInfo, **_: ArrayInfo) -> dict[str, Result]:
    rows = options.scores[:-1]
    return {
        "out": Result((*rows, v.shape[-1]), q.dtype, ordered_as="q"),
        "stats": Result((*rows, 2), compute_type(q.dtype)),  # each row's maximum and sum, for backward alone
    }


def _describe_gradients(options: AttentionOptions, **operands: ArrayInfo) -> dict[str, Result]:
    names = ("q", "k", "v", "bias") if options.with_dbias else ("q", "k", "v")
    return {f"d{name}": Result(operands[name].shape, operands[name].dtype, like=name) for name in names}


_INPUTS = ("q", "k", "v", "bias", "where", "lengths")
ATTENTION = Kernel("attention", "attention", (*_INPUTS, "seed"), ("out", "stats"), _describe)
ATTENTION_BACKWARD = Kernel(
    "attention",
    "attention_backward",
    (*_INPUTS, "out", "stats", "dy", "seed"),
    ("dq", "dk", "dv", "dbias"),
    _describe_gradients,
    packed=("stats",),
)
