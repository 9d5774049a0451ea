"""The thread setting, and the two kinds of team: keepbit's own pool, and a framework's OpenMP threads."""

import ctypes
import functools
import importlib
import os
import threading
from typing import Any

from keepbit._contract.scalars import check_integer
from keepbit._cpu import records
from keepbit._cpu.cache import function_address, provide_symbol
from keepbit._cpu.compile_thread import run_undisturbed
from keepbit._cpu.threads.records import HELPER_BYTES, IDLE, MAX_THREADS, Helper, Job, Team
from keepbit._strides import replay

_WORD = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _WORD, _WORD)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_allocate = ctypes.PYFUNCTYPE(_WORD, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))

# Neither is ever freed: helpers and compiled JAX programs hold these addresses until the process ends.
_POOL: int = _allocate(MAX_THREADS, HELPER_BYTES)
_DEFAULT_TEAM: int = _allocate(1, records.size_of(Team))

ALONE = records.pack_flat(Team(threads=1, work=0, openmp=0, pool=0))

_lock = threading.Lock()
chosen: int | None = None  # by `set_num_threads`
_teams: dict[tuple[int, int], Any] = {}
_started = 0
_forked = False


def _after_fork() -> None:
    global _lock, _started, _forked
    _lock, _started, _forked = threading.Lock(), 0, True
    ctypes.memset(_POOL, 0, MAX_THREADS * HELPER_BYTES)
    for cached in (default_team, _default_threads):
        cached.cache_clear()
    # A prepared call holds its team. One that outlives the cache, in an autograd graph, runs alone.
    replay.forget()
    while _teams:
        _teams.popitem()[1].raw = ALONE


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def set_num_threads(n: int) -> None:
    """Use `n` threads for CPU work from now on, in every front end."""
    global chosen
    if not 1 <= (count := check_integer("n", n, "an int, the number of threads")) <= MAX_THREADS:
        raise ValueError(f"n is {count}; the number of threads must be from 1 to {MAX_THREADS}")
    chosen = count
    in_use = default_team.cache_info().currsize
    default_team.cache_clear()
    if in_use:  # compiled JAX programs read the team without passing through Python
        default_team()


def get_num_threads() -> int:
    """The number given to `set_num_threads`, or else `OMP_NUM_THREADS`, or else the cores that can be used.

    Those are the cores open to this process, up to its container's CPU quota. Until `set_num_threads` is
    called, `keepbit.torch` follows `torch.get_num_threads()` instead.
    """
    return chosen or _default_threads()[0]


def threads_and_origin() -> tuple[int, str]:
    return (chosen, "set_num_threads") if chosen else _default_threads()


@functools.cache
def _default_threads() -> tuple[int, str]:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return min(int(outermost), MAX_THREADS), "OMP_NUM_THREADS"
    cores = run_undisturbed(lambda: importlib.import_module("joblib").cpu_count())  # a slow import
    return min(cores, MAX_THREADS), "the cores open to this process"


def runner_address(name: str, *parameters: type) -> int:
    for symbol in ("PyThread_acquire_lock", "PyThread_release_lock"):
        provide_symbol(symbol, ctypes.cast(getattr(ctypes.pythonapi, symbol), _WORD).value or 0)
    return function_address("threads.kernel", name, parameters)


def _held_lock() -> int:
    lock: int = _new_lock()
    _acquire(lock, 1)
    return lock


def _start_helpers(count: int) -> None:
    global _started
    serve = runner_address("serve", Helper)
    with _lock:
        while _started < count:
            place = _POOL + _started * HELPER_BYTES
            # Counted first, so that an interrupt can never lead to two threads on one record. A helper
            # that fails to start does no harm: callers take back the jobs that nobody picks up.
            _started += 1
            helper = records.pack_flat(Helper(mailbox=0, asleep=0, wake=_held_lock(), done=_held_lock()))
            ctypes.memmove(place, helper, len(helper))
            ctypes.c_int64.from_address(place + records.field_offset(Helper, "mailbox")).value = IDLE
            _start_thread(serve, place)


def _team(threads: int, openmp: int) -> Any:
    if threads == 1:
        return ALONE
    if _forked:  # the parent's OpenMP threads are gone, and waiting for them would hang
        openmp = 0
    if not openmp:
        _start_helpers(threads - 1)
    team = records.pack_flat(Team(threads, runner_address("work", Job), openmp, _POOL))
    return _teams.setdefault((threads, openmp), ctypes.create_string_buffer(team))


@functools.cache
def default_team() -> ctypes.c_void_p:
    """The address of the team for NumPy and JAX. It never moves, and follows `set_num_threads`."""
    threads = get_num_threads()
    if threads > 1:
        _start_helpers(threads - 1)
    team = records.pack_flat(Team(threads, runner_address("work", Job), 0, _POOL))
    ctypes.memmove(_DEFAULT_TEAM, team, len(team))
    return _WORD(_DEFAULT_TEAM)


def framework_threads(threads: int) -> int:
    """The framework's own `threads`, unless `set_num_threads` was called."""
    return chosen or min(threads, MAX_THREADS)


def framework_team(threads: int, openmp: int) -> Any:
    """Share the framework's threads where their number is right, since two pools fight over the cores.

    `openmp` is the address of its `OpenMP` record, or 0.
    """
    wanted = framework_threads(threads)
    return _team(wanted, openmp if wanted == threads else 0)
