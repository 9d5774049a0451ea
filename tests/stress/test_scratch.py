"""The same call gives the same bits, whatever its scratch held and in whichever order its chunks run.

Threads and malloc decide both by chance, so a runner in Python takes their place here.
"""

import ctypes
import itertools
import random
import struct

import numpy as np
import pytest

import keepbit
from keepbit._cpu import program, records
from keepbit._cpu.schedule import CACHE_LINE
from keepbit._cpu.threads import teams
from keepbit._cpu.threads.records import Scratch
from keepbit._strides import replay
from tests.stress import calls
from tests.stress.draws import Draws
from tests.stress.guards import Arena
from tests.stress.test_linear import check_calls

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)
# As flags and as floats of either size: hidden and 0, shown and NaN, -inf, and anything.
LEFTOVERS = [
    bytes(8),
    b"\xff" * 8,
    struct.pack("ff", -np.inf, -np.inf),
    struct.pack("d", -np.inf),
    random.Random(0).randbytes(4096),
]


class Runner:
    leftover, order = LEFTOVERS[0], staticmethod(list)

    def _dirty(self, size):
        memory = np.empty(size + CACHE_LINE, np.uint8)
        memory = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        memory[:] = np.frombuffer(self.leftover * (size // len(self.leftover) + 1), np.uint8, size)
        return memory

    def __call__(self, kernel, plan, call, team):
        (schedule,) = struct.unpack_from("q", plan)
        passes, ends_offset, own_bytes, shared_bytes = struct.unpack_from("4q", plan, schedule)
        ends, shared = (
            struct.unpack_from(f"{passes}q", plan, schedule + ends_offset),
            self._dirty(shared_bytes),
        )
        for first, end in zip((0, *ends), ends, strict=False):
            for chunk, next_chunk in itertools.pairwise([*self.order(range(first, end)), -1]):
                own = self._dirty(own_bytes)
                scratch = records.pack_flat(Scratch(own.ctypes.data, shared.ctypes.data, next_chunk))
                _KERNEL(kernel.value)(plan, call, chunk, scratch)
        return 0


@pytest.fixture
def runner(monkeypatch):
    runner = Runner()
    monkeypatch.setattr(program, "native_runner", lambda: runner)
    monkeypatch.setattr(teams, "chosen", None)
    replay.forget()
    yield runner
    replay.forget()
    teams.default_team.cache_clear()


def _bits(result):
    if isinstance(result, tuple):
        return list(map(_bits, result))
    if isinstance(result, keepbit.BitMask):
        return result.bits.tobytes()
    return None if result is None else np.where(result != result, np.nan, result).tobytes()


def is_repeatable(runner, call):
    outcomes = []
    for number, runner.leftover in enumerate(LEFTOVERS):
        runner.order = reversed if number % 2 else list
        outcomes.append(_bits(call()))
    return all(outcome == outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("mask", ["where", "bias"])
def test_attention_whose_last_vector_of_keys_is_partial_and_hidden(runner, mask):
    numbers = np.random.default_rng(0)
    for keys in range(17, 100, 4):
        q, k, v = (numbers.standard_normal((rows, 2), np.float32) for rows in (20, keys, keys))
        shown = np.arange(keys) < keys - 1
        masks = {"where": shown} if mask == "where" else {"bias": np.where(shown, 0, -np.inf)}
        assert is_repeatable(runner, lambda: keepbit.attention(q, k, v, **masks)), keys  # noqa: B023


@pytest.mark.parametrize(
    ("floats", "count"),
    [
        (["float32"], 400),
        pytest.param(["float16", "bfloat16", "float32", "float64"], 5000, marks=pytest.mark.stress),
    ],
)
def test_random_calls_of_every_operator(runner, floats, count):
    source = random.Random()
    draw = Draws(source, Arena(source), floats)

    def call(number):
        source.seed(number)
        draw.arena.clear()
        keepbit.set_num_threads(draw.pick((1, 2, 3, 5)))
        name, arguments, _ = draw.pick(calls.ALL)(draw)
        return calls.call(draw, name, arguments)

    assert [number for number in range(count) if not is_repeatable(runner, lambda: call(number))] == []  # noqa: B023


@pytest.mark.parametrize("leftover", LEFTOVERS, ids=range(len(LEFTOVERS)))
def test_the_narrow_linear_layer(runner, leftover):
    runner.leftover, runner.order = leftover, reversed
    check_calls(10)
