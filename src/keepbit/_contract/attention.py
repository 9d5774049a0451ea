"""Attention's checks and kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from keepbit._contract.arrays import ArrayInfo, Shape, check_float, compute_type
from keepbit._contract.dropout import DropoutOptions, MaskBox, check_mask_box, check_shared_axes
from keepbit._contract.kernel import Kernel, Result
from keepbit._contract.masks import Band, Infos, check_band, check_masks, mask_operands
from keepbit._contract.scalars import check_flag, check_positive, check_probability
from keepbit._contract.shard import check_shard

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


def check_packing(name: str, offsets: list[int], tokens: int) -> None:
    """Of sequences that lie end to end."""
    if offsets[0] != 0 or offsets[-1] > tokens or offsets != sorted(offsets):
        raise ValueError(
            f"{name} is {offsets}; it must start at 0, never fall, and end within the {tokens} tokens"
        )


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
    p = check_probability("dropout_p", dropout_p)
    if not check_flag("training", training):
        p = 0.0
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


def _describe(options: AttentionOptions, q: ArrayInfo, v: ArrayInfo, **_: ArrayInfo) -> dict[str, Result]:
    rows, compute = options.scores[:-1], compute_type(q.dtype)
    results = {
        "out": Result((*rows, v.shape[-1]), q.dtype, ordered_as="q"),
        # For backward alone: each row's maximum and sum, with its sink. The sum is 0 if it sees no key.
        # They hold only for logits that are rounded to the very same bits as forward's were.
        "stats": Result((*rows, 2), compute),
    }
    return results | {"lse": Result(rows, compute)} if options.with_lse else results


def _describe_gradients(options: AttentionOptions, **operands: ArrayInfo) -> dict[str, Result]:
    names = ("q", "k", "v", "bias") if options.with_dbias else ("q", "k", "v")
    results = {f"d{name}": Result(operands[name].shape, operands[name].dtype, like=name) for name in names}
    if options.with_dsinks:  # each row's share, for the front end to sum
        results["dsinks"] = Result((*options.scores[:-1], 1), compute_type(operands["q"].dtype))
    return results


_INPUTS = ("q", "k", "v", "bias", "where", "lengths", "starts", "sinks")
ATTENTION = Kernel("attention", "attention", (*_INPUTS, "seed"), ("out", "stats", "lse"), _describe)
ATTENTION_BACKWARD = Kernel(
    "attention",
    "attention_backward",
    (*_INPUTS, "out", "stats", "dy", "dlse", "seed"),
    ("dq", "dk", "dv", "dbias", "dsinks"),
    _describe_gradients,
    packed=("stats", "dlse"),
)
