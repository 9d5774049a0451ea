"""What only compiled kernels show: wide loads, pipelines, tensor cores, and the limits of shared memory."""

import gc
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
import triton
from triton.runtime.build import compile_module_from_src

import keepbit
import keepbit.torch as kb
from keepbit._gpu import launch
from keepbit._gpu.attention import launch as attention_launch
from keepbit.torch._runtime.formulas import kernels as formulas
from keepbit.torch._runtime.triton import kernels
from tests import reference
from tests.cases import Array
from tests.cases.attention import DROP, attention_case
from tests.cases.case import mask
from tests.cases.choice import choice_case
from tests.cases.softmax import SoftmaxCase
from tests.gpu.device import DEVICE, check_attention, check_softmax, needs_simulator
from tests.operators.test_choice import check_everything

pytestmark = pytest.mark.compiles
quick = pytest.mark.quick
WIDE_LOAD, ASYNCHRONOUS_LOAD = r"ld\.global\.(v4\.b32|v2\.b64)", r"cp\.async\.cg"


def simulate(**changes):
    from tests import gpusim

    return gpusim.simulate(**changes)


def assert_each_kernel(simulator, has, dtype):
    """Of those that the simulator has run. Those of the uniform numbers and of `dbias` need not have it."""
    for ptx in [simulator.sources[each[0]] for each in simulator.launches] if simulator else []:
        assert re.search(has, ptx) or "uniform_kernel" in ptx or "dbias_kernel" in ptx
        assert (".f64" in ptx) == (dtype == "float64") or "uniform_kernel" in ptx


def leaves(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for _ in "qkv"]


@pytest.mark.parametrize("size", [pytest.param(40, marks=quick), 72, 128])
def test_attention_under_a_mask_whose_ends_hide_whole_tiles(simulator, launches, size):
    case = attention_case(
        70,
        288,
        heads=(1,),
        sizes=(size, size),
        dtype="float16",
        where=mask((288,)),
        bias=Array((288,)),
        **DROP,
    )
    arguments = case.arguments()
    arguments["where"][:70] = arguments["where"][220:] = False
    check_attention(arguments)
    assert launches == [f"attention{name}_kernel" for name in ("", "_dq", "_dk_dv", "_dbias")]
    assert_each_kernel(simulator, ASYNCHRONOUS_LOAD, "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [64, 80])
def test_attention_over_full_tiles(dtype, size):
    pytest.importorskip("ml_dtypes")
    check_attention(
        attention_case(200, 200, heads=(), sizes=(size, size), dtype=dtype, causal=True, **DROP).arguments()
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((3, 1000), "float16", marks=quick("sm_80")),
        pytest.param((5, 20477), "float32", marks=quick("sm_90")),
        ((3, 1004), "float32"),
        ((9, 50257), "float16"),
        ((2, 8191), "float64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_shared", [pytest.param(True, marks=pytest.mark.stress), False])
def test_softmax_on_rows_that_start_inside_a_vector(simulator, shape, dtype, is_shared):
    """Rows of one short of a whole number of tiles may reach into one more."""
    case = SoftmaxCase(x=Array(shape, dtype), where=mask(shape[is_shared:]), bias=Array(shape[1:], dtype))
    check_softmax(case.arguments(), log=is_shared)
    assert_each_kernel(simulator, WIDE_LOAD, dtype)


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=quick("sm_90")), "float32", "float64"])
def test_choices_on_rows_that_start_inside_a_vector(simulator, front, dtype):
    arguments = choice_case((4, 8191), dtype).arguments()
    arguments["index"][:] = [0, 8190] * 2
    arguments["x"][1::2, -1], arguments["where"][:, -1] = 30, True  # so that samples lie in the last tile
    check_everything(front, arguments)
    assert_each_kernel(simulator, WIDE_LOAD, dtype)


