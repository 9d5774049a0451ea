"""The one place from which kernels start."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# AMD's grids hold under 2**32 threads, and a program has at most 1,024.
MAX_PROGRAMS = 2**22 - 1

_interpreter_lock = threading.Lock()


@contextlib.contextmanager
def _in_interpreter() -> Iterator[None]:
    # The interpreter keeps the running program in globals, and its NumPy warns of each NaN and overflow.
    with _interpreter_lock, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


def launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """Run `programs` programs of `kernel` on the current stream of `device`."""
    # Triton launches on the current device, wherever the tensors are.
    with _in_interpreter() if INTERPRETED else torch.cuda.device(device):
        for first in range(0, programs, MAX_PROGRAMS):
            grid = (min(MAX_PROGRAMS, programs - first),)
            # A product and a sum each round, as on every other back end. Only `tl.fma` fuses.
            kernel[grid](first_program=first, enable_fp_fusion=False, **arguments)


def index_type(wide: bool) -> tl.dtype:
    return tl.int64 if wide else tl.int32


@triton.jit
def program_index(first_program: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return first_program.to(INDEX) + tl.program_id(0)
