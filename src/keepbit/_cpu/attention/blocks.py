"""What forward and backward both make of a block: its logits and its dropout mask."""

from typing import NamedTuple

from keepbit._cpu.attention.in_place import multiply_by_keys
from keepbit._cpu.attention.masks import Visible, row_masks, visible_keys
from keepbit._cpu.attention.scratch import (
    AttentionWork,
    Block,
    BlockScratch,
    block_scratch,
    key_scratch,
    lookahead,
    row_scratch,
)
from keepbit._cpu.bits import bits_at
from keepbit._cpu.logits import HIDDEN, Scores, logits_at
from keepbit._cpu.matrices import Matrix, clear, columns_of, row_of, rows_of
from keepbit._cpu.philox import draw_words, list_words, stream_in
from keepbit._cpu.products import matmul
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import positive_in, tanh
from keepbit._cpu.simd.lanes import (
    align_up,
    from_bits,
    lanes,
    max_lanes,
    maximum,
    minimum,
    select,
    splat,
)
from keepbit._cpu.simd.loops import Step, Variable, count_up, if_else, vector_steps, when
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.simd.values import FLAG, U32, Pointer, Scalar, Vector

_LONGEST_SUM = 256


class Keep(NamedTuple):
    """One row's dropout mask. The bit of the block's key `j` is bit `first_bit + j` of the words."""

    words: Pointer  # null if all are kept
    first_bit: int


@routine
def multiply_over_heads(work: AttentionWork, result: Matrix, left: Matrix, right: Matrix) -> None:
    """`result = left @ right`. A very wide head is summed in pieces, which rounds less than one long sum."""
    for first in range(0, maximum(right.rows, 1), _LONGEST_SUM):
        count = minimum(_LONGEST_SUM, right.rows - first)
        left_piece, right_piece = columns_of(left, first, count), rows_of(right, first, count)
        matmul(result, left_piece, right_piece, first > 0, lookahead(work))


@traced
def _take_tanh(products: Matrix, factor: Scalar) -> None:
    for row in count_up(0, products.rows):
        for step in vector_steps(products.start, 0, products.columns, registers=2):
            step.store(row_of(products, row), tanh(step.load(row_of(products, row)) * factor))


@traced
def _hide_outside(products: Pointer, visible: Visible, columns: int) -> None:
    """Put -inf before and after a row's visible keys, through the last vector of the block."""
    for step in vector_steps(products, 0, visible.start, registers=1):
        step.store(products, select(step.within(0, visible.start), HIDDEN, step.load(products)))
    for step in vector_steps(products, visible.end, align_up(columns, lanes(products)), registers=1):
        step.store(products, step.splat(HIDDEN))


@traced
def _form_logits(work: AttentionWork, own: BlockScratch, block: Block, scale: Scalar) -> None:
    """The loops are traced twice, so that the usual ones test for no mask."""
    nothing = pointer(own.scores.start, 0)
    for is_masked in if_else((work.call.bias | work.call.where) != 0):
        for row in count_up(0, block.rows.size):
            bias, where = row_masks(work, own, block, row) if is_masked else (nothing, pointer(FLAG, 0))
            scores = Scores(row_of(own.products, row), bias, where, ceilings=nothing, scale=scale)
            lane_max = Variable(splat(HIDDEN, nothing))
            for step in vector_steps(nothing, 0, block.keys.size):
                logits = logits_at(scores, step)
                step.store(row_of(own.scores, row), logits)
                for register in logits.split():  # one at a time, or a NaN would hide its neighbours
                    lane_max.value = maximum(register, lane_max.value)
            own.block_max[row] = max_lanes(lane_max.value)


@hot_routine
def compute_logits(work: AttentionWork, group: int, block: Block) -> None:
    """`scores = q @ k.T * scale + bias`, with -inf for what is hidden, and each row's `block_max`.

    Under a soft cap, it is `tanh(q @ k.T * scale / softcap) * softcap + bias`.
    """
    call, rows, own = work.call, row_scratch(work, block.rows), block_scratch(work, block)
    if work.plan.reads_in_place:
        multiply_by_keys(work, group, block)
    else:
        multiply_over_heads(work, own.products, rows.q, key_scratch(work, block.keys).k_transposed)
    if call.softcap != 0:
        _take_tanh(own.products, positive_in(call.scale / call.softcap, work.element))
    for row in range(block.rows.size):
        _hide_outside(row_of(own.products, row), visible_keys(rows, block, row), block.keys.size)
    scale = call.scale if call.softcap == 0 else call.softcap
    _form_logits(work, own, block, positive_in(scale, work.element))


@hot_routine
def draw_mask(work: AttentionWork, block: Block) -> Pointer:
    """Draw the block's dropout mask. Fill in `first_bit`, and return the words."""
    if work.call.threshold == 0:
        return pointer(U32, 0)
    rows, own = row_scratch(work, block.rows), block_scratch(work, block)
    stream, listed = stream_in(work.plan.stream, work.own + work.plan.buffers.stream), 0
    for row in range(block.rows.size):
        index = rows.stream_index[row] + block.first_key
        own.first_bit[row] = 32 * listed + (index & 31)
        listed = list_words(stream, listed, index, block.keys.size)
    draw_words(stream, listed, work.call)
    return stream.words


def masked_registers(like: Pointer) -> int:
    """The widest step that `drop` takes: 32 lanes, or as many as hide the exponential's latency."""
    return min(4, 32 // lanes(like))


@traced
def drop(values: Vector, keep: Keep, step: Step) -> Vector:
    """`values`, with 0 for the step's keys that are dropped."""
    result = Variable(values)
    with when(address(keep.words) != 0):
        result.value = select(from_bits(bits_at(keep.words, keep.first_bit + step.at), values), values, 0.0)
    return result.value


@routine
def clear_odd_row(matrix: Matrix) -> None:
    """Products take rows in pairs. So an odd block adds one more to the next block's first: make it 0."""
    if matrix.rows & 1 != 0:
        clear(rows_of(matrix, matrix.rows, 1))
