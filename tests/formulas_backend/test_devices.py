"""Devices on which no kernel can run."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import keepbit.torch as kb
from keepbit.torch._runtime import backend, eager
from keepbit.torch._runtime.triton import availability
from tests.gpu.device import cpu_tensors_go_to


def test_a_device_that_is_neither_the_cpu_nor_cuda():
    pytest.importorskip("torch._C._acc", reason="this PyTorch cannot make a device in Python")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_toy_device.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def old_card(monkeypatch):
    monkeypatch.setattr(availability, "triton_obstacle", lambda: "")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    backend.formulas.warn_once.cache_clear()
    availability.device_obstacle.cache_clear()
    with cpu_tensors_go_to(""):
        yield torch.device("cuda", 0)
    availability.device_obstacle.cache_clear()


def test_the_formulas_serve_an_old_card(old_card):
    with pytest.warns(UserWarning, match="slower: .*compute capability 8.0"):
        assert backend.backend_for(old_card) is backend._bind_formulas


def test_on_an_old_card_a_namesake_is_pytorchs_unless_it_has_a_keyword(old_card, monkeypatch):
    monkeypatch.setattr(F, "dropout", lambda *arguments: "PyTorch's")
    with FakeTensorMode():
        x = torch.empty(4, device=old_card)
        assert kb.dropout(x, seed=1).is_cuda
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        assert kb.dropout(x) == "PyTorch's"


def test_the_quickest_route_leaves_that_choice_to_the_namesake(monkeypatch):
    monkeypatch.setattr(eager, "why_no_kernel", lambda device: "too old")
    monkeypatch.setattr(
        "keepbit.torch._functions.dropout.left_to_pytorch", lambda *arguments: "on an old card"
    )
    monkeypatch.setattr(F, "dropout", lambda *arguments: "PyTorch's")
    with cpu_tensors_go_to(""):
        assert kb.dropout(torch.ones(4)) == "PyTorch's"


def test_a_lazy_tensor_is_refused_since_it_has_no_memory():
    with FakeTensorMode(), pytest.raises(TypeError, match="on the lazy device"):
        kb.masked_softmax(torch.empty(2, device="lazy"))
