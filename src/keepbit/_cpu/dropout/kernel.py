"""Dropout's kernel. `keepbit._cpu.dropout.plan` describes its passes."""

from typing import Any

from keepbit._cpu.bits import draw_bits, gather_bits, transpose_tiles
from keepbit._cpu.dropout.plan import BLOCK, TILES_IN_CHUNK
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import from_bits, item_size, lanes, minimum, select, splat
from keepbit._cpu.simd.memory import (
    address,
    copy_bytes,
    fence,
    fill_bytes,
    load,
    pointer,
    prefetch,
    put,
    rounded_as,
    shifted,
)
from keepbit._cpu.simd.values import U8, U32, Pointer, Value
from keepbit._cpu.stages import copy_run, gather_floats
from keepbit._cpu.walks import for_each_run, run_stride

_BYTES_AHEAD = 2048


@traced
def load_word(source: Pointer) -> Value:
    """The 32 elements of one mask word."""
    return load(source, 32 // lanes(source))


@traced
def prefetch_word(source: Pointer) -> None:
    prefetch(source, 32 * item_size(source))


@traced
def drop_word(values: Value, word: Value, scale: Value) -> Value:
    return select(from_bits(word, values), values * scale, 0.0)


@routine
def _apply_words(block: Any, first: int, end: int) -> None:
    """`block` comes from `_prepare_block`."""
    (out, x, bias, residual), words, count, keep_scale, accumulate, streaming = block
    scale = splat(keep_scale, x)
    for word in range(first, minimum(end, count)):
        at = 32 * word
        prefetch_word(shifted(x + at, _BYTES_AHEAD))
        if not streaming:
            prefetch_word(shifted(out + at, _BYTES_AHEAD))
        values = load_word(x + at)
        if address(bias) != 0:
            values += load_word(bias + at)
        values = drop_word(values, words[word], scale)
        if address(residual) != 0:
            prefetch_word(shifted(residual + at, _BYTES_AHEAD))
            values = (rounded_as(values, out) if accumulate else values) + load_word(residual + at)
        put(out + at, values, streaming)


@routine
def _apply_step(block: Any, first: int) -> None:
    _apply_words(block, first, first + lanes(U32))


@hot_routine
def _apply(block: Any) -> None:
    _apply_words(block, 0, block[2])


@routine
def _gather_run(context: Any, tally: int, offset: int, done: int, length: int) -> int:
    stage, source, type_code, stride = context
    gather_floats(stage + done, source + offset, type_code, stride, length)
    return tally


@routine
def _scatter_run(context: Any, tally: int, offset: int, done: int, length: int) -> int:
    stage, destination, stride = context
    copy_run(pointer(stage, destination + offset), stride, stage + done, item_size(stage), length)
    return tally


@hot_routine
def _fetch(operand: Any, source: int, start: int, count: int, stage: Any) -> Any:
    """Where a block of the operand lies in whole words' worth of elements: in place, or in `stage`."""
    if source == 0:
        return pointer(stage, 0)
    if operand.direct and count & 31 == 0:
        return pointer(stage, source) + start
    for_each_run(
        operand.walk, start, count, _gather_run, (stage, source, operand.type_code, run_stride(operand.walk))
    )
    return stage


@routine
def _save_bits(destination: int, bits: Any, start: int, count: int) -> None:
    if count & 7 != 0:
        bits[count >> 3] &= (1 << (count & 7)) - 1
    copy_bytes(destination + (start >> 3), bits, (count + 7) >> 3)


@routine
def _logical_mask(plan: Any, call: Any, scratch: Any) -> Any:
    return pointer(U8, call.bits if call.bits != 0 else scratch.shared), (plan.mask_count + 7) >> 3


@routine
def _find_bits(plan: Any, call: Any, scratch: Any, start: int, count: int) -> Any:
    """A block's bits, from a mask that is already made."""
    bits = pointer(U8, scratch.own + plan.buffers.bits)
    mask, size = _logical_mask(plan, call, scratch)
    if plan.transposition.tiles != 0:
        mask, size = pointer(U8, scratch.shared + plan.transposition.offset), plan.transposition.size
    if call.keep_scale == 0:
        fill_bytes(bits, 0, BLOCK // 8)
    elif plan.keep_in_order and count & 31 == 0:
        return mask + (start >> 3)
    else:
        gather_bits(bits, mask, size, plan.keep, start, count)
    return bits


@routine
def _prepare_block(plan: Any, call: Any, own: int, bits: Any, start: int, count: int, element: Any) -> Any:
    """Fetch a block's operands, through stages where they need them."""
    buffers, direct = plan.buffers, plan.out.direct and count & 31 == 0
    x = _fetch(plan.x, call.x, start, count, pointer(element, own + buffers.x))
    bias = _fetch(plan.bias, call.bias, start, count, pointer(element, own + buffers.bias))
    residual = _fetch(plan.residual, call.residual, start, count, pointer(element, own + buffers.residual))
    out = pointer(element, call.out) + start if direct else pointer(element, own + buffers.out)
    aligned = address(out) & lanes(x) * item_size(x) - 1 == 0
    streaming = plan.streams_out and direct and aligned and call.out != call.x and call.out != call.residual
    arrays, words = (out, x, bias, residual), pointer(U32, bits)
    return arrays, words, (count + 31) >> 5, call.keep_scale, call.accumulate, streaming


@routine
def _apply_block(plan: Any, call: Any, own: int, bits: Any, start: int, count: int, element: Any) -> None:
    block = _prepare_block(plan, call, own, bits, start, count, element)
    _apply(block)
    if not (plan.out.direct and count & 31 == 0):
        context = block[0][0], call.out, run_stride(plan.out.walk)
        for_each_run(plan.out.walk, start, count, _scatter_run, context)


@routine
def _draw_range(plan: Any, call: Any, scratch: Any, first: int, end: int, element: Any) -> None:
    """Draw the mask, and apply it too if the plan is fused.

    A block waits, and is applied while the next is drawn, so that memory and arithmetic are both busy.
    """
    mask, null = address(_logical_mask(plan, call, scratch)[0]), pointer(element, 0)
    earlier_bits = pointer(U8, scratch.own + plan.buffers.earlier_bits)
    waiting = nothing = (null, null, null, null), pointer(U32, 0), 0, 0.0, False, False
    for start in range(first, end, BLOCK):
        count = minimum(BLOCK, end - start)
        bits = draw_bits(plan, call, scratch.own, start, count, _apply_step, waiting)
        waiting = nothing
        if call.bits != 0 or not plan.fused:
            _save_bits(mask, bits, start, count)
        if plan.fused and plan.out.direct and call.threshold != 0 and start + 2 * BLOCK <= end:
            copy_bytes(earlier_bits, bits, BLOCK // 8)
            waiting = _prepare_block(plan, call, scratch.own, earlier_bits, start, BLOCK, element)
        elif plan.fused:
            _apply_block(plan, call, scratch.own, bits, start, count, element)


@routine
def dropout(plan: Any, call: Any, chunk: int, scratch: Any, element: Any) -> None:
    drawn, transposed = plan.schedule.pass_ends[0], plan.schedule.pass_ends[1]
    if chunk < drawn or plan.fused:
        first = chunk * plan.chunk_size
        _draw_range(plan, call, scratch, first, minimum(first + plan.chunk_size, plan.mask_count), element)
    elif chunk < transposed:
        (mask, size), tiles, first = (
            _logical_mask(plan, call, scratch),
            plan.transposition,
            (chunk - drawn) * TILES_IN_CHUNK,
        )
        destination = pointer(U32, scratch.shared + tiles.offset)
        transpose_tiles(tiles, destination, mask, size, first, minimum(first + TILES_IN_CHUNK, tiles.tiles))
    else:
        first = (chunk - transposed) * plan.chunk_size
        end = minimum(first + plan.chunk_size, plan.elements)
        for start in range(first, end, BLOCK):
            count = minimum(BLOCK, end - start)
            _apply_block(
                plan, call, scratch.own, _find_bits(plan, call, scratch, start, count), start, count, element
            )
    fence()
