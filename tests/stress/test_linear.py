"""The narrow linear layer's kernels, on arrays beside guard pages."""

import random

import numpy as np
import pytest

from keepbit._cpu.dropout.launch import drop_rule
from keepbit._cpu.linear.launch import BACKWARD, FORWARD, LinearCall
from keepbit._cpu.program import Launch, bind, make_program
from keepbit._cpu.threads.teams import framework_team
from tests import reference
from tests.stress.children import OTHER_PROCESSORS, run_in_child
from tests.stress.guards import CHECKED_HEAP, Arena


def check_one_call(chance, arena):
    """Small whole numbers and a scale of 2 or 4 make every sum exact, in whatever order it is taken."""
    rows, rank = chance.randint(1, chance.choice([8, 130])), chance.randint(1, chance.choice([8, 64]))
    columns = 32 * chance.randint(1, chance.choice([10, 70]))
    if columns <= 128:
        rows *= chance.choice([1, 37])  # enough for several parts
    p, seed, threads = chance.choice([0.5, 0.75, 0.5, 1.0]), chance.getrandbits(64), chance.randint(1, 5)
    numbers = np.random.default_rng(seed)

    def filled(*shape):
        array = arena.empty(shape, "float32")
        array[...] = numbers.integers(-8, 9, shape)
        return array

    def addresses(**arrays):
        return {name: 0 if array is None else array.ctypes.data for name, array in arrays.items()}

    x, weight, y, dy = filled(rows, columns), filled(rank, columns), filled(rows, rank), filled(rows, rank)
    keep, bits = reference.keep_mask(x.shape, p, seed=seed), arena.empty(x.size // 8, "uint8")
    x[~keep] = chance.choice([np.nan, np.inf, 1.0])
    dropped, team = reference.apply_mask(x, keep, p), framework_team(threads, 0)

    for saved in (None, bits):
        call = LinearCall(*drop_rule(p), seed, **addresses(x=x, weight=weight, bits=saved, y=y))
        bind(Launch(make_program(FORWARD, "float32", rows, columns, rank), call), team, [], id)(seed, [])
        np.testing.assert_array_equal(y, dropped @ weight.T)
        y[...] = np.nan
    np.testing.assert_array_equal(bits, reference.pack(keep))

    for wants_dx, wants_dweight in ((True, True), (True, False), (False, True)):
        for_dx = {"weight": weight, "dx": filled(rows, columns)} if wants_dx else {"weight": None}
        for_dweight = {"x": x, "dweight": filled(rank, columns)} if wants_dweight else {"x": None}
        call = LinearCall(*drop_rule(p), 0, **addresses(bits=bits, dy=dy, **for_dx, **for_dweight))
        program = make_program(BACKWARD, "float32", rows, columns, rank, wants_dweight, threads)
        bind(Launch(program, call), team, [], id)(0, [])
        if wants_dx:
            np.testing.assert_array_equal(for_dx["dx"], reference.apply_mask(dy @ weight, keep, p))
        if wants_dweight:
            np.testing.assert_array_equal(for_dweight["dweight"], dy.T @ dropped)


def check_calls(count):
    chance = random.Random(0)
    arena = Arena(chance)
    for _ in range(count):
        arena.clear()
        check_one_call(chance, arena)


def test_random_calls():
    run_in_child(check_calls, 150, **CHECKED_HEAP)


@pytest.mark.stress
@pytest.mark.parametrize("setting", OTHER_PROCESSORS)
def test_other_processors(setting):
    name, value = setting.split("=")
    run_in_child(check_calls, 500, **CHECKED_HEAP, **{name: value})
