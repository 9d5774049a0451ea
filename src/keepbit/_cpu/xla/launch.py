"""Requests for the handler, and the registry in which it finds their kernels.

An executable can outlive its process, in JAX's compilation cache for one. So a request names its kernel
by a hash, and only the registry knows addresses.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Sequence

from keepbit._cpu import records
from keepbit._cpu.cache import fingerprint, function_address, provide_symbol
from keepbit._cpu.program import Launch, run_address
from keepbit._cpu.threads.teams import default_team
from keepbit._cpu.xla import records as xla

_UNKNOWN_KERNEL = (
    b"keepbit: this executable calls a kernel that this process has not loaded; it was compiled in another "
    b"process, so lower the function here too, or move it with jax.export\0"
)
_NO_MEMORY = b"keepbit: could not allocate a kernel's scratch memory\0"

_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
_lock = threading.RLock()
_registered: dict[int, int] = {}


def _keep_for_good(data: bytes) -> int:
    """Never freed, since XLA's threads may still be at work while Python exits."""
    place: int = _allocate(len(data))
    ctypes.memmove(place, data, len(data))
    return place


@functools.cache
def _registry() -> int:
    messages = _keep_for_good(_UNKNOWN_KERNEL), _keep_for_good(_NO_MEMORY)
    registry = xla.Registry(run_address(), default_team().value or 0, 0, *messages)
    place = _keep_for_good(records.pack_flat(registry))
    provide_symbol(xla.REGISTRY_SYMBOL, place)
    return place


def handler_address() -> int:
    with _lock:
        _registry()
        return function_address("xla.kernel", "handle", (xla.CallFrame,))


def _register(name: str, kernel: int) -> int:
    # With the source's fingerprint in the key, a plan from another version never meets this one's kernel.
    key = int.from_bytes(hashlib.sha256(f"{name} {fingerprint()}".encode()).digest()[:8], signed=True)
    with _lock:
        if key not in _registered:
            # The entry is whole before one store makes it the head, so a running handler needs no lock.
            place = _registry() + records.field_offset(xla.Registry, "newest_kernel")
            newest = ctypes.c_int64.from_address(place)
            newest.value = _keep_for_good(records.pack_flat(xla.KnownKernel(key, kernel, newest.value)))
        if _registered.setdefault(key, kernel) != kernel:
            raise RuntimeError(f"two kernels are both named {name!r}; give each a name of its own")
    return key


def _words(packed: bytes) -> tuple[int, ...]:
    return tuple(memoryview(packed).cast("q"))


def make_request(
    launch: Launch, arrays: Sequence[str], numbers: Sequence[str], results: Sequence[str]
) -> bytes:
    """The three lists say which fields of the call get XLA's arguments, in order, and its results."""
    program, call = launch
    packed = records.pack_flat(call)
    if len(packed) > xla.MAX_CALL_BYTES:
        raise ValueError(f"{type(call).__name__} takes {len(packed)} bytes; raise MAX_CALL_BYTES")
    request = xla.Request(
        kernel_key=_register(program.name, program.kernel),
        plan=_words(program.plan),
        call=_words(packed),
        call_bytes=len(packed),
        arrays=len(arrays),
        argument_fields=tuple(map(call._fields.index, (*arrays, *numbers))),
        result_fields=tuple(map(call._fields.index, results)),
    )
    return records.pack(request)
