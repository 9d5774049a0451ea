"""Finding PyTorch's OpenMP, so that the CPU kernels can run on its threads."""

import ctypes
import sys

from keepbit._cpu import records
from keepbit._cpu.threads.records import OpenMP
from keepbit.torch._private.dispatch import NATIVE_LIBRARY


def _library() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        # Windows searches no dependencies for a symbol. Nothing is loaded here: a second OpenMP can abort.
        name = "libiomp5md.dll"
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(
            ("GetModuleHandleW", ctypes.windll.kernel32)
        )
        handle = find(name)
        return ctypes.CDLL(name, handle=handle) if handle else None
    # The search reaches what PyTorch links: libgomp, or on macOS libomp, which has GOMP_parallel too.
    return ctypes.CDLL(NATIVE_LIBRARY)


def _entry_points(library: ctypes.CDLL | None) -> OpenMP:
    names = "GOMP_parallel", "_vcomp_fork", "_vcomp_set_num_threads"
    return OpenMP._make(ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in names)


_FOUND = _entry_points(_library())
_RECORD = ctypes.create_string_buffer(records.pack_flat(_FOUND))
_USABLE = _FOUND.gomp_parallel or (_FOUND.vcomp_fork and _FOUND.vcomp_set_threads)

# The address of the record. 0 where PyTorch has no OpenMP, or hides it; keepbit's own pool serves then.
OPENMP = ctypes.addressof(_RECORD) if _USABLE else 0
