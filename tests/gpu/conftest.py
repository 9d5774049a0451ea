import numpy as np
import pytest

from tests.gpu.device import INTERPRETED, cpu_tensors_go_to


@pytest.fixture(autouse=True)
def triton_backend():
    with cpu_tensors_go_to("triton" if INTERPRETED else ""):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that have been launched, in order."""
    from keepbit._gpu.dropout import kernels  # this file is loaded without Triton too

    names = []
    kind = type(kernels.dropout_kernel)
    run = kind.run

    def record(kernel, **arguments):
        names.append(kernel.__name__)
        return run(kernel, **arguments)

    monkeypatch.setattr(kind, "run", record)
    return names
