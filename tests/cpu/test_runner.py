"""The runner, with kernels that report how they were called."""

import ctypes
import functools
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch
from keepbit._cpu import records
from keepbit._cpu.program import Launch, Program, bind
from keepbit._cpu.schedule import AnyPlan, schedule
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.memory import pointer
from keepbit._cpu.simd.system import atomic_add, atomic_load, call_c, pause
from keepbit._cpu.simd.values import I64
from keepbit._cpu.threads.records import Scratch
from keepbit._cpu.threads.teams import _team
from keepbit.torch._runtime.openmp import OPENMP
from tests.cpu.native import as_function

TEAMS = pytest.mark.parametrize("openmp", [0, OPENMP], ids=["pool", "openmp"])
THREAD_ID = "GetCurrentThreadId" if sys.platform == "win32" else "pthread_self"


class Report(NamedTuple):
    counter: int
    rows: int
    meeting: int  # so many chunks wait for one another, which takes as many threads


@routine
def _report(plan, call, chunk, scratch):
    counter, row, turns = pointer(I64, call.counter), pointer(I64, call.rows) + 5 * chunk, 0
    row[0] = atomic_add(counter, 1)
    while atomic_load(counter) < call.meeting and turns < 500_000_000:
        pause()
        turns += 1
    row[1], row[2], row[3], row[4] = scratch.own, scratch.shared, call_c(THREAD_ID), scratch.next_chunk


@functools.cache
def _kernel():
    return ctypes.cast(as_function(_report, [AnyPlan, Report, int, Scratch]), ctypes.c_void_p).value


def _run(chunks, team, meeting=0, own_bytes=100):
    counter, rows = np.zeros(1, np.int64), np.full((sum(chunks), 5), -1, np.int64)
    program = Program(_kernel(), records.pack(AnyPlan(schedule(chunks, own_bytes, 1000))))
    bind(Launch(program, Report(counter.ctypes.data, rows.ctypes.data, meeting)), team, [], id)(0, [])
    return rows.T


@TEAMS
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_chunk_runs_once_and_passes_keep_their_order(threads, openmp):
    order = _run([300, 0, 1, 200], _team(threads, openmp))[0]
    passes = [sorted(part) for part in np.split(order, [300, 301])]
    assert passes == [list(range(300)), [300], list(range(301, 501))]


@TEAMS
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_chunk_is_told_the_next_that_its_thread_takes_in_the_pass(threads, openmp):
    order, own, _, _, told = _run([300, 200], _team(threads, openmp))
    for chunks in np.split(np.arange(500), [300]):
        # A thread that stalls while the others finish the pass finds no next chunk, and stops.
        assert np.count_nonzero(told[chunks[:-50]] < 0) < threads
        for scratch in set(own[chunks]):
            taken = sorted(chunks[own[chunks] == scratch], key=order.__getitem__)
            assert all(told[chunk] >= 0 for chunk in taken[:-1] if chunk < chunks[-50])
            assert all(
                told[chunk] in (-1, later) for chunk, later in zip(taken, [*taken[1:], -1], strict=True)
            )


@TEAMS
def test_threads_work_at_once_in_scratch_of_their_own(openmp):
    _, own, shared, threads, _ = _run([3], _team(3, openmp), meeting=3)
    assert len(set(threads)) == 3
    assert threading.get_ident() in threads
    assert len(set(shared)) == 1
    assert np.all(np.diff(np.sort([shared[0] + 900, *own])) >= 100)
    assert not np.any(np.r_[own, shared] % 64)


def test_sleeping_helpers_wake():
    for _ in range(20):
        threading.Event().wait(0.002)
        assert len(set(_run([2], _team(2, 0), meeting=2)[3])) == 2


def test_scratch_that_cannot_be_had_is_an_error():
    with pytest.raises(MemoryError, match="scratch"):
        _run([2], _team(2, 0), own_bytes=2**61)


def test_pytorch_still_shows_its_openmp():
    assert (OPENMP != 0) == torch.backends.openmp.is_available()


@pytest.mark.skipif(not OPENMP, reason="this PyTorch has no OpenMP")
def test_openmp_s_threads_serve_and_pytorch_keeps_its_count():
    threads = torch.get_num_threads()
    on_openmp = set(_run([threads + 1], _team(threads + 1, OPENMP), meeting=threads + 1)[3])
    on_pool = set(_run([threads + 1], _team(threads + 1, 0), meeting=threads + 1)[3])
    assert len(on_openmp) == threads + 1
    assert on_openmp & on_pool == {threading.get_ident()}
    assert torch.get_num_threads() == threads


def test_workers_follow_the_callers_flushing():
    tiny = np.full(2**21, 1e-40, np.float32)
    calls = (
        lambda: keepbit.dropout(tiny, 0.5, seed=1),
        lambda: keepbit.torch.dropout(torch.from_numpy(tiny), 0.5, seed=1).numpy(),
    )
    for call in calls:
        kept = np.count_nonzero(call().view(np.int32))
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush subnormals")
        try:
            flushed = call()
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.view(np.int32).any()
        assert np.count_nonzero(call().view(np.int32)) == kept > 2**19
