"""The mask stream, version 1: from word indices to mask words.

An element is kept if its random number is at least the threshold. Each lane compares the 32 elements of one
word, whose bits come in planes. One call of Philox makes a group of four planes, the highest group first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from keepbit._contract.dropout import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, STREAM_TAG
from keepbit._cpu.simd.bridge import hot_routine, routine, traced
from keepbit._cpu.simd.lanes import lanes, positions, select, splat, to_bits, trailing_zeros
from keepbit._cpu.simd.loops import vector_steps, when
from keepbit._cpu.simd.memory import load, pin, pointer, store
from keepbit._cpu.simd.shuffles import halves, join, swap_halves
from keepbit._cpu.simd.values import I64, U32, U64, Index, Pointer, Value, Vector, as_value
from keepbit._cpu.stream import StreamBuffers

_LOW = 0xFFFFFFFF
_BATCH = 64 // U32.lanes  # the registers whose lanes have a bit each in one number
_PAUSES = (2, 4, 6, 8)  # the rounds before which other work is done

# Traces other work for a share of a vector's words: from one lane up to another.
Interlude = Callable[[int, int], None]


class DrawingCall(Protocol):
    """The call of any kernel that draws. At `p=1`, `threshold` and `keep_scale` are both 0."""

    @property
    def seed(self) -> int: ...
    @property
    def threshold(self) -> int: ...
    @property
    def keep_scale(self) -> float: ...


class Rule(NamedTuple):
    """What decides an element. A loop would read a call's fields again after each store."""

    seed: Value
    threshold: Value
    keeps_any: Value


class Stream(NamedTuple):
    """Scratch in which mask words are first listed by index, and then drawn together."""

    indices: Pointer
    undecided: Pointer  # the elements whose planes so far equal the threshold's
    places: Pointer  # in `words`, of the words that `finish_words` works on
    verdicts: Pointer  # for those words, the elements that the latest group did not drop
    words: Pointer
    planes: Callable[..., list[Vector]]  # tests put their own in place of Philox's


def _no_interlude(start: int, end: int) -> None:
    pass


def _products(first: Vector, third: Vector) -> tuple[Vector, Vector]:
    return (first & _LOW) * PHILOX_MULTIPLIERS[0], (third & _LOW) * PHILOX_MULTIPLIERS[1]


