"""A checksum of contiguous floats, or of what applying a mask to them gives, which it can also store."""

from keepbit._cpu.bits import drop_word, load_word, prefetch_word
from keepbit._cpu.dropout.launch import CHECKSUM_CHUNKS, ChecksumCall
from keepbit._cpu.schedule import BYTES_AHEAD, AnyPlan
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import item_size, lanes, minimum, splat
from keepbit._cpu.simd.loops import Variable, when
from keepbit._cpu.simd.memory import address, copy_bytes, fill_bytes, on_stack, pointer, rounded_as, store
from keepbit._cpu.simd.values import F64, U32, U64, Element, Index, Pointer, Scalar, Value, Vector
from keepbit._cpu.threads.records import Scratch

_MULTIPLIER = 0x9E3779B1  # odd


@traced
def _no_sums(x: Pointer) -> Vector:
    return splat(0, U64 if x.element == F64 else U32, 32 // lanes(x))


@traced
def _mixed(sums: Vector, x: Pointer, bits: Pointer, out: Pointer, word: Index, scale: Scalar) -> Value:
    """The step can be undone, so a change to one element of a lane always shows, and others almost always."""
    prefetch_word((x + 32 * word).shifted(BYTES_AHEAD))
    values = Variable(load_word(x + 32 * word))
    with when(address(bits) != 0):
        values.value = rounded_as(drop_word(values.value, bits[word], scale), x)
    with when(address(out) != 0):
        prefetch_word((out + 32 * word).shifted(BYTES_AHEAD))
        store(out + 32 * word, values.value)
    return (sums ^ sums >> sums.element.bits // 2) * _MULTIPLIER + values.value.view(sums.element)


@traced
def _save(sums: Vector, place: Index, chunk: Index) -> None:
    store(pointer(sums.element, place) + 32 * chunk, sums)


@routine
def checksum(plan: AnyPlan, call: ChecksumCall, chunk: int, scratch: Scratch, element: Element) -> None:
    x, bits, scale = pointer(element, call.x), pointer(U32, call.bits), call.keep_scale
    out = pointer(element, call.out)
    words, rest = call.size >> 5, call.size & 31
    share, sums = (words + CHECKSUM_CHUNKS - 1) // CHECKSUM_CHUNKS, _no_sums(x)
    for word in range(chunk * share, minimum((chunk + 1) * share, words)):
        sums = _mixed(sums, x, bits, out, word, scale)
    if chunk == 0 and rest != 0:
        last, last_bits = on_stack(element, 32), pointer(U32, 0)
        fill_bytes(last, 0, 32 * item_size(element))
        copy_bytes(last, x + 32 * words, rest * item_size(element))
        if call.bits != 0:
            last_bits = on_stack(U32, 1)
            last_bits[0] = 0
            copy_bytes(last_bits, bits + words, (rest + 7) >> 3)
        sums = _mixed(sums, last, last_bits, last, 0, scale)
        if call.out != 0:
            copy_bytes(out + 32 * words, last, rest * item_size(element))
    _save(sums, call.sums, chunk)
