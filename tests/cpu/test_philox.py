"""The generator's known answers, and the comparison when its words are forced."""

import functools

import numpy as np
import pytest

from keepbit._cpu import records
from keepbit._cpu.dropout.launch import DropoutCall, drop_rule
from keepbit._cpu.philox import draw_words, philox4x32_10, stream_in
from keepbit._cpu.simd.bridge import routine, traced
from keepbit._cpu.simd.lanes import lane, splat
from keepbit._cpu.simd.memory import pointer, read, write
from keepbit._cpu.simd.values import U32, U64
from keepbit._cpu.stream import StreamBuffers, stream_buffers
from tests.cpu.native import as_function

WORDS = 100


@traced
def _encrypt(words):
    counter = [splat(read(words, n), U64, 2) for n in range(4)]
    key = [read(words, n).to(U64) for n in (4, 5)]
    for position, word in enumerate(philox4x32_10(counter, key)):
        write(words, position, lane(word, U64.lanes))


@routine
def _philox(words):
    _encrypt(pointer(U32, words))


@pytest.mark.parametrize(
    ("counter_and_key", "expected"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_known_answers(counter_and_key, expected):
    words = np.array([int(word, 16) for word in counter_and_key.split()], np.uint32)
    as_function(_philox, [int])(words.ctypes.data)
    assert " ".join(f"{word:08x}" for word in words[:4]) == expected


def _forced_planes(index, groups, seed, interlude):
    """Planes that make the seed itself the random number of every element."""
    return [splat((seed << 4 * group + plane) >> 63, U32) for group in groups for plane in range(4)]


@traced
def _forced_stream(buffers, scratch):
    return stream_in(buffers, scratch)._replace(planes=_forced_planes)


@routine
def _decide(call, buffers, scratch):
    draw_words(_forced_stream(buffers, scratch), WORDS, call)


@functools.cache
def _compiled_decide():
    return as_function(_decide, [DropoutCall, StreamBuffers, int])


def _keeps(p, number):
    buffers, size = stream_buffers(WORDS)
    scratch = np.full(size, 0x5A, np.uint8)
    call = records.pack_flat(DropoutCall(*drop_rule(p), seed=number))
    _compiled_decide()(call, records.pack(buffers), scratch.ctypes.data)
    (word,) = set(scratch[buffers.words :].view(np.uint32)[:WORDS].tolist())
    return {0: False, 2**32 - 1: True}[word]


@pytest.mark.parametrize("number", [0, 2**64 - 1])
def test_the_ends_of_p_hold_for_the_ends_of_the_random_numbers(number):
    assert _keeps(0.0, number)
    assert not _keeps(1.0, number)


@pytest.mark.parametrize("p", [2.0**-64, 2.0**-40, 0.1, 0.25, 25 / 256, 0.5, 0.9, 1 - 2.0**-53])
def test_the_threshold_is_exact_through_all_64_planes(p):
    threshold = int(p * 2**64)
    assert [_keeps(p, number) for number in (0, threshold - 1)] == [False, False]
    assert [_keeps(p, number) for number in (threshold, threshold + 1, 2**64 - 1)] == [True, True, True]
