"""The narrow linear layer's programs and calls."""

import functools
from typing import NamedTuple

from keepbit._cpu.program import PLAN_CACHE_SIZE, Program, make_program
from keepbit._cpu.records import Unsigned
from keepbit._layout.linear import plan_backward, plan_forward


class LinearCall(NamedTuple):
    """An array that is absent or not wanted has address 0."""

    threshold: Unsigned
    keep_scale: float
    seed: Unsigned
    x: int
    weight: int
    bits: int
    y: int = 0
    dy: int = 0
    dx: int = 0
    dweight: int = 0


@functools.lru_cache(PLAN_CACHE_SIZE)
def linear_program(rows: int, columns: int, rank: int) -> Program:
    return make_program("linear.kernel", "linear", "float32", plan_forward(rows, columns, rank), LinearCall)


@functools.lru_cache(PLAN_CACHE_SIZE)
def linear_backward_program(rows: int, columns: int, rank: int, wants_dweight: bool, threads: int) -> Program:
    plan = plan_backward(rows, columns, rank, wants_dweight, threads)
    return make_program("linear.kernel", "linear_backward", "float32", plan, LinearCall)
