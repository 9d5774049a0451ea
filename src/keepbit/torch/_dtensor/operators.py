"""The frame of each operator, and its call on one rank's pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from keepbit._contract.arrays import ArrayInfo, broadcasts_to
from keepbit._contract.bitmask import BitMask
from keepbit._contract.dropout import DropoutOptions, MaskBox
from keepbit._contract.masks import Band
from keepbit._operators.attention import ATTENTION, AttentionOptions
from keepbit._operators.dropout import check_keep, check_packed_keep
from keepbit._operators.linear import DROPOUT_LINEAR, LinearOptions
from keepbit._operators.softmax import SOFTMAX, SoftmaxOptions
from keepbit.torch._dtensor.cuts import Operand
from keepbit.torch._dtensor.split import Split
from keepbit.torch._runtime.namespace import XP


def _trailing(rank: int, **tensors: Any) -> list[Operand]:
    """Operands that broadcast to the frame's first `rank` axes."""
    return [
        Operand(name, tensor, () if tensor is None else tuple(range(rank - tensor.ndim, rank)))
        for name, tensor in tensors.items()
    ]


def _local_draw(split: Split, draw: DropoutOptions, seed: Any, like: Tensor) -> tuple[DropoutOptions, Any]:
    if draw.p > 0.0 and not draw.seed_is_given:
        seed = split.common_seed(like.device)
    return draw._replace(box=split.local_box(draw.box)), seed


def dropout(drop: Callable[..., Any], draw: DropoutOptions, seed: Any, input: Tensor, **addends: Any) -> Any:
    """`drop` takes these same arguments for a piece, and gives its result, or that and its `BitMask`."""
    operands = _trailing(input.ndim, input=input, **addends)
    split = Split(tuple(input.shape), operands, {})
    pieces = {operand.name: split.local(operand) for operand in operands}
    draw, seed = _local_draw(split, draw, seed, input)
    result = drop(draw, seed, **pieces)
    if isinstance(result, tuple):
        result[1]._box = draw.box.whole, draw.box.start
        return split.join(result[0], operands[0].axes, input), result[1]
    return split.join(result, operands[0].axes, input)


def check_in_place(input: Any) -> None:
    if any(placement.is_partial() for placement in input.placements):
        raise ValueError(
            f"input has the placements {input.placements}, and a Partial must be reduced before dropout, "
            "which cannot be done in place; pass inplace=False"
        )


def _covers(keep: BitMask, piece: Tensor) -> bool:
    return len(keep.shape) == piece.ndim and broadcasts_to(keep.shape, piece.shape)


def _check_own_mask(split: Split, drawn: MaskBox, input: Any) -> None:
    """A piece's shape does not say where it lay, and a size of 1 would read as a shared axis."""
    check_keep(ArrayInfo(drawn.whole, "bool"), tuple(input.shape))
    needed = split.local_box(drawn._replace(shape=drawn.whole))
    if drawn.shape != drawn.whole and (needed.shape != drawn.shape or needed.start != drawn.start):
        raise ValueError(
            f"keep was drawn for the piece of shape {drawn.shape} at {drawn.start}, but input's placements "
            f"{input.placements} need that of shape {needed.shape} at {needed.start}; split input as the "
            "forward call's was, or pass the whole's mask from keep_mask"
        )


def apply_mask(apply: Callable[..., Tensor], input: Tensor, keep: Any, p: float) -> Tensor:
    """`keep` is the whole's mask, or the piece's own, which holds only under the placements of its draw."""
    data, mask = _trailing(input.ndim, input=input, keep=keep if isinstance(keep, Tensor) else None)
    split = Split(tuple(input.shape), [data, mask], {})
    piece = split.local(data)
    if isinstance(keep, BitMask) and keep._box is not None:
        _check_own_mask(split, MaskBox(keep.shape, *keep._box), input)
    if isinstance(keep, BitMask) and not _covers(keep, piece):
        check_packed_keep(keep, tuple(input.shape))
        mask = Operand("keep", torch.as_tensor(keep.to_bool(), device=input.device), data.axes)
    keep = keep if mask.tensor is None else split.local(mask)
    return split.join(apply(piece, keep, p), data.axes, input)


