"""How many threads the process's surroundings allow."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def _cpu_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroups, v1 and v2, and of those above them, whose quotas bind it too."""
    groups = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, system = line.partition(" - ")
        if (group := groups.get(system.partition(" ")[0])) is not None:
            root, folder = mount.split(" ")[3:5]
            # A container often has only its own group mounted, and may know it by the host's path.
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, level) for level in (inner, *inner.parents))


def _quota_of(group: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
        except (OSError, ValueError):  # the other version's files, or "max"
            continue
        if quota > 0 and period > 0:
            return math.ceil(quota / period)
    return None


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The cores' worth of time that the process may use, rounded up."""
    try:
        return min(filter(None, map(_quota_of, _cpu_groups(process))), default=None)
    except (OSError, ValueError):
        return None


@functools.cache
def settings() -> tuple[int | None, int | None]:
    """`OMP_NUM_THREADS` and the quota, each read once."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None, cpu_quota()


def default_threads() -> tuple[int, str]:
    """The number, and where it came from."""
    asked, quota = settings()
    if asked:
        return asked, "OMP_NUM_THREADS"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota and quota < cores:
        return quota, "the cgroup's CPU quota"
    return cores, "the cores open to this process"
