"""A compiled routine with its plan and its call, and running one."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from keepbit._contract.arrays import FLOATS
from keepbit._cpu import records
from keepbit._cpu.cache import function_address
from keepbit._cpu.schedule import AnyPlan, scratch_error
from keepbit._cpu.threads.records import Scratch, Team
from keepbit._cpu.threads.teams import runner_address

Run = Callable[[Any, list[Any]], None]  # takes the seed, and the arrays


class Routine(NamedTuple):
    """Declares a C function `(plan, call, chunk, scratch)`, which is compiled once for each type."""

    module: str  # under `keepbit._cpu`. It is named, because importing it loads Numba.
    name: str
    plan: Callable[..., Any]  # makes the record that follows from shapes and strides alone
    call: type  # the record of all else: options, the seed, and an address for each array, by its name
    dtypes: tuple[str, ...] = FLOATS

    def address(self, dtype: str) -> int:
        plan_type = self.plan.__annotations__["return"]
        return function_address(self.module, self.name, (plan_type, self.call, int, Scratch), dtype)


class Program(NamedTuple):
    kernel: int  # the routine's address
    plan: bytes
    name: str = ""  # stands for the kernel in every process
    is_one_chunk: bool = False  # so it needs no team


class Launch(NamedTuple):
    """What a back end makes of a kernel's options and layouts. The front end fills in the rest of `call`."""

    program: Program
    call: Any


def make_program(routine: Routine, dtype: str, *arguments: Any) -> Program:
    """`arguments` are those of the routine's `plan`."""
    plan = routine.plan(*arguments)
    is_one_chunk = plan.schedule.pass_ends[-1] <= 1
    return Program(routine.address(dtype), records.pack(plan), f"{routine.name} {dtype}", is_one_chunk)


def run_address() -> int:
    """The native `run(kernel, plan, call, team)`, which returns 0 or the bytes of scratch that it lacked."""
    return runner_address("run", int, AnyPlan, int, Team)


@functools.cache
def native_runner() -> Callable[..., int]:
    """It takes bytes and `c_void_p`s. Declaring their types would double the cost of a call."""
    return ctypes.CFUNCTYPE(ctypes.c_int64)(run_address())


def _run(
    runner: Any, routine: Any, plan: bytes, team: Any, call: Any, packing: Any, seed: Any, arrays: Any
) -> None:
    address, pick, pack = packing
    fields = pick((int(seed or 0) % 2**64, *map(address, arrays), *call))
    if lacking := runner(routine, plan, pack(*fields), team):
        raise scratch_error(lacking)


def bind(launch: Launch, team: Any, names: Sequence[str], address: Callable[[Any], int]) -> Run:
    """Each array's address goes into the call's field of its name. `team` is packed, or is a pointer."""
    program, call = launch
    sources = ["seed", *names, *call._fields]
    packing = address, itemgetter(*map(sources.index, call._fields)), records.head(call.__class__).pack
    routine = ctypes.c_void_p(program.kernel)
    return functools.partial(_run, native_runner(), routine, program.plan, team, tuple(call), packing)
