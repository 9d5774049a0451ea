"""Attention by the formulas, a block at a time.

A block holds whole rows of the scores, so backward works it out again from the inputs alone.
"""

import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import DropoutOptions
from keepbit._contract.masks import BOUNDS
from keepbit._contract.scalars import MAX_ELEMENTS
from keepbit._formulas.blocks import OF_KEYS, OF_QUERIES, OF_ROWS, Block, Box, plan_blocks
from keepbit._operators.attention import ATTENTION, ATTENTION_BACKWARD, ATTENTION_TANGENT, AttentionOptions
from keepbit._operators.definition import Definition
from keepbit.torch._runtime.masks import bool_mask
from keepbit.torch._runtime.namespace import XP


def _cuts(shape: Shape, box: Box) -> Box:
    """`box` in an array that broadcasts to the whole, and may lack its first axes."""
    own = box[len(box) - len(shape) :]
    return tuple(slice(0, 1) if size == 1 else cut for size, cut in zip(shape, own, strict=True))


def _part(name: str, tensor: Tensor, block: Block) -> Tensor:
    box = block.of_queries if name in OF_QUERIES else block.of_keys if name in OF_KEYS else block.of_scores
    box = box[:-1] if name in OF_ROWS else box
    tensor = tensor[(None,) * (len(box) - tensor.ndim)]
    return tensor[_cuts(tensor.shape, box)]


def _unpacked_part(bits: Tensor, shape: Shape, block: Block) -> Tensor:
    index = bits.new_zeros((), dtype=torch.int64)
    for size, cut in zip(shape, _cuts(shape, block.of_scores), strict=True):
        index = index[..., None] * size + torch.arange(cut.start, cut.stop, device=bits.device)
    return (bits[index >> 3] >> (index & 7)) & 1 != 0


def _counted_from(first_key: int, bounds: Tensor) -> Tensor:
    signed = bounds.to(torch.int64)
    return signed.where(signed >= 0, 0 if bounds.dtype.is_signed else MAX_ELEMENTS) - first_key


def _operands(options: AttentionOptions, block: Block, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The block's own. Floats are in the compute type, so that its gradients are too."""
    parts = {}
    for name, tensor in arrays.items():
        if name == "where" and options.where_shape is not None:
            parts[name] = _unpacked_part(tensor, options.where_shape, block)
        elif name in BOUNDS:
            parts[name] = _counted_from(block.keys.start, _part(name, tensor, block))
        else:
            dtype = torch.bool if name == "where" else XP.compute_type(arrays["q"])
            parts[name] = _part(name, tensor, block).to(dtype)
    return parts


def _results_by_block(
    definition: Definition, options: AttentionOptions, seed: int | Tensor, arrays: Mapping[str, Tensor]
) -> Iterator[tuple[Block, dict[str, Tensor]]]:
    k, v = arrays["k"], arrays["v"]
    for block in plan_blocks(options, k.shape[-3] if k.ndim > 2 else 1, k.shape[-1] + v.shape[-1]):
        own = options._replace(scores=block.shape, band=block.band, query_start=0, where_shape=None)
        keep = bool_mask(DropoutOptions(block.mask, options.p), k, seed)
        yield block, definition.formula(XP, own, keep, **_operands(options, block, arrays))


def _fill_rows(
    definition: Definition, options: AttentionOptions, seed: int | Tensor, **arrays: Tensor
) -> None:
    wanted = {name: arrays.pop(name) for name in definition.results if name in arrays}
    for block, results in _results_by_block(definition, options, seed, arrays):
        for name, result in wanted.items():
            _part(name, result, block).copy_(results[name])


def attention(options: AttentionOptions, *, seed: int | Tensor, stats: Tensor, **arrays: Tensor) -> None:
    stats.zero_()  # backward needs none, but the same call must give the same bits
    _fill_rows(ATTENTION, options, seed, **arrays)


attention_tangent = functools.partial(_fill_rows, ATTENTION_TANGENT)


def attention_backward(
    options: AttentionOptions, *, seed: int | Tensor, out: Tensor, stats: Tensor, **arrays: Tensor
) -> None:
    wanted = {name: arrays.pop(name) for name in ATTENTION_BACKWARD.results if name in arrays}
    if "dlse" in arrays:  # `vmap` pads it to the rank of `q`
        arrays["dlse"] = arrays["dlse"].reshape(options.scores[:-1])
    # Blocks add up in the compute type, in a fixed order. A gradient of that type is its own total.
    totals = {name: gradient.zero_().to(XP.compute_type(out)) for name, gradient in wanted.items()}
    for block, shares in _results_by_block(ATTENTION_BACKWARD, options, seed, arrays):
        for name, total in totals.items():
            _part(name, total, block).add_(shares[name])
    for name, gradient in wanted.items():
        gradient.copy_(totals[name])
