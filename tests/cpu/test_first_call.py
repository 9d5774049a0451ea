"""Whatever befalls a call that is compiling, the process survives and the next call works."""

import os
import shutil
import signal

import pytest

import keepbit
from keepbit._cpu import cache
from tests.cpu.native import output_of, start_python

PRELUDE = """
import atexit, logging, os, signal, sys, threading, time
{before}
import keepbit

keepbit.set_num_threads(1)
logging.getLogger("keepbit").setLevel("ERROR")

def call():
    print(keepbit.keep_mask(64, 0.1, seed=42).bits.tobytes().hex(), flush=True)

def when_numba_is_half_imported(action):
    class Finder:
        def find_spec(self, name, *_):
            if name == "numba.core.types":
                action()

    sys.meta_path.insert(0, Finder())

def call_in_a_daemon():
    reached = threading.Event()
    when_numba_is_half_imported(reached.set)
    threading.Thread(target=lambda: keepbit.keep_mask(64, 0.1, seed=42), daemon=True).start()
    reached.wait()
"""
BITS = "ffefbdfef7ffffff"


@pytest.fixture
def python(tmp_path):
    """Runs a script whose cache lacks only the runner, which is small."""
    keepbit.keep_mask(64, 0.1, seed=42)
    for path in cache.cache_folder().glob(f"*{cache.fingerprint()}*"):
        if not path.name.startswith("run-"):
            shutil.copy(path, tmp_path)
    return lambda script, before="": output_of(
        start_python(PRELUDE.format(before=before) + script, KEEPBIT_CACHE_DIR=str(tmp_path))
    )


def test_exit_waits_for_a_daemon_threads_compilation(python, tmp_path):
    assert python("call_in_a_daemon()") == ""
    assert list(tmp_path.glob("run-*"))


def test_during_exit_only_the_exiting_thread_compiles(python):
    handler = """
@atexit.register
def last():
    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
        thread.join()
    except RuntimeError:  # from Python 3.12 on
        pass
    call()
"""
    assert python("", before=handler) == BITS


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "error"), [("SIGINT", "KeyboardInterrupt"), ("SIGALRM", "TimeoutError")])
def test_a_signal_ends_the_call_at_once_and_the_next_works(python, name, error):
    script = f"""
def fail(*_):
    raise {error}

def interrupt():
    time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident, signal.{name})
    assert caught.wait(30)

caught = threading.Event()
signal.signal(signal.{name}, fail)
when_numba_is_half_imported(interrupt)
try:
    call()
except {error}:
    caught.set()
    call()
assert caught.is_set()
"""
    assert python(script) == BITS


def test_a_call_at_the_recursion_limit(python):
    script = """
def descend():
    try:
        descend()
    except RecursionError:  # tried with one more frame to spare each time
        call()

descend()
"""
    assert python(script) == BITS


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(python):
    script = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
signal.alarm(120)
call_in_a_daemon()
if os.fork() == 0:
    signal.alarm(120)
    call()
    os._exit(0)
assert os.wait()[1] == 0
call()
"""
    assert python(script).split() == [BITS, BITS]


def test_plain_calls_start_no_lazy_import_of_numpy(python):
    """A child that is forked during one would wait for it for ever."""
    script = """
import numpy
keepbit.dropout(numpy.ones(4, "float32"), seed=numpy.int64(1), return_mask=True)
print([name for name in ("numpy.ma", "numpy.random") if name in sys.modules])
"""
    python(script)  # Numba, which imports both, is not needed again
    assert python(script) == "[]"


def test_a_call_where_no_thread_can_start(python):
    script = """
def refuse(_):
    raise RuntimeError("can't start new thread")

threading.Thread.start = refuse
call()
"""
    assert python(script) == BITS
