"""Dropout's kernels. A program takes `BLOCK` elements in a row, in the order in which `out` lies."""

from typing import NamedTuple

import triton
import triton.language as tl

from keepbit._gpu.bits import draw_bytes, load_bytes, store_bytes, unpack
from keepbit._gpu.floats import already_rounded, load_float, store_float, widen
from keepbit._gpu.launch import program_index
from keepbit._gpu.philox import STREAM_PARAMETERS, Stream, open_stream
from keepbit._gpu.walks import Walk, offset_of

# Triton would compile another kernel whenever one of these is 1 or a multiple of 16.
_EACH_CALL = ["first_program", "count"]
_EACH_DRAW = [*_EACH_CALL, *STREAM_PARAMETERS]


class Operand(NamedTuple):
    # None for an absent operand: Triton 3.6 cannot compare a tuple that holds None with None.
    pointer: tl.tensor | None
    walk: Walk | None


class Data(NamedTuple):
    x: Operand
    out: Operand
    bias: Operand
    residual: Operand


@triton.jit
def _places(operand: Operand, first: tl.tensor, lane: tl.tensor) -> tl.tensor:
    if operand.walk is None:
        # In this order a thread's addresses are one register and constants.
        pointers = operand.pointer + first + lane
    else:
        pointers = operand.pointer + offset_of(first + lane, operand.walk)
    return pointers


@triton.jit
def _lanes(BLOCK: tl.constexpr) -> tl.tensor:
    """A row of 8 lanes for each byte of the mask."""
    return 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]


@triton.jit
def _drop_block(
    data: Data,
    find_keep: tl.constexpr,
    mask: tl.tuple,
    scale: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    lane = _lanes(BLOCK)
    in_bounds = None if FULL else lane < (count - first).to(tl.int32)
    # The data is on its way while the mask is made.
    stored = tl.load(_places(data.x, first, lane), mask=in_bounds)
    keep = find_keep(*mask, first, count, BLOCK, FULL)
    values = widen(stored, scale.dtype)
    if data.bias.pointer is not None:
        values += load_float(_places(data.bias, first, lane), in_bounds, scale.dtype)
    values = tl.where(keep, values * scale, 0.0)
    if data.residual.pointer is not None:
        values += load_float(_places(data.residual, first, lane), in_bounds, scale.dtype)
    targets = _places(data.out, first, lane)
    if targets.dtype.element_ty.is_fp16():
        values = already_rounded(values)
    store_float(targets, values, in_bounds)


@triton.jit
def _drop(
    data: Data,
    find_keep: tl.constexpr,
    mask: tl.tuple,
    scale: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the flags that `find_keep(*mask, first, count, BLOCK, FULL)` gives."""
    if count - first >= BLOCK:
        _drop_block(data, find_keep, mask, scale, first, count, BLOCK, FULL=True)
    else:
        _drop_block(data, find_keep, mask, scale, first, count, BLOCK, FULL=False)


@triton.jit
def _draw_keep(
    stream: Stream,
    runs: Walk | None,
    bits: tl.tensor | None,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    packed = draw_bytes(first, count, runs, stream, BLOCK)
    if bits is not None:
        store_bytes(bits, packed, first, count, BLOCK, FULL)
    return unpack(packed)


@triton.jit
def _load_keep(
    bits: Operand,
    allowed: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    if bits.walk is None:
        keep = unpack(load_bytes(bits.pointer, first, count, BLOCK, FULL) & allowed)
    else:
        position = first + _lanes(BLOCK)
        bit = offset_of(position, bits.walk)
        byte = tl.load(bits.pointer + (bit >> 3), mask=None if FULL else position < count) & allowed
        keep = (byte & (1 << (bit & 7))) != 0
    return keep


@triton.jit(do_not_specialize=_EACH_DRAW)
def keep_mask_kernel(
    first_program: tl.int64,
    bits: tl.tensor,
    count: tl.int64,
    runs: Walk | None,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    first, count = program_index(first_program, INDEX) * BLOCK, count.to(INDEX)
    stream = open_stream(origin, seed_pointer, seed, threshold)
    store_bytes(bits, draw_bytes(first, count, runs, stream, BLOCK), first, count, BLOCK, FULL=False)


@triton.jit(do_not_specialize=[*_EACH_DRAW, "mask_count"])
def dropout_kernel(
    first_program: tl.int64,
    data: Data,
    count: tl.int64,
    runs: Walk | None,
    bits: tl.tensor | None,
    shared_bits: tl.tensor | None,
    mask_count: tl.int64,
    mask_runs: Walk | None,
    origin: tl.uint64,
    seed_pointer: tl.tensor | None,
    seed: tl.uint64,
    threshold: tl.uint64,
    scale: tl.float64,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Draw and apply the mask, for an `out` that lies in logical order.

    `bits` gets a bit for each element. A shared mask is shorter, so the first programs draw it once more,
    in its own order, for `shared_bits`.
    """
    first, count = program_index(first_program, INDEX) * BLOCK, count.to(INDEX)
    stream = open_stream(origin, seed_pointer, seed, threshold)
    _drop(data, _draw_keep, (stream, runs, bits), tl.full((), scale, COMPUTE), first, count, BLOCK)
    if shared_bits is not None:  # noqa: SIM102 (the first test is the compiler's, the second the GPU's)
        if first < mask_count:
            packed = draw_bytes(first, mask_count.to(INDEX), mask_runs, stream, BLOCK)
            store_bytes(shared_bits, packed, first, mask_count, BLOCK, FULL=False)


@triton.jit(do_not_specialize=[*_EACH_CALL, "allowed"])
def apply_mask_kernel(
    first_program: tl.int64,
    data: Data,
    count: tl.int64,
    bits: Operand,
    allowed: tl.int32,
    scale: tl.float64,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Apply a stored mask, whose walk counts bits. Each of its bytes is first cut down to `allowed`."""
    first, count = program_index(first_program, INDEX) * BLOCK, count.to(INDEX)
    _drop(data, _load_keep, (bits, allowed), tl.full((), scale, COMPUTE), first, count, BLOCK)
