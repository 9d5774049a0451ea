"""The kernel cache: what compiles when, and that no state of the folder gives a wrong result."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import keepbit
from keepbit._cpu import cache
from keepbit._cpu.dropout.launch import dropout_program
from keepbit._cpu.program import PLAN_CACHE_SIZE
from tests.cpu.native import output_of, start_python

FIRST_CALL = """
import sys, keepbit
print(keepbit.keep_mask(64, 0.1, seed=42).bits.tobytes().hex(), "numba" in sys.modules)
"""
COMPILED, LOADED = "ffefbdfef7ffffff True", "ffefbdfef7ffffff False"


def first_call(folder, **environment):
    return output_of(start_python(FIRST_CALL, KEEPBIT_CACHE_DIR=str(folder), **environment))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that two processes filled at once."""
    folder = tmp_path_factory.mktemp("cache") / "not yet made"
    racers = [start_python(FIRST_CALL, KEEPBIT_CACHE_DIR=str(folder)) for _ in range(2)]
    assert [output_of(racer) for racer in racers] == [COMPILED, COMPILED]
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


def test_other_source_or_another_processor_has_other_files(tmp_path):
    def fingerprint(**environment):
        return output_of(
            start_python("from keepbit._cpu import cache; print(cache.fingerprint())", **environment)
        )

    copy = shutil.copytree(Path(keepbit.__file__).parent, tmp_path / "keepbit")
    assert fingerprint(PYTHONPATH=str(tmp_path)) == cache.fingerprint()
    with (copy / "_cpu" / "simd" / "exp.py").open("a") as file:
        file.write("# changed\n")
    assert cache.fingerprint() not in (
        fingerprint(PYTHONPATH=str(tmp_path)),
        fingerprint(NUMBA_CPU_NAME="generic"),
    )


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


def test_the_plan_cache_is_bounded():
    for count in range(PLAN_CACHE_SIZE + 50):
        keepbit.keep_mask(count, 0.5, seed=0)
    assert dropout_program.cache_info().currsize == PLAN_CACHE_SIZE
