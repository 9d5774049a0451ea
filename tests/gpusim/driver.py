"""A stand-in for libcuda, through which Triton's own launcher reaches the simulator."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from . import native, ptx, storages
from .program import Program
from .settings import Settings, from_environment

_DEFINED = """
typedef unsigned long long Handle;
int (*launcher)(const unsigned *config, Handle function, void **parameters), shared_limit;
char message[900];  // Triton copies it into 1,024 bytes
enum { MOST_THREADS = 0, MOST_SHARED = 97 };  // attributes' numbers in `cuda.h`
static Handle functions;
int cuGetErrorString(int code, const char **text) { *text = message; return 0; }
int cuCtxGetCurrent(Handle *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *to, int which) { *to = which == MOST_SHARED ? shared_limit : 1; return 0; }
int cuFuncGetAttribute(int *to, int which) { *to = which == MOST_THREADS ? 1024 : 0; return 0; }
int cuModuleLoadData(Handle *module) { *module = 1; return 0; }
int cuModuleGetFunction(Handle *function) { *function = ++functions; return 0; }
int cuPointerGetAttribute(Handle *found, int which, Handle address) { *found = address; return 0; }
int cuLaunchKernelEx(const unsigned *config, Handle f, void **p) {
    return launcher ? launcher(config, f, p) : 0;
}
"""
_LAUNCHER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LAUNCH_FAILED = 719


def _build_library() -> Path:
    # Triton's C names some functions through macros of `cuda.h`, which add a version.
    used = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = {name + version for name in re.findall(r"\bcu[A-Z]\w+", used) for version in ("", "_v2")}
    idle = [f"int {name}(void) {{ return 0; }}" for name in sorted(names) if f" {name}(" not in _DEFINED]
    return native.build("\n".join([_DEFINED, *idle]), "libcuda.so.1")


@functools.lru_cache(maxsize=64)
def _program(text: str, fuse: bool) -> Program:
    return Program(ptx.parse(text), fuse)


class Device:
    """One for each process, which can load only one libcuda."""

    def __init__(self) -> None:
        path = _build_library()
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # later loads find it by its soname
        self.environment = {"TRITON_LIBCUDA_PATH": str(path.parent)}
        self.settings = Settings()
        self.sources: dict[int, str] = {}  # the PTX of each loaded function
        self.launches: list[
            tuple[int, list[int], list[int]]
        ] = []  # the function, grid and parameters of each
        self.lock, self.launcher = threading.Lock(), _LAUNCHER(self._launch)
        with mock.patch.dict(os.environ, self.environment):
            self.driver = nvidia.CudaDriver()
        # Triton keeps kernels and limits by device, so each model has a number. The first is a CPU tensor's.
        self.numbers: dict[tuple[int, int], int] = {}
        self.number = -1
        self.driver.get_current_device = lambda: self.number
        self.driver.get_current_stream = lambda device: 0
        self.driver.get_current_target = lambda: GPUTarget("cuda", self.settings.capability, 32)
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def adopt(self, settings: Settings) -> None:
        self.settings, model = settings, (settings.capability, settings.shared_bytes)
        self.number = self.numbers.setdefault(model, -1 - len(self.numbers))
        ctypes.c_int.in_dll(self.library, "shared_limit").value = settings.shared_bytes
        launcher = None if settings.idle else ctypes.cast(self.launcher, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self.library, "launcher").value = launcher

    def _loaded(self, module: int, function: int, name: str, files: Mapping[str, str], *_: Any) -> None:
        (path,) = (each for each in files.values() if each.endswith(".ptx"))
        self.sources[function] = Path(path).read_text()

    def _run(self, config: list[int], function: int, addresses: Any) -> None:
        program = _program(self.sources[function], bool(self.settings.fuse))
        *grid, threads, rows, layers, shared = config
        if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise ValueError(f"the grid {grid} is past CUDA's limits")
        if threads > 1024 or threads % 32 or rows * layers != 1 or shared > self.settings.shared_bytes:
            raise ValueError(f"no block has {threads}x{rows}x{layers} threads and {shared} shared bytes")
        parameters = program.kernel.parameters
        raws = (ctypes.string_at(addresses[at], each.size) for at, each in enumerate(parameters))
        values = [int.from_bytes(raw, "little") for raw in raws]
        pointers = [value for value, each in zip(values, parameters, strict=True) if each.is_pointer]
        self.launches.append((function, grid, values))
        program.run([*grid, threads, shared], values, storages.bounds(pointers), self.settings)

    def _launch(self, config: Any, function: int, addresses: Any) -> int:
        with self.lock:
            try:
                self._run(config[:7], function, addresses)
            except BaseException as error:  # none can cross C, so Triton raises it anew as a RuntimeError
                text = f"gpusim: {type(error).__name__}: {error}".encode()
                (ctypes.c_char * 900).in_dll(self.library, "message").value = text[:899]
                return _LAUNCH_FAILED
            return 0


_device = functools.cache(Device)


@functools.cache
def obstacle() -> str:
    """Why the simulator cannot run here. Empty if it can."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the GPU simulator needs Linux on x86-64"
    if not isinstance(triton.language.zeros, triton.JITFunction):
        return "Triton was imported under TRITON_INTERPRET=1, and so compiles nothing for the GPU simulator"
    if not _device.cache_info().currsize and "/libcuda.so" in Path("/proc/self/maps").read_text():
        return "this process has loaded NVIDIA's driver, which the GPU simulator would stand in for"
    try:
        native.build('#include "numbers.h"', "probe.so")
        _device()
    except (OSError, subprocess.CalledProcessError) as error:
        return f"the GPU simulator needs gcc 12 or later, and Python's C headers ({error})"
    return ""


@contextlib.contextmanager
def simulate(**changes: int) -> Iterator[Device]:
    """Run Triton's kernels on CPU tensors. `changes` are fields of `Settings`, until the block ends."""
    if obstacle():
        raise RuntimeError(obstacle())
    device = _device()
    with contextlib.ExitStack() as stack:
        is_nested = triton.runtime.driver._active is device.driver
        if is_nested:
            stack.callback(device.adopt, device.settings)
        else:
            device.launches.clear()
        device.adopt((device.settings if is_nested else from_environment())._replace(**changes))
        stack.enter_context(mock.patch.dict(os.environ, device.environment))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", device.driver))
        if not device.settings.idle:
            stack.enter_context(storages.watching())
        yield device
