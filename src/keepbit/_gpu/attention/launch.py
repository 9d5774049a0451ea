"""Attention from softmax's and dropout's kernels and PyTorch's matrix products, a block at a time.

A block holds whole rows of the scores, so backward works it out again from the inputs alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepbit._contract.arrays import type_name
from keepbit._contract.attention import ATTENTION_BACKWARD, AttentionOptions
from keepbit._contract.bitmask import packed_size
from keepbit._contract.dropout import DropoutOptions, MaskOptions
from keepbit._contract.scalars import fitted_factor
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._gpu.attention.plan import Block, Box, plan_blocks
from keepbit._gpu.dropout.launch import apply_mask, dropout
from keepbit._gpu.floats import compute_type
from keepbit._gpu.softmax.launch import softmax, softmax_backward


class _Call(NamedTuple):
    options: AttentionOptions
    q: Tensor
    k: Tensor
    v: Tensor
    seed: int | Tensor
    where: Tensor | None = None
    lengths: Tensor | None = None
    bias: Tensor | None = None

    @property
    def compute_type(self) -> torch.dtype:
        return compute_type(self.q.dtype)

    def blocks(self) -> Iterator[Block]:
        if self.options.p < 1.0:
            groups = self.k.shape[-3] if self.k.ndim > 2 else 1
            yield from plan_blocks(self.options, groups, self.k.shape[-1] + self.v.shape[-1])


@contextlib.contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _product(left: Tensor, right: Tensor) -> Tensor:
    # TF32 keeps 10 bits. Its switch is shared by all threads, so it is stepped round, not turned off.
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right


def _part(tensor: Tensor, box: Box) -> Tensor:
    """The view of `box` in a tensor that broadcasts to the whole."""
    tensor = tensor[(None,) * (len(box) - tensor.ndim)]
    return tensor[
        tuple(slice(None) if size == 1 else cut for size, cut in zip(tensor.shape, box, strict=True))
    ]


class _Weights:
    """One block's weights. The heads of a group are stacked as more queries: `(..., G, rows, keys)`."""

    def __init__(self, call: _Call, block: Block) -> None:
        self.call, self.block = call, block
        self.q = self.by_group(call.q)
        self.k, v = (_part(tensor, block.of_keys).to(call.compute_type) for tensor in (call.k, call.v))
        scores = self.by_head(_product(self.q, self.k.mT))
        weights = torch.empty_like(scores)
        where, lengths, bias = (
            None if tensor is None else _part(tensor, block.of_scores)
            for tensor in (call.where, call.lengths, call.bias)
        )
        options = SoftmaxOptions(scores.ndim - 1, call.options.scale, 1.0, block.band)
        softmax(
            options,
            x=scores,
            where=where,
            lengths=lengths,
            bias=bias,
            out=weights,
            first_column=block.keys.start,
        )
        self.undropped = weights.view(*block.grouped_shape, -1)

        # A weight of 0 does not cancel a NaN, so queries and keys that take no part are set to 0 themselves.
        self.sees, self.seen = self.undropped.any(-1)[..., None], self.undropped.any(-2)[..., None]
        self.v = v.where(self.seen, 0)

        self.dropped, self.bits = self.undropped, None
        if call.options.p > 0.0:
            self.bits = weights.new_empty(packed_size(block.mask.shape), dtype=torch.uint8)
            dropout(
                DropoutOptions(block.mask, call.options.p),
                x=weights,
                seed=call.seed,
                out=scores,
                bits=self.bits,
            )
            self.dropped = scores.view_as(self.undropped)

    def by_group(self, tensor: Tensor) -> Tensor:
        """The block's rows of a tensor of `(..., H, Q, size)`, in the compute type."""
        rows = _part(tensor, self.block.of_queries).to(self.call.compute_type)
        size = tensor.shape[-1]
        return rows.expand(*self.block.shape[:-1], size).reshape(*self.block.grouped_shape, size)

    def by_head(self, tensor: Tensor) -> Tensor:
        return tensor.view(*self.block.shape[:-1], tensor.shape[-1])

    def output(self) -> Tensor:
        return self.by_head(_product(self.dropped, self.v).where(self.sees, 0))

    def gradients(self, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The block's share of `(dq, dk, dv, dbias)`, before any sum over broadcast axes."""
        options = self.call.options
        dy = self.by_group(dy).where(self.sees, 0)
        dweights = self.by_head(_product(dy, self.v.mT))
        if self.bits is not None:
            apply_mask(
                MaskOptions(self.block.mask.shape, options.p), x=dweights, bits=self.bits, out=dweights
            )
        dbias = torch.empty_like(dweights)
        along_keys = SoftmaxOptions(dbias.ndim - 1, 1.0, 1.0)
        softmax_backward(along_keys, dy=dweights, y=self.by_head(self.undropped), out=dbias)
        dlogits, scale = dbias.view_as(self.undropped), fitted_factor(options.scale, type_name(dbias))
        dq = _product(dlogits, self.k.where(self.seen, 0)).where(self.sees, 0) * scale
        dk = _product(dlogits.mT, self.q.where(self.sees, 0)).where(self.seen, 0) * scale
        dv = _product(self.dropped.mT, dy).where(self.seen, 0)
        return self.by_head(dq), dk, dv, dbias


def attention(options: AttentionOptions, *, out: Tensor, stats: Tensor, **operands: Any) -> None:
    call = _Call(options, **operands)
    with _plain_arithmetic(out.device):
        stats.zero_()  # backward needs none, but the same call must give the same bits
        out.zero_()  # queries that the band wholly hides are in no block
        for block in call.blocks():
            _part(out, block.of_queries).copy_(_Weights(call, block).output())


def _add_block(call: _Call, block: Block, dy: Tensor, totals: list[Tensor]) -> None:
    boxes = (block.of_queries, block.of_keys, block.of_keys, block.of_scores)
    for total, box, share in zip(totals, boxes, _Weights(call, block).gradients(dy), strict=False):
        part = _part(total, box)
        part.add_(share.sum_to_size(part.shape))


def attention_backward(
    options: AttentionOptions, *, out: Tensor, stats: Tensor, dy: Tensor, **arrays: Any
) -> None:
    wanted = [arrays.pop(name) for name in ATTENTION_BACKWARD.results if name in arrays]
    call = _Call(options, **arrays)
    with _plain_arithmetic(out.device):
        # Blocks add up in the compute type, in a fixed order. A gradient of that type is its own total.
        totals = [gradient.zero_().to(call.compute_type) for gradient in wanted]
        for block in call.blocks():
            _add_block(call, block, dy, totals)
        for gradient, total in zip(wanted, totals, strict=True):
            gradient.copy_(total)
