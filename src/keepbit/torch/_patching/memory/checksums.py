"""Telling whether memory holds the same values as before, in one read on PyTorch's threads."""

import ctypes
import functools
from typing import Any

from torch import Tensor

from keepbit._cpu.dropout import launch
from keepbit._cpu.program import Run, bind
from keepbit._cpu.threads.teams import framework_team
from keepbit.torch._arguments.tensors import DTYPE_NAMES
from keepbit.torch._runtime.backend import thread_counts
from keepbit.torch._runtime.openmp import OPENMP

_Sums = ctypes.c_char * launch.CHECKSUM_BYTES


@functools.lru_cache(64)
def _bound(dtype: Any, p: float, threads: int, _: Any) -> Run:
    call = launch.checksum(DTYPE_NAMES[dtype], p)
    return bind(call, framework_team(threads, OPENMP), ["x", "size", "bits", "out", "sums"], int)


def checksum(tensor: Tensor, bits: Tensor | None = None, p: float = 0.0, out: Tensor | None = None) -> int:
    """Of a dense float tensor's memory. With a bit for each element, of what dropout makes of it.

    The values that were summed are written to `out`, which has the tensor's size and type.
    """
    sums, places = _Sums(), [0 if each is None else each.data_ptr() for each in (bits, out)]
    run = _bound(tensor.dtype, p, *thread_counts())
    run(None, [tensor.data_ptr(), tensor.numel(), *places, ctypes.addressof(sums)])
    return hash(sums.raw)
