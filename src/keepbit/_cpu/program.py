"""A kernel with its plan, and running one."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keepbit._cpu import records
from keepbit._cpu.cache import function_address
from keepbit._cpu.threads.records import Scratch, Team
from keepbit._cpu.threads.teams import runner_address
from keepbit._layout.schedule import AnyPlan

PLAN_CACHE_SIZE = 1024


class Program(NamedTuple):
    kernel: int  # the address of a C function (plan, call, chunk, scratch)
    plan: bytes


def make_program(module: str, name: str, dtype: str, plan: tuple[Any, ...], call: type) -> Program:
    kernel = function_address(module, name, (type(plan), call, int, Scratch), dtype)
    return Program(kernel, records.pack(plan))


def run_address() -> int:
    """The native `run(kernel, plan, call, team)`, which returns 0 or the bytes of scratch that it lacked."""
    return runner_address("run", int, AnyPlan, int, Team)


@functools.cache
def _runner() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(run_address())


def run(program: Program, call: tuple[Any, ...], team: int | bytes) -> None:
    if lacking := _runner()(program.kernel, program.plan, records.pack_flat(call), team):
        raise MemoryError(f"could not allocate {lacking} bytes of scratch memory; nothing was written")
