"""Moving packed bits: out of the stream's words, and from a mask's logical order into memory order."""

from typing import NamedTuple

from keepbit._cpu.bits import bits_at
from keepbit._cpu.dropout.reorder import PIECE, Interleaving, Transposition
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import divide, minimum
from keepbit._cpu.simd.loops import vector_steps, when
from keepbit._cpu.simd.memory import load_stored, on_stack, pointer, store
from keepbit._cpu.simd.shuffles import transpose_bits
from keepbit._cpu.simd.values import I64, U8, U32, U64, Index, Pointer, Value
from keepbit._cpu.walks import Run, first_run, next_run, offset_of
from keepbit._strides.axes import Walk


class Mask(NamedTuple):
    """Packed bits with no padding after them."""

    bytes: Pointer
    size: int


@routine
def _read(mask: Mask, position: int) -> int:
    """As `bits_at`, but never past the mask's end."""
    first = position >> 3
    if first + 8 <= mask.size:
        return bits_at(mask.bytes, position)
    bits = 0
    for byte in range(first, mask.size):
        bits |= mask.bytes[byte] << 8 * (byte - first)
    return bits >> (position & 7)


@traced
def _bit(mask: Mask, position: Index) -> Value:
    return (mask.bytes[position >> 3].to(I64) >> (position & 7)) & 1


@traced
def _append(destination: Pointer, position: Index, bits: Value) -> None:
    """Write a piece at `position`, keeping the bits before it. The destination is padded scratch."""
    place, used = destination + (position >> 3), position & 7
    pointer(I64, place)[0] = (place[0].to(I64) & ((1 << used) - 1)) | (bits << used)


@traced
def _copy_run(destination: Pointer, run: Run, source: Pointer, position: Index) -> None:
    """Append the run's bits, which start at `position`. Both sides are padded scratch."""
    _append(destination, run.done, bits_at(source, position).view(I64))
    with when(run.length > PIECE):
        head = -run.done & 7  # after these, the destination is in whole bytes
        place, shift = pointer(U8, source) + (position + head >> 3), position + head & 7
        for step in vector_steps(U64, 0, (run.length - head + 63) >> 6, registers=1):
            low, high = step.load(pointer(U64, place)), step.load(pointer(U64, place + 1))
            step.store(pointer(U64, destination + (run.done + head >> 3)), low >> shift | high << 8 - shift)


@routine
def splice_words(destination: Pointer, words: Pointer, box: Walk, first_index: int, run: Run) -> None:
    """Join the box's runs from `run` on, each of which was drawn in whole words of its own."""
    while run.length > 0:
        lead = (first_index + run.offset) & 31
        _copy_run(destination, run, words, lead)
        words += (lead + run.length + 31) >> 5
        run = next_run(box, run)


@hot_routine
def gather_bits(destination: Pointer, mask: Mask, walk: Walk, start: int, count: int) -> None:
    """Pack the bits that `walk` visits."""
    run = first_run(walk, start, count)
    while run.length > 0:
        first = 0
        while first < run.length:
            position = run.offset + first * run.stride
            if run.stride == 1:
                piece = _read(mask, position)
            elif run.stride == 0:
                piece = -_bit(mask, position)
            else:
                piece = 0
                for number in range(minimum(PIECE, run.length - first)):
                    piece |= _bit(mask, position + number * run.stride) << number
            _append(destination, run.done + first, piece)
            first += PIECE
        run = next_run(walk, run)


@hot_routine
def interleave_bits(destination: Pointer, mask: Mask, plan: Interleaving, start: int, count: int) -> None:
    """As `gather_bits`, for whole columns of an `Interleaving`."""
    rows, row_stride, step, spread = plan.rows, plan.row_stride, plan.step, plan.spread
    run = first_run(plan.columns, start // rows, count // rows)
    while run.length > 0:
        column = 0
        while column < run.length:
            piece = 0
            for row in range(rows):
                piece |= spread[_read(mask, run.offset + row * row_stride + column) & (1 << step) - 1] << row
            _append(destination, (run.done + column) * rows, piece)
            column += step
        run = next_run(plan.columns, run)


@traced
def _transpose_tile(tile: Pointer) -> None:
    store(tile, transpose_bits(load_stored(tile, 32)))


@hot_routine
def transpose_tiles(destination: Pointer, mask: Mask, plan: Transposition, first: int, end: int) -> None:
    """Carry out tiles `first` up to `end`."""
    rows, columns, row_stride = plan.rows, plan.columns, plan.row_stride
    tile, column_words = on_stack(U32, 32), plan.column_stride >> 5
    for number in range(first, end):
        rest, tile_row = divide(number, (rows + 31) >> 5)
        matrix, tile_column = divide(rest, (columns + 31) >> 5)
        source = offset_of(plan.source, matrix) + 32 * (tile_row * row_stride + tile_column)
        target = (offset_of(plan.target, matrix) >> 5) + 32 * tile_column * column_words + tile_row
        for row in range(minimum(32, rows - 32 * tile_row)):
            tile[row] = _read(mask, source + row * row_stride)
        _transpose_tile(tile)
        for column in range(minimum(32, columns - 32 * tile_column)):
            destination[target + column * column_words] = tile[column]
