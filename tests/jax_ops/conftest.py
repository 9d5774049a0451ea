"""Four virtual CPU devices, and the two forms of every operator."""

import os

import jax
import pytest

# XLA reads this when the first array is made.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4 " + os.environ.get("XLA_FLAGS", "")


def _exported(function):
    """An exported program holds the formulas, which are what every platform but the CPU runs."""
    return lambda *arrays: jax.export.export(jax.jit(function))(*arrays).call(*arrays)


@pytest.fixture(params=[jax.jit, _exported], ids=["kernel", "formula"])
def compiled(request):
    return request.param