def philox4x32_10(
    counter: list[Vector], key: list[Value], interlude: Interlude = _no_interlude
) -> list[Vector]:
    """Until the last round, each 32-bit word lives in a 64-bit lane with junk above it."""
    (first, second, third, fourth), share = counter, U32.lanes // len(_PAUSES)
    for number in range(9):
        if number in _PAUSES and interlude is not _no_interlude:
            pin(join([first, third]))
            interlude(share * _PAUSES.index(number), share * (_PAUSES.index(number) + 1))
        left, right = _products(first, third)
        first, third = (right >> 32) ^ (second ^ key[0]), swap_halves(left) ^ (fourth ^ key[1])
        second, fourth = right, left
        key = [part + step for part, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    (left_low, left_high), (right_low, right_high) = map(halves, _products(first, third))
    second, fourth = halves(second)[0], halves(fourth)[0]
    return [right_high ^ second ^ key[0], right_low, left_high ^ fourth ^ key[1], left_low]


def _philox_planes(index: Vector, groups: Sequence[Index], seed: Value, interlude: Interlude) -> list[Vector]:
    """The groups go through the rounds side by side, since one alone leaves the multipliers waiting."""
    indices = join([index] * len(groups))
    counter = [
        indices,
        indices >> 32,
        join([splat(group, index) for group in groups]),
        splat(STREAM_TAG, indices),
    ]
    words = philox4x32_10(counter, [seed.view(U64), seed.view(U64) >> 32], interlude)
    return [plane for group in zip(*(word.split() for word in words), strict=True) for plane in group]


def planes_of_word(word: Value, seed: Value) -> list[Vector]:
    """All 64 planes of one word. Plane `4 * group + n` is lane `group` of vector `n`."""
    like = splat(0, U64, 16 // U64.lanes)
    index = splat(word.view(U64), like)
    counter = [index, index >> 32, positions(like).view(U64), splat(STREAM_TAG, like)]
    return philox4x32_10(counter, [seed.view(U64), seed.view(U64) >> 32])


@traced
def stream_in(buffers: StreamBuffers, scratch: int) -> Stream:
    return Stream(
        indices=pointer(U64, scratch + buffers.indices),
        undecided=pointer(U32, scratch + buffers.undecided),
        places=pointer(U32, scratch + buffers.places),
        verdicts=pointer(U32, scratch + buffers.verdicts),
        words=pointer(U32, scratch + buffers.words),
        planes=_philox_planes,
    )


@traced
def rule_of(call: DrawingCall) -> Rule:
    return Rule(as_value(call.seed), as_value(call.threshold), as_value(call.keep_scale != 0))


@traced
def list_words(stream: Stream, listed: Index, start: Index, count: Index) -> Index:
    """Add the words that hold `count` elements from stream index `start`. Return the new total."""
    first, end = start >> 5, ((start + count - 1) >> 5) + 1  # rounding up could pass 2**63
    for step in vector_steps(I64, 0, end - first, registers=1):
        step.store(stream.indices + listed, first + step.at + positions(step.like))
    return listed + (end - first)


@traced
def _matters(rule: Rule, group: Index) -> Value:
    """Once the threshold has only zeros left, every element that is still undecided is kept."""
    return rule.threshold << 4 * group != 0


def _compare(planes: list[Vector], threshold: Value) -> tuple[Vector, Vector]:
    """Where these planes are at least the threshold's leading bits, and where they equal them."""
    at_least = equal = splat(-1, U32)
    for number in reversed(range(len(planes))):  # the highest plane that differs has the last word
        threshold_bit = (threshold << number) >> 63
        differs = planes[number] ^ threshold_bit
        at_least, equal = (differs & ~threshold_bit) | (~differs & at_least), equal & ~differs
    return at_least, equal


@traced
def start_words(stream: Stream, first: Index, rule: Rule, interlude: Interlude = _no_interlude) -> None:
    """Compare the first two groups of planes, for one vector of the listed words.

    Memory traffic in the `interlude` is spread through the arithmetic, and overlaps with it.
    """
    index = load(stream.indices + first, 2)

    def compare(groups: list[int], interlude: Interlude) -> None:
        planes = stream.planes(index, groups, rule.seed, interlude)
        keep, undecided = _compare(planes, rule.threshold)
        store(stream.words + first, keep)
        store(stream.undecided + first, undecided)

    with when(_matters(rule, 1)):
        compare([0, 1], interlude)
    with when(~_matters(rule, 1)):
        interlude(0, U32.lanes)
        store(stream.words + first, select(rule.keeps_any, splat(-1, U32), 0))
        with when(_matters(rule, 0)):
            compare([0], _no_interlude)


@traced
def _compare_group(stream: Stream, count: Index, rule: Rule, group: Value) -> None:
    for step in vector_steps(U32, 0, count, registers=1):
        planes = stream.planes(load(stream.indices + step.at, 2), [group], rule.seed, _no_interlude)
        at_least, equal = _compare(planes, rule.threshold << 4 * group)
        undecided = step.load(stream.undecided)
        step.store(stream.verdicts, at_least | ~undecided)
        step.store(stream.undecided, undecided & equal)


@routine
def _pack_undecided(stream: Stream, count: int, is_packed: bool) -> int:
    """Move the undecided words to the front of the lists, note their `places` in `words`, and count them."""
    indices, undecided, places, packed = stream.indices, stream.undecided, stream.places, 0
    for batch in range(0, count, 64):
        remaining = to_bits(load(undecided + batch, _BATCH) != 0)
        if count - batch < 64:
            remaining &= (1 << count - batch) - 1
        while remaining != 0:
            at = batch + trailing_zeros(remaining)
            indices[packed], undecided[packed] = indices[at], undecided[at]
            places[packed] = places[at] if is_packed else at
            packed, remaining = packed + 1, remaining & remaining - 1
    return packed


@hot_routine
def finish_words(stream: Stream, count: int, rule: Rule) -> None:
    """`start_words` settles 7 words in 8. The others are packed together, to work on them in full vectors."""
    group = 2
    while count > 0 and group < 16 and _matters(rule, group):
        count = _pack_undecided(stream, count, group > 2)
        _compare_group(stream, count, rule, group)
        for at in range(count):
            stream.words[stream.places[at]] &= stream.verdicts[at]
        group += 1


@hot_routine
def draw_words(stream: Stream, count: int, call: DrawingCall) -> None:
    """Fill `stream.words` with the `count` words that are listed, and a vector beyond with junk."""
    rule = rule_of(call)
    for first in range(0, count, lanes(U32)):
        start_words(stream, first, rule)
    finish_words(stream, count, rule)
