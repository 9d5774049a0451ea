import numpy as np
import pytest

import keepbit
from tests.operators.front_ends import NumpyFrontEnd, TorchFrontEnd


@pytest.fixture(scope="session", params=[NumpyFrontEnd(), TorchFrontEnd()], ids=["numpy", "torch"])
def front(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    before = keepbit.get_num_threads()
    yield keepbit.set_num_threads
    keepbit.set_num_threads(before)
