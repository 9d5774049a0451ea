"""Log-probability, entropy and sampling in Triton."""

import numpy as np
import pytest
import torch

import keepbit
import keepbit.torch
from keepbit._operators import choice as kernels
from keepbit.torch._runtime.launch import prepare
from keepbit.torch._runtime.signatures import layouts_of, signature
from tests.cases import choice
from tests.cases.choice import choice_case
from tests.gpu.device import DEVICE, for_each
from tests.operators.test_choice import check_entropy_alone, check_everything

pytestmark = pytest.mark.compiles


@for_each(choice.CHOICE, few=0)
def test_values_gradients_and_samples(front, case):
    check_everything(front, case.arguments())


@for_each(choice.CHOICE[:1], few=0)
@pytest.mark.interpreted
def test_entropy_alone(front, case):
    check_entropy_alone(front, choice.without_index(case.arguments()))


def test_rows_longer_than_a_tile(front, launches):
    check_everything(front, choice_case((2, 9000), "float16", mask="bit").arguments())
    assert launches == ["choice_kernel", "choice_backward_kernel", "uniform_kernel", "sample_kernel"]


@pytest.mark.parametrize("seed", [3, 2**64 - 1])
def test_samples_are_the_cpus_under_a_number_or_a_tensor(seed):
    x = np.random.default_rng(0).standard_normal((200, 7), np.float32)
    for given in (seed, torch.tensor(np.uint64(seed).astype(np.int64), device=DEVICE)):
        sample = keepbit.torch.masked_sample(torch.tensor(x, device=DEVICE), seed=given)
        assert sample.tolist() == keepbit.masked_sample(x, seed=seed).tolist()


@pytest.mark.parametrize(
    ("parts", "expected"), [((0, 0), 1), ((1 - 2**-24, 2**-24 - 2**-48), 4500), ((1, 0.5), 4500)]
)
@pytest.mark.interpreted
def test_the_lowest_and_the_highest_number_find_a_visible_position(parts, expected):
    x, position = torch.zeros(5000, device=DEVICE), torch.arange(5000, device=DEVICE)
    operands = {"x": x, "where": (position > 0) & (position <= 4500), "u": x.new_tensor(parts)}
    layouts = layouts_of(operands, map(signature, operands.values()))
    assert (
        prepare(kernels.SAMPLE, kernels.ChoiceOptions(1.0), x.device, layouts)(*operands.values())[0]
        == expected
    )


@pytest.mark.interpreted
def test_too_large_an_index_gives_nan_and_no_gradient(monkeypatch):
    if DEVICE == "cpu":  # as on a device, whose index the host cannot see
        monkeypatch.setattr("keepbit.torch._functions.choice.checked", lambda name, index, *_: index)
    x = torch.zeros(3, 5, device=DEVICE, requires_grad=True)
    log_prob = keepbit.torch.masked_log_prob(x, torch.tensor([5, 2**40, 4], device=DEVICE))
    assert log_prob.isnan().tolist() == [True, True, False]
    assert torch.autograd.grad(log_prob.sum(), x)[0].any(-1).tolist() == [False, False, True]
