"""`torch.distributed`. Processes are slow to start, so each launch runs many checks."""

import pytest
import torch

import keepbit.torch as kt
from tests.distributed import autograd_checks, model_checks, operator_checks
from tests.distributed.ranks import checks_in, launch


@pytest.fixture(scope="module", autouse=True)
def _cached_kernels():
    """Compile here, so that the ranks do not each compile the same kernels."""
    for dtype in (torch.float32, torch.float64):
        x = torch.ones(2, 2, dtype=dtype, requires_grad=True)
        kt.masked_softmax(kt.dropout(kt.attention(x, x, x))).sum().backward()


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.stress), 4])
def test_operators_and_models(count, tmp_path):
    once = [operator_checks.compiled_calls_agree, *checks_in(autograd_checks)] if count == 2 else []
    launch(count, checks_in(operator_checks, model_checks) + once, tmp_path)
