"""Kernels compile on first use, and their machine code is kept on disk.

A file's name holds a hash of all the kernel source and of the processor, and its first bytes a hash of the
rest. So a stale file is never found, and a damaged one is compiled again.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from keepbit._cpu.compile_thread import run_undisturbed

_KERNEL_LAYERS = "_cpu", "_operators", "_formulas", "_strides", "_contract"  # no kernel can import another
_SYMBOL = "keepbit_entry"
_addresses: dict[tuple[str, str, tuple[type, ...], str | None], int] = {}


def _source_hash() -> bytes | None:
    """None if the package is not installed as source files."""
    package = Path(__file__).parents[1]
    paths = sorted(path for layer in _KERNEL_LAYERS for path in (package / layer).rglob("*.py"))
    contents = [path.read_bytes() for path in paths if path.is_file()]
    return hashlib.sha256(b"\0".join(contents)).digest() if contents else None


# Taken on import, since an upgrade may replace the files under a running process. Source that cannot be
# found matches no other.
_SOURCE = _source_hash() or os.urandom(32)


def cache_folder() -> Path:
    if chosen := os.environ.get("KEEPBIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    # A container's user may have no home. Then platformdirs raises, or in older releases leaves the "~".
    with contextlib.suppress(RuntimeError, OSError):
        if (usual := platformdirs.user_cache_path("keepbit", appauthor=False)).is_absolute():
            return usual
    return Path(os.devnull, "keepbit")  # which cannot be made


@functools.cache
def fingerprint() -> str:
    """A hash of the processor, the compiler, and all the source that shapes a kernel or its plan."""
    from keepbit._cpu.simd import target

    return hashlib.sha256(target.IDENTITY.encode() + _SOURCE).hexdigest()[:24]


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


@functools.cache
def _announce_compiling(process: int) -> None:
    """Once in each process, a forked one too."""
    logging.getLogger("keepbit.compile").warning(
        "keepbit is compiling CPU kernels, which takes a few seconds for each; its cache folder is %s",
        cache_folder(),
    )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The compiler's objects mostly live on, and searching them would add a sixth to a first call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        _announce_compiling(os.getpid())
        with _collector_paused():
            object_code = _compile(module, name, parameters, dtype)
        if _source_hash() == _SOURCE:  # kernels are imported late, perhaps from newer files
            _write(path, object_code)
    return target.load_function(object_code, _SYMBOL)


def function_address(module: str, name: str, parameters: tuple[type, ...], dtype: str | None = None) -> int:
    """The routine `name` of `keepbit._cpu.<module>`, as a C function of 64-bit words.

    Each parameter is `int`, or the class of a record that it points to. With `dtype`, the routine also
    gets that element type, last.
    """
    key = module, name, parameters, dtype

    def load_once() -> None:
        if key not in _addresses:
            _addresses[key] = _load(*key)

    if key not in _addresses:
        run_undisturbed(load_once)
    return _addresses[key]


@functools.cache
def provide_symbol(name: str, address: int) -> None:
    """Let kernels refer to something that the dynamic linker may not show them."""

    def add() -> None:
        from keepbit._cpu.simd import target

        target.add_symbol(name, address)

    run_undisturbed(add)
