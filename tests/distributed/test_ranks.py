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


def test_two_ranks(tmp_path):
    checks = checks_in(operator_checks, model_checks, autograd_checks)
    launch(2, [*checks, operator_checks.compiled_calls_agree], tmp_path)


def test_the_operators_on_four_ranks(tmp_path):
    """Only these make a mesh that is split along both its axes."""
    launch(4, checks_in(operator_checks), tmp_path)


@pytest.mark.stress
def test_the_models_on_four_ranks(tmp_path):
    launch(4, checks_in(model_checks), tmp_path)


@pytest.mark.stress
def test_three_ranks(tmp_path):
    launch(3, checks_in(operator_checks, model_checks), tmp_path)
