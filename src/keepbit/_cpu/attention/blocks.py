"""What forward and backward both make of a block: its logits and its dropout mask."""

from typing import NamedTuple

from keepbit._cpu.attention.in_place import multiply_by_keys
from keepbit._cpu.attention.masks import Visible, row_masks, visible_keys
from keepbit._cpu.attention.scratch import AttentionWork, Block, block_scratch, key_scratch, row_scratch
from keepbit._cpu.bits import bits_at
from keepbit._cpu.logits import Scores, form_logits
from keepbit._cpu.matrices import Matrix, clear, columns_of, row_of, rows_of
from keepbit._cpu.philox import draw_words, list_words, stream_in
from keepbit._cpu.products import matmul
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.exp import positive_in, tanh
from keepbit._cpu.simd.lanes import from_bits, lanes, max_lanes, maximum, minimum, select
from keepbit._cpu.simd.loops import Step, Variable, vector_steps, when
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.simd.values import U32, Pointer, Scalar, Vector

_LONGEST_SUM = 256


class Keep(NamedTuple):
    """One row's dropout mask. The bit of the block's key `j` is bit `first_bit + j` of the words."""

    words: Pointer  # null if all are kept
    first_bit: int


@routine
def multiply_over_heads(result: Matrix, left: Matrix, right: Matrix) -> None:
    """`result = left @ right`. A very wide head is summed in pieces, which rounds less than one long sum."""
    for first in range(0, maximum(right.rows, 1), _LONGEST_SUM):
        count = minimum(_LONGEST_SUM, right.rows - first)
        matmul(result, columns_of(left, first, count), rows_of(right, first, count), first > 0)


@traced
def _take_tanh(products: Pointer, visible: Visible, factor: Scalar) -> None:
    for step in vector_steps(products, visible.first_vector, visible.end, registers=2):
        step.store(products, tanh(step.load(products) * factor))


@hot_routine
def compute_logits(work: AttentionWork, group: int, block: Block) -> None:
    """`scores = q @ k.T * scale + bias`, with -inf for what is hidden, and each row's `block_max`.

    Under a soft cap, it is `tanh(q @ k.T * scale / softcap) * softcap + bias`.
    """
    call, rows, own = work.call, row_scratch(work, block.rows), block_scratch(work, block)
    if work.plan.reads_in_place:
        multiply_by_keys(work, group, block)
    else:
        multiply_over_heads(own.products, rows.q, key_scratch(work, block.keys).k_transposed)
    scale = positive_in(call.scale if call.softcap == 0 else call.softcap, work.element)
    if call.softcap != 0:
        inner_scale = positive_in(call.scale / call.softcap, work.element)
        for row in range(block.rows.size):
            _take_tanh(row_of(own.products, row), visible_keys(rows, block, row), inner_scale)
    for row in range(block.rows.size):
        visible, masks = visible_keys(rows, block, row), row_masks(work, own, block, row)
        products, logits = row_of(own.products, row), row_of(own.scores, row)
        scores = Scores(products, masks.bias, masks.where, pointer(logits, 0), scale)
        lane_max = form_logits(
            logits, scores, visible.first_vector, visible.start, visible.end, own.scores.pitch
        )
        own.block_max[row] = max_lanes(lane_max)


@hot_routine
def draw_mask(work: AttentionWork, block: Block) -> Pointer:
    """Draw the dropout mask of each row's visible keys. Fill in `first_bit`, and return the words."""
    if work.call.threshold == 0:
        return pointer(U32, 0)
    rows, own = row_scratch(work, block.rows), block_scratch(work, block)
    stream, listed = stream_in(work.plan.stream, work.own + work.plan.buffers.stream), 0
    for row in range(block.rows.size):
        visible = visible_keys(rows, block, row)
        index = rows.stream_index[row] + block.first_key + visible.first_vector
        own.first_bit[row] = 32 * listed + (index & 31) - visible.first_vector
        if visible.start < visible.end:
            listed = list_words(stream, listed, index, visible.end - visible.first_vector)
    draw_words(stream, listed, work.call)
    return stream.words


@traced
def drop(values: Vector, keep: Keep, step: Step) -> Vector:
    """`values`, with 0 for the step's keys that are dropped. A step has at most 32 lanes."""
    result = Variable(values)
    with when(address(keep.words) != 0):
        result.value = select(from_bits(bits_at(keep.words, keep.first_bit + step.at), values), values, 0.0)
    return result.value


@traced
def clear_skipped(matrix: Matrix, row: int, visible: Visible) -> None:
    """Products read the whole block, so the vectors before and after a row's visible keys must be 0."""
    values = row_of(matrix, row)
    after = (visible.end + lanes(values) - 1) & -lanes(values)
    for start, end in ((0, visible.first_vector), (after, matrix.columns)):
        for step in vector_steps(values, start, end, registers=1):
            step.store(values, step.splat(0.0))


@routine
def clear_odd_row(matrix: Matrix) -> None:
    """Products take rows in pairs. So an odd block adds one more to the next block's first: make it 0."""
    if matrix.rows & 1 != 0:
        clear(rows_of(matrix, matrix.rows, 1))
