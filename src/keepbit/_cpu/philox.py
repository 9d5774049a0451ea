"""The mask stream, version 1: from word indices to mask words."""

from typing import Any

from keepbit._cpu.simd.bridge import NO, YES, hot_routine, routine, traced
from keepbit._cpu.simd.lanes import any_lane, lanes, narrow, positions, splat, to_bits, trailing_zeros
from keepbit._cpu.simd.memory import fill_bytes, load, pointer, store
from keepbit._cpu.simd.values import I64, U32, U64, Pointer, Value, as_value

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_TAG = 0x6B656570  # "keep"
_LOW = 0xFFFFFFFF


def philox4x32_10(counter: list[Any], key: list[Any]) -> list[Value]:
    """Each 32-bit word lives in a 64-bit lane with junk above it, which the multiplication ignores."""
    first, second, third, fourth = counter
    for _ in range(10):
        left, right = (first & _LOW) * _MULTIPLIERS[0], (third & _LOW) * _MULTIPLIERS[1]
        first, second, third, fourth = (
            (right >> 32) ^ (second ^ key[0]),
            right,
            (left >> 32) ^ (fourth ^ key[1]),
            left,
        )
        key = [(part + step) & _LOW for part, step in zip(key, _KEY_STEPS, strict=True)]
    return [first, second, third, fourth]


@traced
def stream_planes(index: Value, group: Any, seed: Value) -> tuple[Value, ...]:
    """Planes `4 * group` to `4 * group + 3` of the words at `index`."""
    key = seed.view(U64)
    counter = [index, index >> 32, as_value(group).to(U64), _TAG]
    return tuple(narrow(word) for word in philox4x32_10(counter, [key & _LOW, key >> 32]))


@traced
def _compare(planes: tuple[Value, ...], group: Any, threshold: Value, keep: Value, undecided: Value) -> Any:
    """An element is decided by the first plane in which it differs from the threshold."""
    for number, plane in enumerate(planes):
        threshold_bit = (threshold << 4 * group + number) >> 63
        differs = undecided & (plane ^ threshold_bit)
        keep, undecided = keep ^ (differs & threshold_bit), undecided ^ differs
    return keep, undecided


@traced
def _load_batch(words: Pointer) -> Value:
    return load(words, 64 // lanes(words))


@hot_routine
def _start_words(
    words: Any, count: int, call: Any, lists: Any, meanwhile: Any, errand: Any, planes: Any, two_groups: Any
) -> None:
    """Compare every word's first four or eight planes."""
    (indices, undecided), seed, threshold = lists, call.seed, call.threshold
    for first in range(0, count, lanes(U32)):
        meanwhile(errand, first)
        index, keep = load(indices + first, 2), splat(-1, U32)
        keep, left = _compare(planes(index, 0, seed), 0, threshold, keep, keep)
        if two_groups:
            keep, left = _compare(planes(index, 1, seed), 1, threshold, keep, left)
        store(words + first, keep)
        store(undecided + first, left)


@hot_routine
def _finish_words(words: Any, count: int, call: Any, lists: Any, pending: Any, planes: Any) -> None:
    """Eight planes settle 7 words in 8. The others are packed together, to work on them in full vectors."""
    (indices, undecided), waiting = lists, 0
    seed, threshold, step = call.seed, call.threshold, lanes(U32)
    for batch in range(0, count, 64):
        unsettled = to_bits(_load_batch(undecided + batch) != 0)
        if count - batch < 64:
            unsettled &= (1 << count - batch) - 1
        while unsettled != 0:
            word = batch + trailing_zeros(unsettled)
            pending[waiting], indices[waiting], undecided[waiting] = word, indices[word], undecided[word]
            waiting, unsettled = waiting + 1, unsettled & unsettled - 1
    store(undecided + waiting, splat(0, U32))
    for first in range(0, waiting, step):
        index, keep, left, group = load(indices + first, 2), splat(-1, U32), load(undecided + first), 2
        while group < 16 and threshold << 4 * group != 0 and any_lane(left != 0):
            keep, left = _compare(planes(index, group, seed), group, threshold, keep, left)
            group += 1
        store(undecided + first, keep)
    for position in range(waiting):
        words[pending[position]] &= undecided[position]


@routine
def no_errand(errand: Any, first: int) -> None:
    """A `meanwhile` for those who have nothing to do."""


@routine
def decide_words(
    words: Any, count: int, call: Any, buffers: Any, scratch: int, meanwhile: Any, errand: Any, planes: Any
) -> None:
    """Fill `words` with the mask words whose indices lie in the scratch, and a vector beyond with junk.

    `meanwhile(errand, first)` is called before each vector of words, if any are drawn. Memory traffic put
    there overlaps with the arithmetic.
    """
    lists = pointer(U64, scratch + buffers.indices), pointer(U32, scratch + buffers.undecided)
    if call.threshold == 0:  # p=0, or p=1 with its threshold of 2**64
        fill_bytes(words, 255 if call.keep_scale != 0 else 0, 4 * count)
    elif call.threshold << 4 == 0:
        _start_words(words, count, call, lists, meanwhile, errand, planes, NO)
    else:
        _start_words(words, count, call, lists, meanwhile, errand, planes, YES)
        if call.threshold << 8 != 0:
            _finish_words(words, count, call, lists, pointer(U32, scratch + buffers.pending), planes)


@routine
def list_words(indices: Any, listed: int, start: int, count: int) -> int:
    """Add the words that hold `count` elements from stream index `start`. Return the new total."""
    first = start >> 5
    words, done = ((start + count - 1) >> 5) - first + 1, 0
    while done < words:
        model = splat(first + done, I64)
        store(indices + (listed + done), model + positions(model))
        done += lanes(model)
    return listed + words
