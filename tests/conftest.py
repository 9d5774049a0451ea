"""Settings and markers for every test."""

import gc
import importlib
import os
import shutil
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.choosing import beyond_a_sample, beyond_each_value_once, by_test

# Inductor's caches on disk do not notice a change in a custom operator's Python.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# Or it starts a pool of processes, which imports PyTorch again, to compile a few small kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Workers share the cores, so a thread that spins while it waits only slows the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The frameworks and their compilers make millions of objects that live on, and each search visits them all.
gc.set_threshold(100_000)

if find_spec("hypothesis"):  # `make gpu-check` installs nothing
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    # The same examples at every run, and no deadline, since a first call compiles its kernel.
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    # `make stress` chooses this one, with a new `--hypothesis-seed` each time.
    settings.register_profile("fresh", settings.get_profile("seeded"), derandomize=False)
    settings.load_profile("seeded")
    # Hypothesis also draws constants from whichever modules a worker happens to have imported.
    mock.patch.object(
        providers, "_get_local_constants", lambda: providers._local_constants, create=True
    ).start()


# Folders whose tests cannot even be imported on this system, and why.
UNSUPPORTED = {}
if sys.platform != "linux":
    UNSUPPORTED["stress"] = "needs Linux's /proc, mprotect and glibc's heap checks"
    if not find_spec("triton"):
        UNSUPPORTED["gpu"] = "needs Triton, which has wheels only for Linux"
if sys.platform == "win32":
    UNSUPPORTED["distributed"] = "its ranks are forked, and Windows has no fork"


class UnsupportedModule(pytest.Module):
    def collect(self):
        pytest.skip(UNSUPPORTED[self.path.parent.name])


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.parent.name in UNSUPPORTED:
        return UnsupportedModule.from_parent(parent, path=module_path)
    return None


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-share",
        type=float,
        default=1.0,
        help="the share of each GPU test's `stress` cases to run, drawn by --hypothesis-seed (default: all)",
    )


def is_stress(item):
    return item.get_closest_marker("stress") is not None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    share, seed = config.getoption("--gpu-share"), config.getoption("--hypothesis-seed", None)
    if not 0 < share <= 1:
        raise pytest.UsageError(f"--gpu-share is {share}; it must be above 0, and at most 1")
    thinned = [item for item in items if item.get_closest_marker("each_value_once") and not is_stress(item)]
    for cases in by_test(thinned).values():
        always = cases[0].get_closest_marker("each_value_once").kwargs
        for item in beyond_each_value_once(cases):
            if not any(item.callspec.params[name] == value for name, value in always.items()):
                item.add_marker(pytest.mark.stress)

    yield  # `-m` and `-k` choose here

    on_gpus = by_test(item for item in items if item.path.parent.name == "gpu" and is_stress(item))
    left_out = {
        item for test, cases in on_gpus.items() for item in beyond_a_sample(cases, share, f"{seed} {test}")
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if seed := config.getoption("--hypothesis-seed", None):
        terminalreporter.write_line(f"Repeat these examples and GPU cases with: make stress SEED={seed}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_torchscript") and not hasattr(
        importlib.import_module("torch").jit, "script"
    ):
        pytest.skip("this PyTorch has no TorchScript")
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    if item.get_closest_marker("needs_compiler") and not shutil.which(compiler):
        pytest.skip(f"needs a C++ compiler, and {compiler} is not on PATH")
