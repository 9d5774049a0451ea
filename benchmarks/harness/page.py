"""Keeps a suite's section of a page, with the machine that it was measured on."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

README = Path(__file__).parents[2] / "README.md"
PAGE = README.parent / "docs" / "benchmarks.md"
PACKAGES = ("numpy", "numba", "torch", "triton", "jax", "flax", "onnxruntime", "transformers", "peft")


def describe_processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    models, flags = re.findall(r"model name\s*: (.*)", info), info.split()
    # A virtual machine gives every generation of a processor the same name. LLVM tells them apart.
    generation = get_host_cpu_name().replace("znver", "Zen ")
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()
    model = models[0] if models else "a CPU"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} core{'s' * (cores > 1)} of {model} ({generation}, {vectors})"


def describe_machine(devices: Sequence[str]) -> str:
    """The hardware, and the version of each library that this process has loaded."""
    versions = [f"{name} {version(name)}" for name in PACKAGES if name in sys.modules]
    hardware = ", ".join([*devices, describe_processor()])
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"


def foreign_cpu_seconds() -> float:
    """A clock that runs while other processes, or the host of this virtual machine, use our cores."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    user, nice, system, steal = 1, 2, 3, 8
    ticks = sum(int(line[kind]) for line in lines if line[0] in cores for kind in (user, nice, system, steal))
    own = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") - own.user - own.system - own.children_user - own.children_system


def with_section(page: str, suite: str, body: str) -> str:
    """`page` with `body` between the suite's markers."""
    begin, end = f"<!-- begin {suite} -->", f"<!-- end {suite} -->"
    return f"{page[: page.index(begin)]}{begin}\n{body}\n{page[page.index(end) :]}"


def write_section(path: Path, suite: str, body: str) -> None:
    path.write_text(with_section(path.read_text("utf-8"), suite, body), "utf-8")
