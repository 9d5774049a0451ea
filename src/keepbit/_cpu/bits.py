"""Runs of packed bits that start anywhere."""

from typing import Any

from keepbit._cpu.philox import decide_words, list_words, stream_planes
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import divide, from_bits, lanes, minimum, select, splat, transpose_bits
from keepbit._cpu.simd.memory import address, load, load_stored, on_stack, pointer, read, store
from keepbit._cpu.simd.values import I64, U8, U32, U64, Element, Pointer, Value
from keepbit._cpu.walks import for_each_run, is_one_run, offset_of, run_stride

_PIECE = 56  # the bits that one unaligned load is sure to hold


@traced
def bits_at(source: Pointer, position: Any) -> Value:
    """At least 56 bits from `position` on. The source has 8 bytes there."""
    return read(pointer(U64, pointer(U8, source) + (position >> 3)), 0) >> (position & 7)


@traced
def word_of(element: Element) -> Value:
    """Zeros in up to four registers, and in no more lanes than a mask word has."""
    return splat(0.0, element, min(4, 32 // element.lanes))


@routine
def kept(values: Any, words: Any, position: int) -> Any:
    """`values`, with 0 where the bits from `position` on are 0. Null `words` keep all."""
    if address(words) == 0:
        return values
    return select(from_bits(bits_at(words, position), values), values, 0.0)


@routine
def _bits_within(source: Any, size: int, position: int) -> int:
    """As `bits_at`, but never reading past `size` bytes."""
    first = position >> 3
    if first + 8 <= size:
        return bits_at(source, position)
    bits = 0
    for byte in range(first, size):
        bits |= source[byte] << 8 * (byte - first)
    return bits >> (position & 7)


@routine
def _append(destination: Any, position: int, bits: int) -> None:
    """Write 56 bits at `position`, keeping those before it. The destination is padded scratch."""
    place, used = destination + (position >> 3), position & 7
    pointer(I64, place)[0] = (place[0] & ((1 << used) - 1)) | (bits << used)


@routine
def _gather_run(context: Any, tally: int, offset: int, done: int, length: int) -> int:
    destination, source, size, stride = context
    first = 0
    while first < length:
        position = offset + first * stride
        if stride == 1:
            bits = _bits_within(source, size, position)
        elif stride == 0:
            bits = -((source[position >> 3] >> (position & 7)) & 1)
        else:
            bits = 0
            for bit in range(minimum(_PIECE, length - first)):
                bits |= ((source[position >> 3] >> (position & 7)) & 1) << bit
                position += stride
        _append(destination, done + first, bits)
        first += _PIECE
    return tally


@hot_routine
def gather_bits(destination: Any, source: Any, size: int, walk: Any, start: int, count: int) -> None:
    """Pack the bits that `walk` visits in a mask of `size` bytes."""
    for_each_run(walk, start, count, _gather_run, (destination, source, size, run_stride(walk)))


@routine
def _list_run(context: Any, listed: int, offset: int, done: int, length: int) -> int:
    indices, first_index = context
    return list_words(indices, listed, first_index + offset, length)


@routine
def _splice_run(context: Any, used: int, offset: int, done: int, length: int) -> int:
    destination, words, first_index = context
    lead = (first_index + offset) & 31
    _append(destination, done, bits_at(words, 32 * used + lead))
    if length > _PIECE:
        first = -done & 7  # from here on, the destination is in whole bytes
        while first < length:
            source = 32 * used + lead + first
            low, high = (
                pointer(U64, pointer(U8, words) + (source >> 3)),
                pointer(U64, pointer(U8, words) + (source >> 3) + 1),
            )
            moved = load(low) >> (source & 7) | load(high) << 8 - (source & 7)
            store(pointer(U64, destination + (done + first >> 3)), moved)
            first += 64 * lanes(U64)
    return used + ((lead + length + 31) >> 5)


@hot_routine
def draw_bits(plan: Any, call: Any, scratch: int, start: int, count: int, meanwhile: Any, errand: Any) -> Any:
    """Draw `count` elements of the box from `start`, and return where they lie. See `decide_words`."""
    stream, box, first_index = scratch + plan.buffers.stream, plan.box, call.first_index
    indices, words = pointer(I64, stream + plan.stream.indices), pointer(U32, stream + plan.stream.words)
    listed = for_each_run(box, start, count, _list_run, (indices, first_index))
    decide_words(words, listed, call, plan.stream, stream, meanwhile, errand, stream_planes)
    if is_one_run(box) and first_index & 31 == 0:
        return pointer(U8, words)
    spliced = pointer(U8, scratch + plan.buffers.bits)
    for_each_run(box, start, count, _splice_run, (spliced, words, first_index))
    return spliced


@traced
def _transpose_tile(tile: Pointer) -> None:
    store(tile, transpose_bits(load_stored(tile, 32)))


@hot_routine
def transpose_tiles(plan: Any, destination: Any, source: Any, size: int, first: int, end: int) -> None:
    """Carry out tiles `first` up to `end` of a `Transposition`."""
    rows, columns, row_stride, column_words = (
        plan.rows,
        plan.columns,
        plan.row_stride,
        plan.column_stride >> 5,
    )
    tile = on_stack(U32, 32)
    for number in range(first, end):
        rest, tile_row = divide(number, (rows + 31) >> 5)
        matrix, tile_column = divide(rest, (columns + 31) >> 5)
        corner = offset_of(plan.source, matrix) + 32 * (tile_row * row_stride + tile_column)
        for row in range(minimum(32, rows - 32 * tile_row)):
            tile[row] = _bits_within(source, size, corner + row * row_stride)
        _transpose_tile(tile)
        words = destination + (
            (offset_of(plan.target, matrix) >> 5) + 32 * tile_column * column_words + tile_row
        )
        for column in range(minimum(32, columns - 32 * tile_column)):
            words[column * column_words] = tile[column]
