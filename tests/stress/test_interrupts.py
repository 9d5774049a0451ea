"""Ctrl-C leaves the library usable."""

import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import keepbit
from tests import cases, reference
from tests.stress.children import run_in_child


def interrupt(call, delay):
    """Repeat `call` until a SIGINT, sent after `delay` seconds, ends it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    deadline, has_begun = time.monotonic() + delay + 60, threading.Event()

    def send():
        has_begun.wait()  # on a busy machine, starting a thread can outlast the delay
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send).start()
    with pytest.raises(KeyboardInterrupt):
        has_begun.set()
        while time.monotonic() < deadline:
            call()


def assert_dropout_works():
    x = np.ones(300_000, np.float32)
    cases.assert_same_bits(keepbit.dropout(x, 0.1, seed=1), reference.dropout(x, 0.1, seed=1))


def interrupt_long_calls():
    keepbit.set_num_threads(3)
    x = np.random.default_rng(0).standard_normal((4, 2048, 64), np.float32)
    expected = keepbit.attention(x, x, x)
    for delay in (0.001, 0.02, 0.1):
        interrupt(lambda: keepbit.attention(x, x, x), delay)
        cases.assert_same_bits(keepbit.attention(x, x, x), expected)
    assert_dropout_works()


def test_during_a_long_call():
    run_in_child(interrupt_long_calls)


def interrupt_first_call(module, calls):
    """Interrupt at the given function call inside `module`, so that the place does not depend on timing."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    seen = itertools.count(1)

    def count_calls(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith(module) and next(seen) == calls:
            sys.setprofile(None)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.setprofile(count_calls)  # kernels compile on a thread of their own
    with pytest.raises(KeyboardInterrupt):
        assert_dropout_works()
    assert_dropout_works()


@pytest.mark.stress
@pytest.mark.parametrize(
    ("module", "calls"),
    [
        ("numba", 2000),
        ("numba.core.byteflow", 50),
        ("keepbit._cpu.dropout.kernel", 5),
        ("llvmlite.ir", 20_000),
    ],
)
def test_during_the_first_compile(tmp_path, module, calls):
    run_in_child(interrupt_first_call, module, calls, KEEPBIT_CACHE_DIR=str(tmp_path))
