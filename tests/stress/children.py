"""Stress runs in child processes, which may crash, be capped or be interrupted."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
OTHER_PROCESSORS = ["NUMBA_CPU_NAME=generic", *(f"_KEEPBIT_VECTOR_BITS={bits}" for bits in (128, 256, 512))]


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=3600
    )


def run_in_child(function, *arguments, **environment):
    """Call a test module's function in a new process, which must succeed. Return what it printed."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    child = python("-c", f"import {module}; {module}.{function.__name__}(*{arguments!r})", **environment)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def memory(field):
    """This process's bytes: VmRSS now, VmHWM at the peak, or VmSize of addresses."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")
