"""Keeps each suite's section of docs/benchmarks.md, with the machine that it was measured on."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
PACKAGES = ("numpy", "numba", "torch", "triton", "jax", "flax", "onnxruntime", "transformers", "peft")


def describe_machine(devices: Sequence[str]) -> str:
    """The hardware, and the version of each library that this process has loaded."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    # A virtual machine gives every generation of a processor the same name. LLVM tells them apart.
    kind = f"{platform.machine()}, {get_host_cpu_name()}"
    cpu = f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else 'a CPU'} ({kind})"
    versions = [f"{name} {version(name)}" for name in PACKAGES if name in sys.modules]
    return f"{', '.join([*devices, cpu])}; Python {platform.python_version()}, {', '.join(versions)}"


def foreign_cpu_seconds() -> float:
    """A clock that runs while other processes, or the host of this virtual machine, use our cores."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    user, nice, system, steal = 1, 2, 3, 8
    ticks = sum(int(line[kind]) for line in lines if line[0] in cores for kind in (user, nice, system, steal))
    own = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") - own.user - own.system - own.children_user - own.children_system


def with_section(page: str, suite: str, body: str) -> str:
    """`page` with `body` between the suite's markers, which are added at the end if it has none."""
    begin, end = f"<!-- begin {suite} -->", f"<!-- end {suite} -->"
    if begin not in page:
        page += f"\n## {suite}\n\n{begin}\n{end}\n"
    return f"{page[: page.index(begin)]}{begin}\n\n{body}\n\n{page[page.index(end) :]}"
