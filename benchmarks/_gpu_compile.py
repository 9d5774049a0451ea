"""Compiling the Triton kernels for a GPU that is not there, and reading what comes out.

The back end is called on meta tensors with a driver that only names a target, so what compiles is exactly
what that call would launch. This needs a process that imported Triton without TRITON_INTERPRET.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    arguments: dict[str, Any]


def compile_launches(call: Callable[[], object], target: str) -> list[Launch]:
    """Compile each kernel that `call` would launch."""
    launches = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *, warmup: bool, **arguments: Any) -> None:
        launches.append(Launch(run(function, warmup=True, **arguments), arguments))

    # Triton keeps compiled kernels by device, so each target poses as a device of its own.
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        call()
    return launches


def _cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes of its stack, which is where spills go."""
    usage = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", _cuobjdump(kernel, "--dump-resource-usage")))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def instructions(kernel: Any) -> list[str]:
    """The SASS listing. Instruction `i` lies at address `16 * i`."""
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", _cuobjdump(kernel, "--dump-sass"), re.MULTILINE)


def instructions_run(listing: list[str], trips: int) -> int:
    """How many instructions a thread runs if it goes `trips` times round each loop and skips nothing.

    Of an `if` and its `else` this follows whichever comes first. In dropout that is the path for full
    blocks; the other is longer, so a change of order could only raise the count.
    """
    count = at = 0
    while listing[at] != "EXIT":
        count += 1
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", listing[at])
        target = int(branch[1], 16) // 16 if branch else at + 1
        if target <= at:
            count += (trips - 1) * (at + 1 - target)
        at = target if target > at and listing[at].startswith("BRA 0x") else at + 1
    return count + 1
