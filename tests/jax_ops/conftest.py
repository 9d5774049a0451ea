"""Four virtual CPU devices, and the two forms of every operator."""

import os

import jax
import pytest

# XLA reads this when the first array is made.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4 " + os.environ.get("XLA_FLAGS", "")


def _exported(function):
    """An exported program holds the formulas, which are what every platform but the CPU runs."""
    return lambda *arrays: jax.export.export(jax.jit(function))(*arrays).call(*arrays)


@pytest.fixture(params=["kernel", "formula"])
def compiled(request):
    return {"kernel": jax.jit, "formula": _exported}[request.param]


@pytest.fixture
def quick_compilation():
    """For tests of logic, whose time is nearly all XLA's. Tests of rounding need it to optimize."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
