"""The kernel cache: what compiles when, and that no state of the folder gives a wrong result."""

import compileall
import errno
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import keepbit
from keepbit._cpu import cache
from tests.cpu.native import output_of, start_python

FIRST_CALL = """
import gc, sys, keepbit
print(keepbit.keep_mask(64, 0.1, seed=42).bits.tobytes().hex(), "numba" in sys.modules)
assert gc.isenabled()
"""
COMPILED, LOADED = "ffefbdfef7ffffff True", "ffefbdfef7ffffff False"
NOTICE = "keepbit is compiling CPU kernels, which takes a few seconds for each; its cache folder is {}\n"


def first_call(folder):
    """A process says once that it compiles, and only if it does."""
    output = output_of(start_python(FIRST_CALL, KEEPBIT_CACHE_DIR=str(folder)))
    assert output in (NOTICE.format(folder) + COMPILED, LOADED)
    return output.splitlines()[-1]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that two processes filled at once."""
    folder = tmp_path_factory.mktemp("cache") / "not yet made"
    racers = [start_python(FIRST_CALL, KEEPBIT_CACHE_DIR=str(folder)) for _ in range(2)]
    assert [output_of(racer) for racer in racers] == [NOTICE.format(folder) + COMPILED] * 2
    return folder


def test_a_later_process_needs_no_numba(filled):
    assert first_call(filled) == LOADED
    assert all(path.suffix == ".bin" for path in filled.iterdir())


def test_damaged_files_are_replaced(filled, tmp_path):
    folder = shutil.copytree(filled, tmp_path / "cache")
    run, work, dropout = (next(folder.glob(f"{name}-*")) for name in ("run", "work", "dropout"))
    work.write_bytes(run.read_bytes())
    run.write_bytes(run.read_bytes()[:-10])
    dropout.write_bytes(b"")
    assert first_call(folder) == COMPILED
    assert first_call(folder) == LOADED


def test_a_folder_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert first_call(tmp_path / "file" / "cache") == COMPILED


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_failed_write_leaves_nothing_behind(code, tmp_path, monkeypatch):
    def fail_halfway(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(code, "cannot write")

    monkeypatch.setattr(Path, "write_bytes", fail_halfway)
    cache._write(tmp_path / "kernel.bin", b"machine code")
    assert list(tmp_path.iterdir()) == []


def fingerprint(before="", **environment):
    script = f"{before}\nfrom keepbit._cpu import cache; print(cache.fingerprint())"
    return output_of(start_python(script, **environment))


def release(folder, change=None):
    """A copy of the package, with a line added to the file `change`."""
    source = Path(keepbit.__file__).parent
    copy = shutil.copytree(source, folder / "keepbit", ignore=shutil.ignore_patterns("__pycache__"))
    if change:
        with (copy / change).open("a") as file:
            file.write("CHANGED = True\n")
    return str(folder)


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder)


def bytecode_only(folder):
    compileall.compile_dir(folder, ddir="", quiet=1, legacy=True)
    for path in list(Path(folder).rglob("*.py")):
        path.unlink()
    return folder


def test_other_source_has_other_files(tmp_path):
    assert fingerprint(PYTHONPATH=release(tmp_path, "_cpu/simd/exp.py")) != cache.fingerprint()


def test_the_hashed_layers_import_no_other():
    package = Path(keepbit.__file__).parent
    source = "".join(
        path.read_text() for layer in cache._KERNEL_LAYERS for path in package.glob(f"{layer}/**/*.py")
    )
    assert set(re.findall(r"^from keepbit\.(\w+)", source, re.MULTILINE)) == set(cache._KERNEL_LAYERS)


@pytest.mark.parametrize("install", [zipped, bytecode_only])
def test_an_install_without_source_files_matches_no_other(tmp_path, install):
    path = install(release(tmp_path / "release"))
    assert fingerprint(PYTHONPATH=path) != fingerprint(PYTHONPATH=path)


def test_another_processor_has_other_files_and_another_front_end_has_not(tmp_path):
    assert fingerprint(NUMBA_CPU_NAME="generic") != cache.fingerprint()
    assert fingerprint(PYTHONPATH=release(tmp_path, "torch/__init__.py")) == cache.fingerprint()


def test_a_processor_that_llvm_cannot_name_keeps_its_features():
    unnamed = "import llvmlite.binding as llvm; llvm.get_host_cpu_name = lambda: 'generic'"
    assert fingerprint(unnamed) != fingerprint(NUMBA_CPU_NAME="generic")


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(tmp_path):
    script = """
import logging, keepbit
from keepbit._cpu import cache, program
logging.getLogger("keepbit").setLevel("ERROR")
with open(program.__file__, "a") as file:
    file.write("CHANGED = True")
program.run_address()
print(cache.fingerprint(), cache.stored_count())
"""
    process = start_python(script, PYTHONPATH=release(tmp_path), KEEPBIT_CACHE_DIR=str(tmp_path / "cache"))
    assert output_of(process) == f"{cache.fingerprint()} 0"


def test_the_default_folder_is_the_systems_usual_one(monkeypatch, tmp_path):
    monkeypatch.delenv("KEEPBIT_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    usual = {"darwin": "Library/Caches/keepbit", "win32": "AppData/Local/keepbit/Cache"}
    assert cache.cache_folder() == Path.home() / usual.get(sys.platform, ".cache/keepbit")
    monkeypatch.setenv("KEEPBIT_CACHE_DIR", str(tmp_path))
    assert cache.cache_folder() == tmp_path


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not look the folder up by the home")
def test_a_user_without_a_home_does_without_a_folder(monkeypatch, tmp_path):
    for variable in ("KEEPBIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache._write(cache.cache_folder() / "kernel.bin", b"machine code")
    assert not cache.cache_folder().exists()


def test_no_new_shape_or_number_compiles_again():
    def use(rows, columns, p):
        x = np.ones((rows, columns), np.float32)
        keepbit.dropout(x.T, p, seed=rows, shared_axes=(0,) * (rows % 2))
        y = keepbit.masked_softmax(x, x > 0, axis=rows % 2, scale=p, temperature=p)
        keepbit.masked_softmax_backward(x, y)
        keepbit.attention_backward(x, x, x, x, dropout_p=p, seed=columns)

    use(4, 4, 0.5)
    loaded = len(cache._addresses)
    for rows, columns, p in ((1, 1, 1.0), (7, 300, 0.1), (600, 3, 0.25), (65, 64, 0.9)):
        use(rows, columns, p)
    assert len(cache._addresses) == loaded
