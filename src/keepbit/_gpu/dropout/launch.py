"""Dropout's launches."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._contract.bitmask import packed_size
from keepbit._contract.dropout import DropoutOptions, MaskBox, MaskOptions, keep_scale
from keepbit._gpu.dropout.kernels import Data, Operand, apply_mask_kernel, dropout_kernel, keep_mask_kernel
from keepbit._gpu.dropout.plan import ElementPlan, plan_elements, plan_runs
from keepbit._gpu.floats import kernel_compute_type
from keepbit._gpu.launch import Launch, index_type
from keepbit._gpu.philox import stream_arguments
from keepbit._gpu.walks import Walk, is_wide

# Triton's 4 warps are 128 threads, so each thread draws one word of 32 elements.
BLOCK = 4096
# For blocks in which each element needs an address of its own, which takes registers.
GATHER_BLOCK = 1024


def _plan(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor, mask_shape: Shape
) -> tuple[ElementPlan, dict[str, Any]]:
    """The plan, and the arguments that say where the data lies."""
    tensors = {"out": out, "x": x, "bias": bias, "residual": residual}
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    strides = tuple(tensor.expand(out.shape).stride() for tensor in given.values())
    plan = plan_elements(tuple(out.shape), strides, tuple(mask_shape))
    walks = dict(zip(given, plan.walks, strict=True))
    return plan, {
        "data": Data(**{name: Operand(tensor, walks.get(name)) for name, tensor in tensors.items()}),
        "count": out.numel(),
        "INDEX": index_type(plan.wide),
        "COMPUTE": kernel_compute_type(out.dtype),
    }


def _runs(shape: Shape, box: MaskBox) -> Walk | None:
    return plan_runs(tuple(shape), tuple(box.shape), tuple(box.whole), aligned=box.first_index() % 32 == 0)


def keep_mask(options: DropoutOptions, *, bits: Tensor) -> Iterator[Launch]:
    box, p = options.box, options.p
    count = math.prod(box.shape)
    if count == 0:
        return
    yield Launch(
        keep_mask_kernel,
        triton.cdiv(count, BLOCK),
        bits=bits,
        count=count,
        runs=_runs(box.shape, box),
        **stream_arguments(box, p),
        BLOCK=BLOCK,
        INDEX=index_type(is_wide(count)),
    )


def _apply(plan: ElementPlan, placed: dict[str, Any], bits: Tensor, p: float) -> Launch:
    block = BLOCK if not any((*plan.walks, plan.mask)) else GATHER_BLOCK
    return Launch(
        apply_mask_kernel,
        triton.cdiv(placed["count"], block),
        **placed,
        bits=Operand(bits, plan.mask),
        allowed=0xFF if p < 1.0 else 0,  # p=1 drops even what the mask keeps
        scale=keep_scale(p),
        BLOCK=block,
    )


def apply_mask(options: MaskOptions, *, x: Tensor, bits: Tensor, out: Tensor) -> Iterator[Launch]:
    if out.numel() > 0:
        yield _apply(*_plan(x, None, None, out, options.mask_shape), bits, options.p)


def dropout(
    options: DropoutOptions,
    *,
    x: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor,
    bits: Tensor | None = None,
) -> Iterator[Launch]:
    box, p = options.box, options.p
    if out.numel() == 0:
        if bits is not None:  # a mask that is shared along the empty axis still has bits
            yield from keep_mask(options, bits=bits)
        return
    plan, placed = _plan(x, bias, residual, out, box.shape)
    if not plan.in_logical_order:
        # Neighbours in memory lie in different words of the stream, so the words are drawn first, once each.
        if bits is None:
            bits = out.new_empty(packed_size(box.shape), dtype=torch.uint8)
        yield from keep_mask(options, bits=bits)
        yield _apply(plan, placed, bits, p)
        return
    mask_count = math.prod(box.shape)
    shared = mask_count < out.numel()
    yield Launch(
        dropout_kernel,
        triton.cdiv(out.numel(), BLOCK),
        **placed,
        runs=_runs(out.shape, box),
        bits=None if shared else bits,
        shared_bits=bits if shared else None,
        mask_count=mask_count,
        mask_runs=_runs(box.shape, box) if shared else None,
        **stream_arguments(box, p),
        scale=keep_scale(p),
        BLOCK=BLOCK,
    )
