"""`keepbit info`."""

import platform
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from keepbit import __version__
from keepbit._cli.self_test import CHECKS
from keepbit._contract.extras import install_advice
from keepbit._cpu.cache import cache_folder, stored_count
from keepbit._cpu.threads.teams import threads_and_origin

# What each extra adds, and the packages that it needs.
_EXTRAS = {
    "torch": ("PyTorch", ["torch"]),
    "gpu": ("Triton kernels, for PyTorch on a GPU", ["torch", "triton"]),
    "transformers": ("Hugging Face Transformers", ["torch", "transformers"]),
    "pyg": ("PyTorch Geometric", ["torch", "torch-geometric"]),
    "jax": ("JAX", ["jax"]),
    "flax": ("Flax", ["jax", "flax"]),
}


def _versions(packages: list[str]) -> str:
    return ", ".join(f"{package} {version(package)}" for package in packages)


def _extra(extra: str) -> str:
    # Only metadata is read: importing a framework takes seconds, and JAX claims a GPU's memory.
    title, packages = _EXTRAS[extra]
    try:
        return f"{title}: installed ({_versions(packages)})"
    except PackageNotFoundError:
        return f"{title}: missing ({install_advice(extra)})"


def _show(title: str, *lines: object) -> None:
    for number, line in enumerate(lines):
        print(f"{'' if number else title:<14}{line}", flush=True)


def _passes(title: str, checks: dict[str, Callable[[], bool]]) -> bool:
    passed = True
    for number, (name, check) in enumerate(checks.items()):
        try:
            outcome = "ok" if check() else "FAILED (wrong result)"
        except Exception as error:  # the other checks still tell something
            outcome = f"FAILED ({type(error).__name__}: {error})"
        _show("" if number else title, f"{name}: {outcome}")
        passed &= outcome == "ok"
    return passed


def _check_gpu() -> int:
    if find_spec("torch") is None:
        print(
            f"keepbit reaches a GPU through PyTorch, which is missing; {install_advice('gpu')}",
            file=sys.stderr,
        )
        return 2
    from keepbit._cli import gpu

    if (device := gpu.find_device()) is None:
        print(f"PyTorch {version('torch')} finds no GPU; check its build, and the driver", file=sys.stderr)
        return 2
    _show("device", *gpu.describe(device))
    if not _passes("device test", gpu.checks(device)):
        return 1
    for number, line in enumerate(gpu.timings(device)):
        _show("" if number else "times", line)
    return 0


def run(with_gpu: bool) -> int:
    from keepbit._cpu.simd import target

    _show("keepbit", __version__)
    _show("python", platform.python_version())
    _show("libraries", _versions(["numpy", "numba", "llvmlite", "ml_dtypes", "joblib", "platformdirs"]))
    _show("processor", f"{target.CPU} ({target.TRIPLE})")
    _show("vector width", f"{target.VECTOR_BITS} bits")
    threads, origin = threads_and_origin()
    _show("threads", f"{threads} (from {origin})")
    _show("back ends", "CPU kernels: built in", *map(_extra, _EXTRAS))
    _show("cache folder", f"{cache_folder()} ({stored_count()} kernels for this version and processor)")
    if not _passes("self-test", CHECKS):
        return 1
    return _check_gpu() if with_gpu else 0
