"""The `keepbit` command."""

import os
import shutil
import subprocess
import sys

import pytest

import keepbit
from keepbit._cli import main, self_test
from keepbit._cpu.cache import cache_folder, fingerprint


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("info --help", 0), ("warmup --help", 0), ("", 2), ("warmup --dtype int8", 2)],
)
def test_usage(capsys, arguments, status):
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == status
    assert "usage: keepbit" in "".join(capsys.readouterr())


def test_info_describes_the_install(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    for fact in (
        "numba",
        " bits",
        f" {keepbit.get_num_threads()} (from ",
        "PyTorch: installed",
        "PyTorch Geometric: ",
        cache_folder(),
    ):
        assert str(fact) in shown
    assert shown.count(": ok") == len(self_test.CHECKS)


def test_the_command_shows_the_version(capsys):
    main(["info"])
    with pytest.raises(SystemExit):
        main(["--version"])
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.split() == last.split() == ["keepbit", keepbit.__version__]


def test_info_says_where_the_thread_count_came_from():
    assert " 1 (from OMP_NUM_THREADS)\n" in python("-m", "keepbit", "info", OMP_NUM_THREADS="1").stdout


@pytest.mark.parametrize("operator", ["dropout", "masked_softmax", "attention"])
def test_info_fails_on_a_wrong_result(capsys, monkeypatch, operator):
    right = getattr(self_test, operator)
    monkeypatch.setattr(self_test, operator, lambda *arrays, **options: right(*arrays, **options) * 1.001)
    assert main(["info"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


def test_info_fails_on_an_error_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(self_test, "keep_mask", None)
    assert main(["info"]) == 1
    shown = capsys.readouterr().out
    assert "mask stream: FAILED (TypeError" in shown and "attention: ok" in shown


def test_after_warmup_a_process_compiles_nothing(tmp_path):
    folder = {"KEEPBIT_CACHE_DIR": str(tmp_path / "new")}
    warmed = python("-m", "keepbit", "warmup", "--dtype", "bfloat16", "--operator", "dropout", **folder)
    assert warmed.returncode == 0 and "100%" in warmed.stderr, warmed.stderr
    assert "is compiling" not in warmed.stderr
    assert not list(tmp_path.glob("new/softmax*")) + list(tmp_path.glob("new/*float64*"))
    script = """
import sys, ml_dtypes, numpy, keepbit
keepbit.set_num_threads(3)
x = numpy.ones((999, 999), "bfloat16").T
keepbit.dropout_backward(x, keepbit.keep_mask(x.shape, 0.1, seed=1), 0.1)
sys.exit("numba" in sys.modules)
"""
    assert python("-c", script, **folder).returncode == 0


def test_warmup_covers_the_kernels_that_only_pytorch_calls(tmp_path):
    folder = {"KEEPBIT_CACHE_DIR": str(tmp_path)}
    python("-m", "keepbit", "warmup", "--dtype", "float32", "--operator", "dropout", **folder)
    script = """
import sys, torch, keepbit.torch
x, weight = torch.ones(999, 96), torch.ones(8, 96, requires_grad=True)
keepbit.torch.dropout_linear(x, weight, p=0.1).square().sum().backward()
sys.exit("numba" in sys.modules)
"""
    assert python("-c", script, **folder).returncode == 0


@pytest.mark.parametrize(
    ("operator", "call"),
    [
        ("choice", "masked_sample(x)"),
        ("graph", "graph_attention_backward(x, x[..., 0], x, [[0, 1], [1, 1]], dropout_p=0.5, seed=1)"),
    ],
    ids=["choice", "graph"],
)
def test_warmup_covers_the_float32_kernels_that_a_half_type_needs(operator, call):
    script = f"""
import ml_dtypes, numpy, keepbit
from keepbit._cli import main
from keepbit._cpu import cache
main("warmup --dtype bfloat16 --operator {operator}".split())
warmed, x = set(cache._addresses), numpy.ones((2, 3, 4), "bfloat16")
keepbit.{call}
assert set(cache._addresses) == warmed, set(cache._addresses) - warmed
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_warmup_fails_where_the_folder_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    result = python("-m", "keepbit", "warmup", KEEPBIT_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert result.returncode == 1
    assert "KEEPBIT_CACHE_DIR" in result.stderr and "Traceback" not in result.stderr


def test_warmup_fails_where_a_kernel_is_damaged_or_was_not_stored(capsys, monkeypatch, tmp_path):
    command = ["warmup", "--dtype", "float32", "--operator", "dropout"]
    main(command)
    for file in cache_folder().glob(f"*{fingerprint()}*"):
        shutil.copy(file, tmp_path)
    monkeypatch.setenv("KEEPBIT_CACHE_DIR", str(tmp_path))
    for file in tmp_path.glob("dropout-float32-*"):  # what a full disk leaves
        file.write_bytes(file.read_bytes()[:100])
    for file in tmp_path.glob("run-*"):
        file.unlink()
    assert main(command) == 1
    error = capsys.readouterr().err
    assert "dropout-float32" in error and "run-any" in error
