"""Counts the bytes that autograd saves, and a process's peak memory."""

import ctypes
import gc
import multiprocessing
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch

Result = TypeVar("Result")

_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905


def saved_bytes(forward: Callable[[], object], *, excluding: Iterable[torch.Tensor] = ()) -> int:
    """The bytes of the distinct storages that `forward()` saves for backward, but for `excluding`'s."""
    storages: dict[int, torch.UntypedStorage] = {}  # Held, so that no address is used twice.

    def record(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    for tensor in excluding:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


class _HeapState(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS]


def _heap_bytes() -> int:
    gc.collect()
    state = ctypes.CFUNCTYPE(_HeapState)(("mallinfo2", ctypes.CDLL(None)))()
    return state.uordblks + state.hblkhd


def held_bytes(forward: Callable[[], object]) -> int:
    """The memory that `forward()`'s result keeps alive, by glibc's count. It needs no saved-tensor hook."""
    result = forward()
    with_result = _heap_bytes()
    del result
    return with_result - _heap_bytes()


def peak_resident_bytes() -> int:
    """The most memory that this process has held. (`ru_maxrss` would include its parent's.)"""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def peak_growth(call: Callable[[], object]) -> int:
    """How far `call()` raises this process's memory, at its peak. Use it in a fresh process."""
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to what is held now.
    before = peak_resident_bytes()
    call()
    return peak_resident_bytes() - before


def in_fresh_process(function: Callable[..., Result], *args: object) -> Result:
    """Calls a module-level function in a new interpreter, with the allocator's default settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *args).result()
