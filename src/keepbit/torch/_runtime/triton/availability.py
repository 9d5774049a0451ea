"""Whether Triton can launch a kernel on this system, and if not, what would help."""

import functools
import importlib
import re
import sys

import torch

from keepbit._contract.extras import install_advice

_OLDEST = (3, 6)
_OLDEST_NVIDIA = (8, 0)  # that Triton supports
BUILD_ADVICE = (
    "it needs the driver's library, a C compiler (install gcc or clang, or set CC), Python's C headers "
    "(python3-dev on Debian) and a cache folder that it can write to"
)


def triton_obstacle() -> str:
    """Empty if there is none."""
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "triton"):
            return f"Triton cannot be imported ({error}); install it again"
        if sys.platform == "linux":
            return f"Triton is not installed; {install_advice('gpu')}"
        return "Triton is not installed, and has wheels only for Linux; use Linux or WSL, or CPU tensors"
    version = getattr(triton, "__version__", "0.0")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return f"Triton is {version}; install {_OLDEST[0]}.{_OLDEST[1]} or later"
    if triton.knobs.runtime.interpret:
        return ""
    try:
        triton.runtime.driver.active.get_current_target()  # builds and loads Triton's link to the driver
    except Exception as error:  # Triton raises whatever its compiler, its loader or an `assert` does
        return f"Triton cannot reach the GPU's driver ({type(error).__name__}: {error}); {BUILD_ADVICE}"
    return ""


@functools.cache
def device_obstacle(device: torch.device) -> str:
    """For callers that have another way, and so need not try a device that Triton makes no promise for."""
    if obstacle := triton_obstacle():
        return obstacle
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if is_nvidia and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA:
        return "Triton supports no NVIDIA GPU below compute capability 8.0"
    return ""
