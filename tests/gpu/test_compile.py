"""Every kernel compiles ahead of time, with no GPU."""

import re
from pathlib import Path

import pytest

from benchmarks import gpu_kernels
from benchmarks._gpu_compile import TARGETS, instructions_run, tile_loop
from benchmarks.gpu_kernels import HEAD_SIZES, MOST_INSTRUCTIONS, TARGETED
from benchmarks.harness import Report
from keepbit import _gpu
from tests.gpu import variants
from tests.gpu.device import INTERPRETED

SOURCE = "".join(path.read_text() for path in Path(_gpu.__file__).parent.rglob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCE, re.MULTILINE))
ATTENTION_KERNELS = {name for name in KERNELS if name.startswith("attention")}
ATOMIC = re.compile(r"\b(atom|red)\.|_atomic_")
TENSOR_CORES = re.compile(r"\b(wgmma|mma)\.|v_mfma")
FUSED = re.compile(r"\b((fma|mad)\.\S*f(32|64)|v_(pk_)?(fma|mac|mad)\w*_f(16|32|64))")
# On AMD, integer division scales by 2**32 in floats, and a lone product or sum may widen a float16 so.
HARMLESS = re.compile(r"0x[4c]f800000|v_fma_mix_f32 .*, (1\.0,|neg\(0\))")


def fuses(assembly):
    return any(FUSED.search(line) and not HARMLESS.search(line) for line in assembly.splitlines())


@pytest.fixture(autouse=True)
def simulator():
    """Nothing runs here, so this takes the simulator's place."""
    if INTERPRETED:
        pytest.skip("Triton's interpreter compiles nothing")


@pytest.mark.stress
@pytest.mark.parametrize("target", TARGETS)
def test_all_but_attention_compile_and_dropout_fuses_nothing(target):
    compiled = variants.compile_all(target)
    assert {name for name, _, size in compiled if size > 0} == KERNELS - ATTENTION_KERNELS
    fusing = {name for name, assembly, _ in compiled if fuses(assembly)}
    assert "softmax_kernel" in fusing and not fusing & {"dropout_kernel", "apply_mask_kernel"}


@pytest.mark.stress
@pytest.mark.parametrize("target", TARGETS)
def test_each_of_attentions_kernels_compiles(target):
    assert {name for name, _, size in variants.compile_attention(target) if size} == ATTENTION_KERNELS


@pytest.mark.stress
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", variants.ATTENTION)
def test_every_variant_of_attention_fits_shared_memory_and_has_no_atomics(name, target):
    compiled = variants.compile_attention(target, name)
    assert len(compiled) >= 3
    for _, assembly, _ in compiled:
        assert not ATOMIC.search(assembly)
        assert bool(TENSOR_CORES.search(assembly)) == ("float32" not in name or target == "gfx942")


@pytest.mark.stress
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("kernel", ["forward", "dq", "dk and dv"])
def test_attention_uses_tensor_cores_and_draws_each_word_once(kernel, head_size):
    cost, tensor_core_instructions = variants.attention_cost(head_size, kernel)
    assert tensor_core_instructions > 0
    assert cost.spilled_bytes == 0 or kernel != "forward"
    # Left to itself, the compiler draws a word in each of the 4 or more threads that need it: 56 and up.
    assert cost.instructions < (50 if kernel == "dk and dv" else 32)


@pytest.mark.stress
def test_the_main_bfloat16_kernels_spill_nothing_and_dropout_is_short():
    costs = variants.main_costs()
    spilled = {label: cost.spilled_bytes for label, cost in costs.items() if cost.spilled_bytes}
    assert spilled == {}
    assert (
        costs["dropout backward, bfloat16"].instructions < costs[TARGETED].instructions <= MOST_INSTRUCTIONS
    )


@pytest.mark.stress
@pytest.mark.parametrize("rows", ["loads and spills", "loads and float64"])
def test_loads_spills_and_float64_meet_their_targets(rows):
    report = Report([rows])
    gpu_kernels.attention_on_cards_table(report)
    gpu_kernels.rows_on_cards_table(report)
    assert any(table.rows for table in report.tables)
    assert "MISS" not in str(report)


@pytest.mark.stress
def test_a_new_p_seed_start_scale_or_window_compiles_nothing():
    assert variants.kernels_for_many_values() == 3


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


def test_the_tile_loop_is_the_first_with_a_product_and_leaves_out_inner_loops():
    listing = ["A", "@P0 BRA 0x0", "B", "RARE", "@P1 BRA 0x30", "HGMMA", "@P2 BRA 0x20", "HGMMA", "BRA 0x70"]
    assert tile_loop(listing) == ["B", "HGMMA", "@P2 BRA 0x20"]
