"""`keepbit info --gpu`, with CPU tensors sent a GPU's way."""

import os
import re
import subprocess
import sys

import pytest
import torch

from keepbit._cli import gpu, main
from keepbit.torch._runtime.formulas import kernels
from tests.gpu.device import cpu_tensors_go_to


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)


def info(capsys, backend="formulas"):
    with cpu_tensors_go_to(backend):
        return main(["info", "--gpu"]), *capsys.readouterr()


def test_it_checks_and_times(capsys):
    status, shown, _ = info(capsys)
    assert (status, shown.count("the CPU's: ok"), shown.count("known answers: ok")) == (0, 8, 2)
    assert re.findall(r"(\w+) \(.*ms; PyTorch .* ms", shown) == ["dropout", "softmax", "attention"]


@pytest.mark.parametrize(
    ("kernel", "check"),
    [
        ("keep_mask", "mask stream"),
        ("dropout", "dropout"),
        ("apply_mask", "dropout"),
        ("softmax", "softmax"),
        ("softmax_backward", "softmax"),
        ("choice_backward", "choice"),
        ("sample", "choice"),
        ("attention", "attention"),
        ("attention_backward", "attention"),
    ],
)
@pytest.mark.parametrize("fault", [1.001, torch.nan])
def test_a_planted_fault_fails_its_check_and_nothing_is_timed(capsys, monkeypatch, kernel, check, fault):
    run = kernels.run

    def faulty(own, options, names, seed, tensors):
        run(own, options, names, seed, tensors)
        if own.name == kernel:
            result = tensors[names.index(own.results[0])].data
            result.mul_(fault) if result.is_floating_point() else result.bitwise_xor_(1)

    monkeypatch.setattr(kernels, "run", faulty)
    status, shown, _ = info(capsys)
    assert status == 1 and re.search(rf" {check}.*: FAILED \(wrong result", shown) and " ms" not in shown


def test_an_operator_that_pytorch_lacks_is_not_timed(capsys, monkeypatch):
    def lacking(*arguments, **options):
        raise NotImplementedError("no dropout here")

    monkeypatch.setattr(gpu.F, "scaled_dot_product_attention", lacking)
    status, shown, _ = info(capsys)
    assert status == 0 and "not timed (NotImplementedError: no dropout here)" in shown


def test_without_a_gpu_it_says_so(capsys):
    status, _, error = info(capsys, "")
    assert status == 2 and "finds no GPU" in error


def test_without_pytorch_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["info", "--gpu"]) == 2
    assert 'pip install ".[gpu]"' in capsys.readouterr().err


@pytest.mark.stress
def test_the_triton_kernels_pass():
    pytest.importorskip("triton")
    environment = os.environ | {"KEEPBIT_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "keepbit", "info", "--gpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and result.stdout.count(" ms; ") == 3, result.stdout + result.stderr
