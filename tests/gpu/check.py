"""`make gpu-check`: runs this folder's tests on a CUDA device, then prints the GPU benchmark.

Nearly all of the time goes to compiling kernels, so the tests are shared among processes. pytest-xdist
would do that, but the machine may not have it.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent
MOST_WORKERS = 16
WORKERS_FOR_ALL_CASES = 8
LARGE_TENSORS = {"test_cuda.py", "test_indexing.py"}  # One worker takes these, to bound the device's memory.


class Share:
    """A pytest plugin that keeps one worker's tests."""

    def __init__(self, worker, workers):
        self.worker, self.workers = worker, workers

    def pytest_collection_modifyitems(self, items):
        owners = (0 if item.path.name in LARGE_TENSORS else i % self.workers for i, item in enumerate(items))
        items[:] = [item for item, owner in zip(items, owners, strict=True) if owner == self.worker]


def run_share(worker, workers, pytest_arguments):
    options = ["-q", "-p", "no:cacheprovider", f"--ignore={FOLDER / 'test_compile.py'}", *pytest_arguments]
    return pytest.main([str(FOLDER), *options], plugins=[Share(worker, workers)])


def run_tests(pytest_arguments):
    """Returns whether tests ran and all passed."""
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
        return result.returncode

    with ThreadPoolExecutor(workers) as pool:
        codes = set(pool.map(start, range(workers)))
    return codes - {pytest.ExitCode.NO_TESTS_COLLECTED} == {pytest.ExitCode.OK}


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
    passed = run_tests(pytest_arguments)
    timed = subprocess.run([sys.executable, "-m", "benchmarks", "gpu", "--no-write"]).returncode == 0
    place = "in Triton's interpreter" if interpreted else f"on {torch.cuda.get_device_name()}"
    print(f"{'Passed' if passed and timed else 'FAILED'} {place}, in {time.monotonic() - started:.0f} s.")
    sys.exit(not (passed and timed))


if __name__ == "__main__":
    main()
