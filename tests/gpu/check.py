"""`make gpu-check`: runs this folder's tests on a CUDA device, then prints the GPU benchmark and a verdict.

Nearly all of the time goes to compiling kernels, so the tests are shared among processes. pytest-xdist
would do that, but the machine may not have it.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent
MOST_WORKERS = WORKERS_FOR_ALL_CASES = 16
# No test starts after the first of these, and the benchmark is stopped at the second.
TEST_SECONDS, TOTAL_SECONDS = 270, 470
OUT_OF_TIME = "gpu-check's time ran out"
LARGE_TENSORS = {"test_cuda.py", "test_indexing.py"}  # One worker takes these, to bound the device's memory.


class Share:
    """A pytest plugin that keeps one worker's tests."""

    def __init__(self, worker, workers):
        self.worker, self.workers = worker, workers
        self.deadline, self.unrun = time.monotonic() + TEST_SECONDS, 0

    def pytest_collection_modifyitems(self, items):
        owners = (0 if item.path.name in LARGE_TENSORS else i % self.workers for i, item in enumerate(items))
        items[:] = [item for item, owner in zip(items, owners, strict=True) if owner == self.worker]
        items.sort(key=lambda item: item.path.name == "test_cases.py")  # the long lists can best be cut short

    def pytest_runtest_setup(self):
        if time.monotonic() > self.deadline:
            self.unrun += 1
            pytest.skip(OUT_OF_TIME)

    def pytest_terminal_summary(self, terminalreporter):
        if self.unrun:
            terminalreporter.write_line(f"{OUT_OF_TIME} for {self.unrun} tests")


def run_share(worker, workers, pytest_arguments):
    options = ["-q", "-p", "no:cacheprovider", f"--ignore={FOLDER / 'test_compile.py'}", *pytest_arguments]
    return pytest.main([str(FOLDER), *options], plugins=[Share(worker, workers)])


def run_tests(pytest_arguments):
    """Returns whether tests ran and all passed, and for how many there was no time."""
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    environment = {
        "KEEPBIT_ALL_CASES": str(int(workers >= WORKERS_FOR_ALL_CASES)),
        "OMP_NUM_THREADS": "1",
        **os.environ,
    }
    chosen = "all" if environment["KEEPBIT_ALL_CASES"] == "1" else "the quick ones (KEEPBIT_ALL_CASES=1: all)"
    print(f"Workers: {workers}. Shared cases: {chosen}.", flush=True)

    def start(worker):
        share = ["--share", str(worker), str(workers)]
        command = [sys.executable, "-m", __spec__.name, *share, *pytest_arguments]
        result = subprocess.run(command, env=environment, text=True, capture_output=True)
        print(f"\nWorker {worker}:\n{result.stdout}{result.stderr}", flush=True)
        return result.returncode, sum(map(int, re.findall(rf"{OUT_OF_TIME} for (\d+)", result.stdout)))

    with ThreadPoolExecutor(workers) as pool:
        codes, unrun = zip(*pool.map(start, range(workers)), strict=True)
    return set(codes) - {pytest.ExitCode.NO_TESTS_COLLECTED} == {pytest.ExitCode.OK}, sum(unrun)


def run_benchmark(seconds):
    """Returns whether it ran to its end, and its tables."""
    command = [sys.executable, "-m", "benchmarks", "gpu", "--no-write", "--in-process"]
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, "The benchmark ran out of time; `python -m benchmarks gpu` has no limit."
    return result.returncode == 0, result.stdout


def verdict(passed, unrun, tables):
    outcome = "Passed" if passed else "FAILED"
    if unrun:
        outcome += f", but time ran out for {unrun} tests"
    targets, missed = len(re.findall(r"\([≤≥<] ", tables)), tables.count(" MISS**")
    speed = f"Speed targets missed: {missed} of {targets}." if targets else "No speed was measured."
    return f"{outcome}. {speed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--share", nargs=2, type=int, help=argparse.SUPPRESS)
    arguments, pytest_arguments = parser.parse_known_args()
    if arguments.share:
        sys.exit(run_share(*arguments.share, pytest_arguments))

    interpreted = os.environ.setdefault("TRITON_INTERPRET", "0") == "1"
    if not (interpreted or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. `make test` needs none.")
    started = time.monotonic()
    passed, unrun = run_tests(pytest_arguments)
    timed, tables = run_benchmark(started + TOTAL_SECONDS - time.monotonic())
    place = "In Triton's interpreter" if interpreted else f"On {torch.cuda.get_device_name()}"
    print(tables)
    print(f"{place}, in {time.monotonic() - started:.0f} s: {verdict(passed and timed, unrun, tables)}")
    sys.exit(not (passed and timed))


if __name__ == "__main__":
    main()
