"""Kernels compile on first use, and their machine code is kept on disk.

A file's name holds a hash of all the kernel source and of the processor, and its first bytes a hash of the
rest. So a stale file is never found, and a damaged one is compiled again.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_SYMBOL = "keepbit_entry"
_lock = threading.RLock()
_addresses: dict[tuple[str, str, tuple[type, ...], str | None], int] = {}

# A child must not inherit a compilation that is half done.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold the lock, and hold Ctrl-C back: Numba or llvmlite, once half imported, stays broken."""
    handler, held = signal.getsignal(signal.SIGINT), []
    holding = callable(handler) and threading.current_thread() is threading.main_thread()
    with _lock:
        if holding:
            signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
        try:
            yield
        finally:
            if holding:
                signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)


def cache_folder() -> Path:
    if chosen := os.environ.get("KEEPBIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "keepbit")


@functools.cache
def fingerprint() -> str:
    """A hash of the processor and of all the source that shapes a kernel or its plan."""
    from keepbit._cpu.simd import target

    digest = hashlib.sha256(target.IDENTITY.encode())
    for path in sorted([*_PACKAGE.glob("_cpu/**/*.py"), *_PACKAGE.glob("_layout/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def _path_of(name: str, dtype: str | None) -> Path:
    return cache_folder() / f"{name}-{dtype or 'any'}-{fingerprint()}.bin"


def stored_count() -> int:
    """The files in the cache that this version would use on this processor."""
    return len(list(cache_folder().glob(_path_of("*", "*").name)))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    object_code = stored[32:]
    return object_code if _checksum(path, object_code) == stored[:32] else None


def unstored() -> list[str]:
    """The kernels that this process has loaded, and that another process would have to compile again."""
    return [
        f"{name}-{dtype or 'any'}" for _, name, _, dtype in _addresses if _read(_path_of(name, dtype)) is None
    ]


def _checksum(path: Path, object_code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + object_code).digest()


def _write(path: Path, object_code: bytes) -> None:
    # Without a usable folder, each process compiles for itself.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, object_code) + object_code)
            draft.replace(path)


def _compile(module: str, name: str, parameters: Sequence[type], dtype: str | None) -> bytes:
    from keepbit._cpu.simd.compiler import compile_object
    from keepbit._cpu.simd.values import FLOAT_ELEMENTS

    routine = getattr(importlib.import_module(f"keepbit._cpu.{module}"), name)
    return compile_object(routine, _SYMBOL, parameters, *([FLOAT_ELEMENTS[dtype]] if dtype else []))


def _load(module: str, name: str, parameters: tuple[type, ...], dtype: str | None) -> int:
    from keepbit._cpu.simd import target

    path = _path_of(name, dtype)
    object_code = _read(path)
    if object_code is None:
        collecting = gc.isenabled()
        gc.disable()  # the compiler's objects mostly live on, and searching them takes a tenth of the time
        try:
            object_code = _compile(module, name, parameters, dtype)
        finally:
            if collecting:
                gc.enable()
        _write(path, object_code)
    return target.load_function(object_code, _SYMBOL)


def function_address(module: str, name: str, parameters: tuple[type, ...], dtype: str | None = None) -> int:
    """The routine `name` of `keepbit._cpu.<module>`, as a C function of 64-bit words.

    Each parameter is `int`, or the class of a record that it points to. With `dtype`, the routine also
    gets that element type, last.
    """
    if (key := (module, name, parameters, dtype)) not in _addresses:
        with _undisturbed():
            _addresses[key] = _addresses.get(key) or _load(*key)
    return _addresses[key]


@functools.cache
def provide_symbol(name: str, address: int) -> None:
    """Let kernels refer to something that the dynamic linker may not show them."""
    with _undisturbed():
        from keepbit._cpu.simd import target

        target.add_symbol(name, address)
