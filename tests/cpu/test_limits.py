"""The default thread count."""

import os

import pytest

import keepbit
from keepbit._cpu.threads import limits, teams
from keepbit._cpu.threads.records import MAX_THREADS

CORES, QUOTA = "the cores open to this process", "the cgroup's CPU quota"


@pytest.mark.parametrize(
    ("variable", "quota", "expected"),
    [
        ("", None, (64, CORES)),
        ("", 2, (2, QUOTA)),
        ("", 100, (64, CORES)),
        ("1", None, (1, "OMP_NUM_THREADS")),
        (" 4, 2", 2, (4, "OMP_NUM_THREADS")),
        ("1000000", None, (MAX_THREADS, "OMP_NUM_THREADS")),
        *((unusable, 2, (2, QUOTA)) for unusable in ("0", "-1", "many", "1.5")),
    ],
)
def test_what_decides_the_count(monkeypatch, variable, quota, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setattr(limits, "settings", limits.settings.__wrapped__)
    monkeypatch.setattr(teams, "chosen", None)
    assert teams.threads_and_origin() == expected
    assert keepbit.get_num_threads() == expected[0]
    monkeypatch.setattr(teams, "chosen", 3)
    assert teams.threads_and_origin() == (3, "set_num_threads")


def v1(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "root", "files", "expected"),
    [
        ("0::/", "/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", "/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", "/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", "/", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/app", "/", {"other/cpu.max": "100000 100000"}, None),
        ("3:cpu,cpuacct:/docker/1f\n2:cpuset:/\n0::/", "/docker/1f", v1(200000), 2),
        ("3:cpu:/job\n2:cpuset:/other", "/", v1(-1) | v1(400000, "job") | v1(100000, "other"), 4),
        ("3:cpu:/", "/docker/1f", v1(200000), 2),
        ("3:cpu:/", "/", v1(-1), None),
        ("damaged", "/", v1(200000), None),
    ],
)
def test_the_quota_is_read_from_either_kind_of_cgroup(tmp_path, groups, root, files, expected):
    mount, kind = tmp_path / "mount", "cgroup2" if groups.startswith("0") else "cgroup"
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n37 36 0:33 {root} {mount} rw shared:9 - {kind} cgroup rw\n"
    )
    for name, content in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{content}\n")
    assert limits.cpu_quota(tmp_path) == expected


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert limits.cpu_quota(tmp_path) is None