def dropout_linear(
    options: LinearOptions, input: Tensor, weight: Tensor, bias: Tensor | None, seed: Any
) -> Tensor:
    inner, outer = input.ndim - 1, input.ndim
    operands = [
        *_trailing(input.ndim, input=input),
        Operand("weight", weight, (outer, inner)),
        *_trailing(outer + 1, bias=bias),
    ]
    split = Split((*input.shape, weight.shape[0]), operands, {})
    x, local_weight, local_bias = [split.local(operand) for operand in operands]
    if local_bias is not None and not split.is_first_along(inner):
        # The ranks that share a row are summed, so one adds the bias. The rest keep it in their graphs.
        local_bias = local_bias.where(local_bias.new_zeros((), dtype=torch.bool), 0)
    draw, seed = _local_draw(split, options.dropout, seed, input)
    pieces = {"x": x, "weight": local_weight, "bias": local_bias}
    y = XP.run(DROPOUT_LINEAR, options._replace(dropout=draw), seed=seed, **pieces)["y"]
    saved = [input if weight.requires_grad else None, weight if input.requires_grad else None]
    return split.join(y, (*range(inner), outer), None, saved)


def masked_softmax(options: SoftmaxOptions, x: Tensor, **masks: Any) -> Tensor:
    operands = _trailing(x.ndim, x=x, **masks)
    split = Split(tuple(x.shape), operands, {options.axis: f"the softmax's own axis, {options.axis}"})
    band = Band(*[None if side is None else side + split.start[-2] for side in options.band])
    pieces = {operand.name: split.local(operand) for operand in operands}
    y = XP.run(SOFTMAX, options._replace(band=band), **pieces)["out"]
    return split.join(y, operands[0].axes, x, saves_result=True)


def _grouped_like_heads(split: Split, operand: Operand, axis: int) -> Operand:
    """`k` or `v`, with a head for each of `q`'s if a cut would run through a group."""
    tensor, heads = operand.tensor, split.frame[axis]
    groups = tensor.shape[axis]
    if groups in (1, heads) or split.cuts_between_groups(axis, groups):
        return operand
    if isinstance(tensor, DTensor) and Shard(axis) in tensor.placements:
        raise ValueError(
            f"{operand.name} has its {groups} heads split by {tensor.placements}, so that a rank lacks "
            f"some that its part of q's {heads} needs; replicate k and v, or split them evenly"
        )
    repeated = tensor.unsqueeze(axis + 1).expand(*tensor.shape[:-2], heads // groups, *tensor.shape[-2:])
    return operand._replace(tensor=repeated.flatten(axis, axis + 1))


def attention(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, seed: Any, **masks: Any) -> Any:
    rank = q.ndim
    leading, (queries, keys, width, value_width) = tuple(range(rank - 2)), range(rank - 2, rank + 2)
    operands = [
        Operand("q", q, (*leading, queries, width)),
        Operand("k", k, (*leading, keys, width)),
        Operand("v", v, (*leading, keys, value_width)),
        *_trailing(rank, **masks),
    ]
    whole = {keys: "the keys", width: "the last axis", value_width: "the last axis"}
    split = Split((*options.scores, q.shape[-1], v.shape[-1]), operands, whole)
    if leading:
        operands[1:3] = [_grouped_like_heads(split, operand, leading[-1]) for operand in operands[1:3]]
    pieces = {operand.name: split.local(operand) for operand in operands}
    draw, seed = _local_draw(split, options.dropout, seed, q)
    options = options._replace(scores=split.shape[:rank], query_start=split.start[queries], box=draw.box)
    results = XP.run(ATTENTION, options, seed=seed, **pieces)
    saved = (q, k, v, *masks.values())
    out = split.join(results["out"], (*leading, queries, value_width), q, saved, saves_result=True)
    return (out, split.join(results["lse"], (*leading, queries), None, saved)) if options.with_lse else out
