"""Each private name of PyTorch still means what the operators take it to mean. And what gets imported."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch._functorch.config
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import keepbit.torch as kt
from keepbit.torch._private.compiler import may_recompute_anything
from keepbit.torch._private.dispatch import are_bare, is_bare_call
from keepbit.torch._runtime import backend


def test_only_one_folder_names_what_is_private_in_pytorchs_modules():
    private = re.compile(r"(?<![\w.])torch(\.\w+)*\._[A-Za-z]|^\s*from torch\S* import .*\b_[A-Za-z]", re.M)
    package = Path(kt.__file__).parents[1]
    folders = {path.parent for path in package.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert folders == {package / "torch" / "_private"}


@pytest.mark.parametrize(
    "mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_ordinary_calls_take_the_direct_route(mode):
    with mode():
        x = torch.ones(2, 2)
        assert is_bare_call()
        assert are_bare([x.mT, None, torch.nn.Parameter(x), x > 0])


def test_whatever_must_see_an_operator_closes_the_direct_route():
    seen = []

    def probe(x):
        seen.append(is_bare_call())
        return x.sum()

    x = torch.ones(2)
    for watch in (torch.func.vmap, torch.func.grad, make_fx, lambda f: make_fx(f, pre_dispatch=True)):
        watch(probe)(x)
    for mode in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with mode:
            probe(x)
    assert seen == [False] * 6


@pytest.mark.needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscripts_tracer_closes_the_direct_route():
    seen = []
    torch.jit.trace(lambda x: seen.append(is_bare_call()) or x, torch.ones(2), check_trace=False)
    assert seen == [False]


def test_the_budget_is_read():
    assert not may_recompute_anything()
    for setting in ({"activation_memory_budget": 0.9}, {"aggressive_recomputation": True}):
        with torch._functorch.config.patch(setting):
            assert may_recompute_anything()


def test_eager_cpu_calls_import_no_compiler_and_no_distributed_tensors():
    script = """
import sys, torch, keepbit.torch as kt
kt.dropout(torch.nn.Parameter(torch.ones(9))).sum().backward()
assert not {"triton", "keepbit._gpu", "torch._dynamo", "torch.distributed.tensor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"KEEPBIT_BACKEND": ""})


def test_a_missing_triton_is_named_with_what_to_install(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("keepbit._gpu", "triton."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("KEEPBIT_BACKEND", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ImportError, match=r"pip install .\.\[gpu\]"):
        backend.backend_for.__wrapped__(torch.device("cpu"))


@pytest.mark.parametrize(
    ("choice", "shown"), [("trition", "KEEPBIT_BACKEND is 'trition'"), ("triton", "INTERPRET")]
)
def test_a_choice_of_back_end_that_cannot_work_is_refused(monkeypatch, choice, shown):
    monkeypatch.setenv("KEEPBIT_BACKEND", choice)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=shown):
        backend.backend_for.__wrapped__(torch.device("cpu"))


def test_compiled_autograd_takes_the_direct_route_s_nodes():
    x = torch.ones(3, 8, requires_grad=True)
    y = kt.dropout(kt.masked_softmax(x) * torch.arange(8), 0.5).sum()
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: y.backward(), backend="eager")()
    assert torch.equal(x.grad, expected) and torch._dynamo.utils.counters["compiled_autograd"]["captures"]