@pytest.mark.interpreted
@pytest.mark.parametrize("peak", [0, 5000, 8999])
def test_a_nearly_certain_choice_keeps_its_digits(peak):
    x = torch.full((9000,), -30.0, device=DEVICE)
    x[peak] = 0
    log_prob = kb.masked_log_prob(x, torch.tensor(peak, device=DEVICE))
    assert log_prob.item() == pytest.approx(-8999 * np.exp(-30), rel=1e-5, abs=0)


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's float32 products never take TF32")
@pytest.mark.parametrize("size", [pytest.param(16, marks=quick("sm_80")), 64, 128])
def test_tf32_shrinks_no_result(monkeypatch, size):
    monkeypatch.setattr(kernels, "allows_tf32", lambda: True)
    inputs = leaves((64 if size > 16 else 16, size), torch.float32)
    arrays = [each.detach().cpu().numpy() for each in inputs]
    out = kb.attention(*inputs)
    found, exact = [out.detach()], [reference.attention(*arrays)]
    if size > 16:
        found += torch.autograd.grad(out, inputs, inputs[0].detach())
        exact += reference.attention_backward(arrays[0], *arrays)[:3]
    for own, other in zip(found, exact, strict=True):
        # Operands that are cut off make this 1e-3 too small.
        assert (own.cpu().numpy() * other).sum() / (other**2).sum() == pytest.approx(1, abs=2e-4)
        assert 1e-5 < np.abs(own.cpu().numpy() - other).max() < 2e-2


@pytest.fixture
def nothing_refused_yet(monkeypatch):
    monkeypatch.setattr(launch, "_fewer_stages", {})
    monkeypatch.setattr(kernels, "_REFUSED", set())
    formulas.warn_once.cache_clear()
    gc.disable()
    yield
    gc.enable()


@quick("sm_80")
@needs_simulator
def test_a_shorter_pipeline_is_remembered_and_keeps_no_tensor(nothing_refused_yet, monkeypatch):
    kernel, stages, needs = attention_launch.attention_kernel, [], []
    run = kernel.run

    def record(**arguments):
        stages.append(arguments["num_stages"])
        needs.append(run(**arguments).metadata.shared)

    def result(keys):
        q, k, v = (each.detach() for each in leaves((keys, 32), torch.float16))
        out = kb.attention(q[:16], k, v, bias=k[:, 0])
        return out.tolist(), [weakref.ref(each.untyped_storage()) for each in (out, q, k, v)]

    monkeypatch.setattr(kernel, "run", record)
    expected = [result(keys)[0] for keys in (128, 256)]
    with simulate(shared_kb=(needs[0] - 1) // 1024):
        for keys, values in zip((128, 256), expected, strict=True):
            found, storages = result(keys)
            assert found == values and [storage() for storage in storages] == [None] * 4
    assert stages == [3, 3, 3, 2, 2]


@pytest.mark.interpreted
@pytest.mark.parametrize("refused", ["attention_kernel", "attention_dk_dv_kernel"])
def test_the_formulas_serve_both_passes_where_one_kernel_is_refused(
    nothing_refused_yet, monkeypatch, refused
):
    start = launch.Launch.start

    def refuse(own, *given):
        if own.kernel.__name__ == refused:
            raise triton.OutOfResources(2, 1, "shared memory")
        return start(own, *given)

    monkeypatch.setattr(launch.Launch, "start", refuse)
    with pytest.warns(UserWarning, match="does not fit this GPU"):
        check_attention(attention_case(9, 20, heads=(), **DROP).arguments())


@pytest.mark.interpreted
@pytest.mark.parametrize("compiler", [None, "missing", shutil.which("false")])
def test_the_formulas_serve_where_no_launcher_can_be_built(
    nothing_refused_yet, monkeypatch, tmp_path, compiler
):
    """Triton's link to the driver may come from its cache, so only a launch shows that."""
    x = torch.ones(3, 50, device=DEVICE, requires_grad=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(launch.Launch, "start", lambda *_: compile_module_from_src("no C", "launcher"))
    with pytest.warns(UserWarning, match="Triton cannot build.*install gcc"):
        y = kb.dropout(x, 0.5, seed=-3)
    y.sum().backward()
    expected = keepbit.dropout(x.detach().cpu().numpy(), 0.5, seed=-3).tolist()
    assert y.tolist() == x.grad.tolist() == expected


@needs_simulator
def test_the_formulas_serve_on_a_card_with_too_little_shared_memory(nothing_refused_yet):
    with simulate(shared_kb=1), pytest.warns(UserWarning, match="does not fit this GPU"):
        check_attention(attention_case(9, 20, heads=(), **DROP).arguments())
