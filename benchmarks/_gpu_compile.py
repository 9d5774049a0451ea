"""Compiling the Triton kernels for a GPU that is not there, and reading what comes out.

The back end is called on meta tensors with a driver that only names a target, so what compiles is exactly
what that call would launch. This needs a process that imported Triton without TRITON_INTERPRET.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from keepbit._gpu.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# What one program may have.
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
DRAWN_SEED = torch.empty((), dtype=torch.int64, device="meta")


class Compiled(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    arguments: dict[str, Any]


def posing_as(target: str) -> contextlib.AbstractContextManager[Any]:
    # Triton keeps compiled kernels by device, so each target poses as a device of its own.
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    return mock.patch.object(triton.runtime.driver, "_active", driver)


def compile_launches(launches: Iterable[Launch], target: str, seed: Any = DRAWN_SEED) -> list[Compiled]:
    compiled = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *, warmup: bool, **arguments: Any) -> None:
        kernel = run(function, warmup=True, **arguments)
        if kernel.metadata.shared > SHARED_BYTES[target]:  # as a device's driver would find
            raise triton.OutOfResources(kernel.metadata.shared, SHARED_BYTES[target], "shared memory")
        compiled.append(Compiled(kernel, arguments))

    with (
        posing_as(target),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        for launch in launches:
            launch.start(DRAWN_SEED.device, seed)
    return compiled


def _cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes of its stack, which is where spills go."""
    usage = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", _cuobjdump(kernel, "--dump-resource-usage")))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def widest_load(kernel: Any) -> int:
    """In bytes, of the loads from global memory into registers."""
    loads = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s", kernel.asm["ptx"])
    return max(int(count or 1) * int(bits) // 8 for count, bits in loads)


def asynchronous_bytes(kernel: Any) -> int:
    """The narrowest asynchronous load of a half type, or 0 if any loop waits for such a tile."""
    code, half = kernel.asm["ttgir"], r".*x!tt\.ptr<b?f16>"
    copies = re.findall(rf"async_copy_global_to_local(?:.*contiguity = (\d+))?{half}", code)
    waits = re.search(rf"^ {{6,}}%.* = tt\.load {half}", code, re.MULTILINE)
    return 0 if waits or not copies else 2 * min(int(count or 1) for count in copies)


def float64_instructions(kernel: Any) -> int:
    return len(re.findall(r"^.*\.f64\b", kernel.asm["ptx"], re.MULTILINE))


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


def tile_loop(listing: list[str]) -> list[str]:
    """The first loop that holds a product on tensor cores, less the loops inside it.

    In attention that is the loop over full tiles, without the rare further calls of Philox.
    """
    found = ((at, re.search(r"\bBRA\b.*0x([0-9a-f]+)$", line)) for at, line in enumerate(listing))
    jumps = [(at, int(branch[1], 16) // 16) for at, branch in found if branch]
    first, last = next((to, at) for at, to in jumps if any("MMA" in line for line in listing[to:at]))
    skipped = {each for at, to in jumps if first < to <= at < last for each in range(to, at + 1)}
    return [listing[at] for at in range(first, last + 1) if at not in skipped]
