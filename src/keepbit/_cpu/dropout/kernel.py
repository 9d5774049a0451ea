"""Dropout's kernel. `keepbit._cpu.dropout.plan` describes its passes."""

from keepbit._cpu.dropout.apply import Block, apply_block, apply_words, empty_block, fetch_block
from keepbit._cpu.dropout.launch import DropoutCall
from keepbit._cpu.dropout.masks import Mask, gather_bits, interleave_bits, splice_words, transpose_tiles
from keepbit._cpu.dropout.plan import TILES_IN_CHUNK, DropoutPlan
from keepbit._cpu.philox import Rule, Stream, finish_words, list_words, rule_of, start_words, stream_in
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import lanes, minimum
from keepbit._cpu.simd.memory import address, copy_bytes, fence, fill_bytes, pointer, shifted
from keepbit._cpu.simd.values import U8, U32, Element, Index, Pointer
from keepbit._cpu.threads.records import Scratch
from keepbit._cpu.walks import first_run, is_one_run, next_run


@traced
def _start_vector(stream: Stream, first: Index, rule: Rule, block: Block) -> None:
    start_words(stream, first, rule, lambda start, end: apply_words(block, first + start, first + end))


@hot_routine
def _start_while_applying(stream: Stream, count: int, rule: Rule, block: Block) -> None:
    """Drawing is all arithmetic and applying mostly waits for memory, so they take turns."""
    for first in range(0, count, lanes(U32)):
        _start_vector(stream, first, rule, block)


@routine
def _draw_block(
    plan: DropoutPlan, call: DropoutCall, own: int, start: int, count: int, previous: Block
) -> Pointer:
    """Return the bits of `count` elements from `start`, and apply `previous`, which has no more."""
    stream, rule, box = stream_in(plan.stream, own + plan.buffers.stream), rule_of(call), plan.box
    opening = first_run(box, start, count)
    listed, run = 0, opening
    while run.length > 0:
        listed = list_words(stream, listed, call.first_index + run.offset, run.length)
        run = next_run(box, run)
    _start_while_applying(stream, listed, rule, previous)
    finish_words(stream, listed, rule)
    if is_one_run(box) and call.first_index & 31 == 0:
        return pointer(U8, stream.words)
    bits = pointer(U8, own + plan.buffers.bits)
    splice_words(bits, stream.words, box, call.first_index, opening)
    return bits


@routine
def _save_bits(mask: Mask, bits: Pointer, start: int, count: int) -> None:
    if count & 7 != 0:
        bits[count >> 3] &= (1 << (count & 7)) - 1
    copy_bytes(mask.bytes + (start >> 3), bits, (count + 7) >> 3)


@routine
def _draw_chunk(plan: DropoutPlan, call: DropoutCall, own: Pointer, mask: Mask, chunk: int) -> None:
    """Draw the mask, and apply it too if the plan is fused."""
    first, size, previous = chunk * plan.chunk_size, plan.block_size, empty_block(own)
    end = minimum(first + plan.chunk_size, plan.mask_count)
    previous_words = pointer(U32, shifted(own, plan.buffers.previous_words))
    for start in range(first, end, size):
        count = minimum(size, end - start)
        bits = _draw_block(plan, call, address(own), start, count, previous)
        previous = empty_block(own)
        if call.bits != 0 or not plan.fused:
            _save_bits(mask, bits, start, count)
        if plan.fused and plan.out.direct and start + 2 * size <= end:
            copy_bytes(previous_words, bits, size >> 3)
            previous = fetch_block(plan, call, own, previous_words, start, size)
        elif plan.fused:
            apply_block(plan, call, own, pointer(U32, bits), start, count)


@routine
def _apply_chunk(plan: DropoutPlan, call: DropoutCall, own: Pointer, mask: Mask, chunk: int) -> None:
    """Apply a mask that is already made."""
    first = chunk * plan.chunk_size
    end = minimum(first + plan.chunk_size, plan.elements)
    for start in range(first, end, plan.block_size):
        bits, count = pointer(U8, own) + plan.buffers.bits, minimum(plan.block_size, end - start)
        if call.keep_scale == 0:
            fill_bytes(bits, 0, (count + 7) >> 3)
        elif plan.keep_in_order and count & 31 == 0:
            bits = mask.bytes + (start >> 3)
        elif plan.interleaving.rows != 0:
            interleave_bits(bits, mask, plan.interleaving, start, count)
        else:
            gather_bits(bits, mask, plan.keep, start, count)
        apply_block(plan, call, own, pointer(U32, bits), start, count)


@routine
def dropout(plan: DropoutPlan, call: DropoutCall, chunk: int, scratch: Scratch, element: Element) -> None:
    own, transposition = pointer(element, scratch.own), plan.transposition
    logical = Mask(pointer(U8, call.bits if call.bits != 0 else scratch.shared), (plan.mask_count + 7) >> 3)
    transposed = Mask(pointer(U8, scratch.shared + transposition.offset), transposition.size)
    drawing_end, transposing_end = plan.schedule.pass_ends[0], plan.schedule.pass_ends[1]
    if chunk < drawing_end or plan.fused:
        _draw_chunk(plan, call, own, logical, chunk)
    elif chunk < transposing_end:
        first = (chunk - drawing_end) * TILES_IN_CHUNK
        end = minimum(first + TILES_IN_CHUNK, transposition.tiles)
        transpose_tiles(pointer(U32, transposed.bytes), logical, transposition, first, end)
    else:
        mask = transposed if transposition.tiles != 0 else logical
        _apply_chunk(plan, call, own, mask, chunk - transposing_end)
    fence()
