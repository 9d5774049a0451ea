"""Numba and LLVM run on a thread of their own, out of reach of whatever befalls the caller.

Once half imported they stay broken, LLVM crashes if the process ends under it, and both fold constants in
the thread's floating-point mode. A new thread runs no signal handler, and has its own stack and mode.
"""

import atexit
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401 (joblib and Numba need these, which cannot be imported during exit)
import contextlib
import ctypes
import logging  # noqa: F401 (Numba takes its lock, so a fork must take ours first: the last hook runs first)
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from keepbit._cpu.schedule import FLOAT_MODE_BYTES

_T = TypeVar("_T")

_lock = threading.RLock()
_exiting_thread: int | None = None

# A child must not inherit a compilation that is half done.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@atexit.register
def _finish_before_exit() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while True:
        with contextlib.suppress(BaseException), _lock:  # through a second Ctrl-C too
            return


@contextlib.contextmanager
def _default_float_mode() -> Iterator[None]:
    if sys.platform == "win32":  # there a new thread does not inherit its creator's mode
        yield
        return
    libc, before = ctypes.CDLL(None), ctypes.create_string_buffer(FLOAT_MODE_BYTES)
    libc.fegetenv(before)
    try:  # FE_DFL_ENV is a macro: for a symbol's address on macOS, and for -1 on Linux
        libc.fesetenv(libc["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1))
        yield
    finally:
        libc.fesetenv(before)


def _started(thread: threading.Thread) -> bool:
    if _exiting_thread is not None or sys.is_finalizing():
        return False
    try:
        thread.start()
    except RecursionError:
        raise
    except RuntimeError:  # the system has no thread to spare, or Python 3.12's main thread has ended
        return False
    return True


def run_undisturbed(task: Callable[[], _T]) -> _T:
    """Run one `task` at a time. If the caller is interrupted, the task still runs to its end."""
    caller = threading.get_ident()
    results: list[_T] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            with _lock:
                if _exiting_thread not in (None, caller):
                    raise SystemExit  # ends a daemon thread quietly, as Python is about to
                with _default_float_mode():
                    results.append(task())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, name="keepbit-compile", daemon=True)
    if _started(thread):
        thread.join()
    else:
        attempt()
    if errors:
        raise errors.pop()
    return results[0]
