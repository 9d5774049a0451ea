"""Runs this folder's tests, or the GPU benchmark, on a CUDA device. Each part ends within 9 minutes.

It needs no install and no network. Nearly all of the time goes to compiling kernels, so the tests are shared
among processes. pytest-xdist would do that, but the machine may not have it.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent
SOURCE = FOLDER.parents[1] / "src"
MOST_WORKERS = WORKERS_FOR_ALL_CASES = 16
# No test starts after the first of these. A process is interrupted at the second, and killed at the third.
LAST_START, INTERRUPT, KILL = 400, 500, 515
OUT_OF_TIME = "gpu-check's time ran out"
NEED_NO_DEVICE = ("test_compile.py", "test_simulator.py")
LARGE_TENSORS = {"test_cuda.py", "test_indexing.py"}  # One worker takes these, to bound the device's memory.
OUTCOME = re.compile(r"::.* (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b")


def urgency(name):
    """Dropout and its gradient come first. The long lists of cases can best be cut short."""
    if re.search(r"test_dropout\.py::|test_cases\.py::test_(dropout|keep_mask|apply_mask)", name):
        return 0
    return 2 if "test_cases.py::" in name else 1


class Share:
    """A pytest plugin that keeps one worker's tests."""

    def __init__(self, worker, workers):
        self.worker, self.workers = worker, workers
        self.deadline, self.unrun = time.monotonic() + LAST_START, 0

    @pytest.hookimpl(trylast=True)  # after `-k` and `-m`, so that the shares are even
    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: urgency(item.nodeid))
        owners = (0 if item.path.name in LARGE_TENSORS else i % self.workers for i, item in enumerate(items))
        items[:] = [item for item, owner in zip(items, owners, strict=True) if owner == self.worker]

    def pytest_runtest_setup(self):
        if time.monotonic() > self.deadline:
            self.unrun += 1
            pytest.skip(OUT_OF_TIME)

    def pytest_terminal_summary(self, terminalreporter):
        if self.unrun:
            terminalreporter.write_line(f"{OUT_OF_TIME} for {self.unrun} tests")


def run_share(worker, workers, pytest_arguments):
    options = ["-v", "--no-header", "-p", "no:cacheprovider", "-o", "console_output_style=classic"]
    options += [f"--ignore={FOLDER / name}" for name in NEED_NO_DEVICE]
    return pytest.main([str(FOLDER), *options, *pytest_arguments], plugins=[Share(worker, workers)])


def follow(arguments, is_shown, **environment):
    """Runs Python within the time limit, and prints each line that `is_shown` as it comes.

    Returns the exit status, and the other lines.
    """
    path = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
    started, others = time.monotonic(), []
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        env=environment | os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        timers = [threading.Timer(INTERRUPT, process.send_signal, [signal.SIGINT])]
        timers.append(threading.Timer(KILL, process.kill))
        for timer in timers:
            timer.daemon = True
            timer.start()
        for line in process.stdout:
            if is_shown(line):
                print(f"{time.monotonic() - started:3.0f} s  {line}", end="", flush=True)
            else:
                others.append(line)
    for timer in timers:
        timer.cancel()
    if time.monotonic() - started > INTERRUPT:
        others.append(f"It was stopped after {INTERRUPT} s.\n")
    return process.returncode, "".join(others)


def run_tests(pytest_arguments):
    """Returns whether tests ran and all passed, and a remark."""
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    all_cases = os.environ.get("KEEPBIT_ALL_CASES", str(int(workers >= WORKERS_FOR_ALL_CASES)))
    chosen = "all" if all_cases == "1" else "the quick ones (KEEPBIT_ALL_CASES=1: all)"
    print(f"Workers: {workers}. Shared cases: {chosen}.", flush=True)

    def start(worker):
        command = ["-m", __spec__.name, "tests", "--share", str(worker), str(workers), *pytest_arguments]
        return follow(command, OUTCOME.search, KEEPBIT_ALL_CASES=all_cases, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(workers) as pool:
        codes, summaries = zip(*pool.map(start, range(workers)), strict=True)
    for worker in sorted(range(workers), key=lambda worker: codes[worker] != 0):  # failures last, in sight
        print(f"\nWorker {worker}:\n{summaries[worker]}")
    unrun = sum(map(int, re.findall(rf"{OUT_OF_TIME} for (\d+)", "".join(summaries))))
    passed = set(codes) - {pytest.ExitCode.NO_TESTS_COLLECTED} == {pytest.ExitCode.OK}
    return passed, f"Time ran out for {unrun} tests." if unrun else ""


def run_benchmark(arguments):
    """Returns whether it ran to its end, and a remark."""
    command = ["-m", "benchmarks", "gpu", "--no-write", "--in-process", *arguments]
    code, tables = follow(command, lambda line: line.startswith("measured "))
    print(tables)
    return code == 0 and "###" in tables, missed_targets(tables)


def missed_targets(tables):
    targets, missed = len(re.findall(r"\([≤≥<] ", tables)), tables.count(" MISS**")
    return f"Speed targets missed: {missed} of {targets}." if targets else "No table was finished."


def find_place():
    if os.environ["TRITON_INTERPRET"] == "1":
        return "In Triton's interpreter"
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. `make test` needs none.")
    sys.path.insert(0, str(SOURCE))
    from keepbit.torch._runtime.backend import why_no_kernel

    if reason := why_no_kernel(torch.device("cuda", 0)):  # the formulas would pass in the kernels' place
        sys.exit(f"No kernel can run here: {reason}")
    return f"On {torch.cuda.get_device_name()}"


def main():
    parts = {"tests": run_tests, "benchmark": run_benchmark}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments, such as -k, go to the part."
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--share", nargs=2, type=int, help=argparse.SUPPRESS)
    arguments, others = parser.parse_known_args()
    if arguments.share:
        sys.exit(run_share(*arguments.share, others))

    os.environ.setdefault("TRITON_INTERPRET", "0")
    started, place = time.monotonic(), find_place()
    passed, remark = parts[arguments.part](others)
    outcome = "passed" if passed else "FAILED"
    print(f"{place}, the {arguments.part} {outcome} in {time.monotonic() - started:.0f} s. {remark}".strip())
    sys.exit(not passed)


if __name__ == "__main__":
    main()
