"""Applying packed bits to vectors. A mask word has the bits of 32 elements."""

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.lanes import from_bits, item_size, lanes, select
from keepbit._cpu.simd.memory import load, pointer, prefetch
from keepbit._cpu.simd.values import U8, U64, Index, Pointer, Scalar, Value, Vector


@traced
def bits_at(source: Pointer, position: Index) -> Value:
    """At least 56 bits from `position` on. The source has 8 bytes there."""
    return pointer(U64, pointer(U8, source) + (position >> 3))[0] >> (position & 7)


@traced
def load_word(source: Pointer) -> Vector:
    """The 32 elements of one mask word."""
    return load(source, 32 // lanes(source))


@traced
def prefetch_word(source: Pointer) -> None:
    prefetch(source, 32 * item_size(source))


@traced
def drop_word(values: Vector, word: Value, scale: Scalar) -> Vector:
    return select(from_bits(word, values), values * scale, 0.0)
