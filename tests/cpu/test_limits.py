"""The default thread count."""

import builtins
import os

import pytest

import keepbit
from keepbit._cpu.threads import teams
from keepbit._cpu.threads.records import MAX_THREADS
from tests.cpu.native import output_of, start_python

CORES = "the cores open to this process"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="imitates Linux's cgroups")
@pytest.mark.parametrize(
    ("variable", "quota", "expected"),
    [
        ("", "max", (64, CORES)),
        ("", 150_000, (2, CORES)),
        ("", 10_000_000, (64, CORES)),
        ("1", "max", (1, "OMP_NUM_THREADS")),
        (" 4, 2", 200_000, (4, "OMP_NUM_THREADS")),
        ("1000000", "max", (MAX_THREADS, "OMP_NUM_THREADS")),
        *((unusable, 200_000, (2, CORES)) for unusable in ("0", "-1", "many", "1.5")),
    ],
)
def test_what_decides_the_count_in_a_container(monkeypatch, tmp_path, variable, quota, expected):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")

    def redirected(function):
        moved = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}
        return lambda path, *others, **options: function(moved.get(path, path), *others, **options)

    monkeypatch.setattr(builtins, "open", redirected(open))
    monkeypatch.setattr(os.path, "exists", redirected(os.path.exists))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(teams, "_default_threads", teams._default_threads.__wrapped__)
    monkeypatch.setattr(teams, "chosen", None)
    assert teams.threads_and_origin() == expected
    assert keepbit.get_num_threads() == expected[0]
    monkeypatch.setattr(teams, "chosen", 3)
    assert teams.threads_and_origin() == (3, "set_num_threads")


def test_the_count_is_first_needed_during_exit():
    script = """
import atexit, sys, keepbit
assert "joblib" not in sys.modules
atexit.register(lambda: print(keepbit.get_num_threads() > 0))
"""
    assert output_of(start_python(script, OMP_NUM_THREADS="")) == "True"
