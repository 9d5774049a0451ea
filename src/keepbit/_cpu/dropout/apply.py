"""Applying a block's mask words: `out = residual + keep * (x + bias) * keep_scale`."""

from typing import NamedTuple

from keepbit._cpu.bits import load_word, prefetch_word
from keepbit._cpu.dropout.launch import DropoutCall
from keepbit._cpu.dropout.plan import DropoutOperand, DropoutPlan
from keepbit._cpu.schedule import BYTES_AHEAD
from keepbit._cpu.simd import target
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.half import PAIRED_ORDER, join_pairs, split_pairs
from keepbit._cpu.simd.lanes import from_bits, item_size, minimum, select
from keepbit._cpu.simd.loops import Variable, count_up, when
from keepbit._cpu.simd.memory import address, load, pointer, put, rounded_as, shifted
from keepbit._cpu.simd.values import BF16, U32, Index, Pointer, Value, Vector, as_value
from keepbit._cpu.stages import copy_run, gather_floats
from keepbit._cpu.walks import first_run, next_run

_REGISTER_BYTES = target.VECTOR_BITS // 8


class Block(NamedTuple):
    """Elements that lie contiguous and in the output's type. An absent array is null."""

    x: Pointer
    bias: Pointer
    residual: Pointer
    out: Pointer
    words: Pointer
    word_count: int
    keep_scale: float
    accumulate: bool
    streaming: Value


@traced
def empty_block(model: Pointer) -> Block:
    null, never = pointer(model, 0), as_value(False)
    return Block(null, null, null, null, pointer(U32, 0), 0, 0.0, False, never)


def _load(source: Pointer) -> Vector:
    """A word's elements, in `PAIRED_ORDER` if they are bfloat16: pairs widen and round faster."""
    prefetch_word(source.shifted(BYTES_AHEAD))
    if source.element == BF16:
        return split_pairs(load(pointer(U32, source), 16 // U32.lanes))
    return load_word(source)


def _apply_word(block: Block, word: Value) -> None:
    at, paired = 32 * word, block.out.element == BF16
    values = Variable(_load(block.x + at))
    with when(address(block.bias) != 0):
        values.value += _load(block.bias + at)
    keep = from_bits(block.words[word], values.value, PAIRED_ORDER if paired else None)
    values.value = select(keep, values.value * block.keep_scale, 0.0)
    with when(address(block.residual) != 0):
        with when(block.accumulate):
            values.value = rounded_as(values.value, block.out)
        values.value += _load(block.residual + at)
    with when(~block.streaming):
        prefetch_word(shifted(block.out + at, BYTES_AHEAD))
    if paired:
        put(pointer(U32, block.out + at), join_pairs(values.value), block.streaming)
    else:
        put(block.out + at, values.value, block.streaming)


@traced
def apply_words(block: Block, first: Index, end: Index) -> None:
    """Those of the block's words that lie from `first` up to `end`."""
    for word in count_up(first, minimum(end, block.word_count)):
        _apply_word(block, word)


@hot_routine
def _apply(block: Block) -> None:
    apply_words(block, 0, block.word_count)


@traced
def _is_in_place(operand: DropoutOperand, count: int) -> bool:
    """Elements are read and written by the word, so part of a word needs a stage too."""
    return operand.direct & (count & 31 == 0)


@hot_routine
def _gather(stage: Pointer, operand: DropoutOperand, array: int, start: int, count: int) -> None:
    walk, type_code = operand.walk, operand.type_code
    run = first_run(walk, start, count)
    while run.length > 0:
        gather_floats(stage + run.done, array + run.offset, type_code, run.stride, run.length)
        run = next_run(walk, run)


@hot_routine
def _scatter(stage: Pointer, operand: DropoutOperand, array: int, start: int, count: int) -> None:
    run = first_run(operand.walk, start, count)
    while run.length > 0:
        destination = pointer(stage, array + run.offset)
        copy_run(destination, run.stride, stage + run.done, item_size(stage), run.length)
        run = next_run(operand.walk, run)


@routine
def _fetch(operand: DropoutOperand, array: int, own: Pointer, start: int, count: int) -> Pointer:
    if array == 0:
        return pointer(own, 0)
    if _is_in_place(operand, count):
        return pointer(own, array) + start
    stage = shifted(own, operand.stage)
    _gather(stage, operand, array, start, count)
    return stage


@routine
def fetch_block(
    plan: DropoutPlan, call: DropoutCall, own: Pointer, words: Pointer, start: int, count: int
) -> Block:
    """`own` is the thread's scratch, in the output's type. Operands that need a stage are copied to it."""
    in_place = _is_in_place(plan.out, count)
    out = pointer(own, call.out) + start if in_place else shifted(own, plan.out.stage)
    is_unread = call.out != call.x and call.out != call.residual
    return Block(
        x=_fetch(plan.x, call.x, own, start, count),
        bias=_fetch(plan.bias, call.bias, own, start, count),
        residual=_fetch(plan.residual, call.residual, own, start, count),
        out=out,
        words=words,
        word_count=(count + 31) >> 5,
        keep_scale=call.keep_scale,
        accumulate=call.accumulate,
        streaming=plan.streams_out & in_place & is_unread & (address(out) & _REGISTER_BYTES - 1 == 0),
    )


@routine
def apply_block(
    plan: DropoutPlan, call: DropoutCall, own: Pointer, words: Pointer, start: int, count: int
) -> None:
    """The whole words go first, so that only the rest passes through a stage."""
    end = start + count
    while start < end:
        length = end - start if end - start < 32 else (end - start) & -32
        block = fetch_block(plan, call, own, words, start, length)
        _apply(block)
        if not _is_in_place(plan.out, length):
            _scatter(block.out, plan.out, call.out, start, length)
        start, words = start + length, words + block.word_count
