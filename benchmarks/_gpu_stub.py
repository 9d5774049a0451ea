"""A CUDA driver library whose functions succeed and do nothing, so that Triton's launcher runs anywhere."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia

from ._gpu_compile import SHARED_BYTES, TARGETS
from .harness import in_fresh_process

_DEFINED = f"""
typedef unsigned long long Handle;
void (*watcher)(const unsigned *grid, Handle function, void **parameters);
static Handle functions;
int cuCtxGetCurrent(Handle *context) {{ *context = 1; return 0; }}
int cuDeviceGetAttribute(int *value) {{ *value = {SHARED_BYTES["sm_90"]}; return 0; }}
int cuFuncGetAttribute(int *value) {{ *value = 1024; return 0; }}
int cuModuleGetFunction(Handle *function) {{ *function = ++functions; return 0; }}
int cuPointerGetAttribute(Handle *found, int which, Handle address) {{ *found = address; return 0; }}
int cuLaunchKernelEx(const unsigned *grid, Handle function, void **parameters) {{
    if (watcher) watcher(grid, function, parameters);
    return 0;
}}
"""
_WATCHER = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)


def _build(folder: str) -> None:
    # Triton's C names some functions through macros of `cuda.h`, which add a version.
    used = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = {name + version for name in re.findall(r"\bcu[A-Z]\w+", used) for version in ("", "_v2")}
    idle = [f"int {name}(void) {{ return 0; }}" for name in sorted(names) if f" {name}(" not in _DEFINED]
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
    source = "\n".join([_DEFINED, *idle])
    subprocess.run([*command, "-o", f"{folder}/libcuda.so.1"], input=source, text=True, check=True)


def _with_stub(function: Callable[[], Any]) -> Any:
    import torch

    from keepbit.torch._runtime import backend, launch

    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: -1, lambda device: 0  # as a CPU tensor has
    driver.get_current_target = lambda: TARGETS["sm_90"]
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(launch, "backend_for", lambda on_cuda: backend._bind_on_gpu),
        mock.patch.object(
            launch, "empty_on_cpu", lambda *layout: launch._empty_on(torch.device("cpu"), *layout)
        ),
        mock.patch.object(torch.cuda, "device", mock.MagicMock()),
    ):
        return function()


def on_a_stub_driver(function: Callable[[], Any]) -> Any:
    """Call `function` in a new process, where CPU tensors go the way of CUDA's, and no kernel runs."""
    with tempfile.TemporaryDirectory() as folder:
        _build(folder)
        searched = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        paths = {"TRITON_LIBCUDA_PATH": folder, "LD_LIBRARY_PATH": searched}
        with mock.patch.dict(os.environ, paths, TRITON_INTERPRET="0"):
            return in_fresh_process(_with_stub, function)


def reaching_the_driver(call: Callable[[], object], kernels: list[Any]) -> list[tuple[Any, ...]]:
    """The kernel, the grid and the parameters' bytes of each launch. `kernels` are Triton's functions."""
    launches = []

    @_WATCHER
    def watcher(grid: Any, function: int, parameters: Any) -> None:
        loaded = (each for kernel in kernels for each in kernel.device_caches[-1][0].values())
        kernel = next(each for each in loaded if each.function == function)
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        values = tuple(ctypes.string_at(parameters[at], size) for at, size in enumerate(sizes))
        launches.append((kernel.hash, tuple(grid[:3]), values))

    slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "watcher")
    slot.value = ctypes.cast(watcher, ctypes.c_void_p).value
    try:
        call()
    finally:
        slot.value = None
    return launches
