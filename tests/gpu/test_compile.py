"""Every kernel compiles ahead of time, with no GPU."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from benchmarks._gpu_compile import TARGETS, instructions_run
from benchmarks.gpu_kernels import MOST_INSTRUCTIONS, TARGETED
from benchmarks.harness import in_fresh_process
from keepbit import _gpu
from tests.gpu import variants

SOURCE = "".join(path.read_text() for path in Path(_gpu.__file__).parent.rglob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCE, re.MULTILINE))
FUSED = re.compile(r"\b((fma|mad)\.\S*f(32|64)|v_(pk_)?(fma|mac|mad)\w*_f(16|32|64))")
# On AMD, integer division scales by 2**32 in floats, and a lone product or sum may widen a float16 so.
HARMLESS = re.compile(r"0x[4c]f800000|v_fma_mix_f32 .*, (1\.0,|neg\(0\))")


def fuses(assembly):
    return any(FUSED.search(line) and not HARMLESS.search(line) for line in assembly.splitlines())


@pytest.fixture(autouse=True)
def compiler_in_new_processes(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_dropout_fuses_nothing(target):
    compiled = in_fresh_process(variants.compile_all, target)
    assert {name for name, _, size in compiled if size > 0} == KERNELS
    fusing = {name for name, assembly, _ in compiled if fuses(assembly)}
    assert fusing == {"softmax_kernel", "softmax_backward_kernel"}


def test_the_main_bfloat16_kernels_spill_nothing_and_dropout_is_short():
    costs = in_fresh_process(variants.main_costs)
    spilled = {label: cost.spilled_bytes for label, cost in costs.items() if cost.spilled_bytes}
    if version("triton").startswith(("3.6.", "3.7.")):  # a limit that docs/gpu.md gives
        spilled.pop("masked softmax, rows of 32,768, bfloat16", None)
    assert spilled == {}
    assert (
        costs["dropout backward, bfloat16"].instructions < costs[TARGETED].instructions <= MOST_INSTRUCTIONS
    )


def test_a_new_p_seed_start_scale_or_window_compiles_nothing():
    assert in_fresh_process(variants.kernels_for_many_values) == 2


def test_counting_instructions_follows_loops_and_jumps():
    listing = [
        "A",
        "@P0 BRA 0x60",
        "B",
        "@P1 BRA P0, 0x20",
        "C",
        "BRA 0x70",
        "ELSE",
        "@P2 EXIT",
        "EXIT",
        "NOP",
    ]
    assert instructions_run(listing, trips=3) == 2 + 3 * 2 + 2 + 2
