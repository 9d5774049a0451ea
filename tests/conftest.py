"""Settings and markers for every test."""

import importlib
import os
import shutil
from importlib.util import find_spec
from unittest import mock

import pytest

# Inductor's caches on disk do not notice a change in a custom operator's Python.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# Workers share the cores, so a thread that spins while it waits only slows the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Triton reads this when it is first imported, which any use of torch._dynamo does.
os.environ.setdefault("TRITON_INTERPRET", "1")

if find_spec("hypothesis"):  # `make gpu-check` installs nothing
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    # The same examples at every run, and no deadline, since a first call compiles its kernel.
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")
    # Hypothesis also draws constants from whichever modules a worker happens to have imported.
    mock.patch.object(
        providers, "_get_local_constants", lambda: providers._local_constants, create=True
    ).start()


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_torchscript") and not hasattr(
        importlib.import_module("torch").jit, "script"
    ):
        pytest.skip("this PyTorch has no TorchScript")
    compiler = os.environ.get("CXX", "g++")
    if item.get_closest_marker("needs_compiler") and not shutil.which(compiler):
        pytest.skip(f"needs a C++ compiler, and {compiler} is not on PATH")
