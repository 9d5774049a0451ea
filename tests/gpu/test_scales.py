"""A factor that the compute type cannot hold is clamped, and alike on every back end."""

import math
from unittest import mock

import pytest
import torch

import keepbit.torch as kb
from keepbit.torch._operators.base import Operator
from tests.gpu.device import DEVICE, cpu_tensors_go_to

THIRD, HIDDEN = 1 / 3, -math.inf
CAPPED = 1 / (2 + math.exp(-2))


@pytest.fixture(params=["Triton", "the CPU's kernels", "the formulas"])
def device(request):
    if request.param == "Triton":
        yield DEVICE
    elif request.param == "the formulas":
        with (
            mock.patch.object(Operator, "repeat", lambda *_: None),
            mock.patch.object(Operator, "__call__", by_formula),
        ):
            yield "cpu"
    else:
        with cpu_tensors_go_to(""):
            yield "cpu"


def by_formula(operator, options, call=None, /, **named):
    return operator.by_formula(options, {name: value for name, value in named.items() if value is not None})


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([0, 0, 0, 0], {"scale": 1e300}, [0.25] * 4),
        ([0, -1, 0, HIDDEN], {"scale": 1e300}, [0.5, 0, 0.5, 0]),
        ([1, HIDDEN, 2, HIDDEN], {"scale": 1e-60}, [0.5, 0, 0.5, 0]),
        ([1, 3, HIDDEN, 3], {"temperature": 1e-300}, [0, 0.5, 0, 0.5]),
        ([1, 3, HIDDEN, 3], {"temperature": 1e300}, [THIRD, THIRD, 0, THIRD]),
        ([0, 0, -1, HIDDEN], {"scale": 1e300, "temperature": 1e-300}, [0.5, 0.5, 0, 0]),
    ],
    ids=str,
)
def test_softmax(device, x, options, expected):
    x = torch.tensor(x, dtype=torch.float32, device=device, requires_grad=True)
    y = kb.masked_softmax(x, **options)
    assert y.tolist() == pytest.approx(expected, rel=1e-6, abs=0)
    assert not torch.autograd.grad(y, x, torch.zeros_like(y))[0].any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scale": 1e300}, [0.5, 0, 0.5]),
        ({"scale": 1e-60}, [THIRD] * 3),
        ({"scale": 1e300, "softcap": 2.0}, [CAPPED, 1 - 2 * CAPPED, CAPPED]),
        ({"softcap": 1e-300}, [THIRD] * 3),
    ],
    ids=str,
)
def test_attention(device, options, expected):
    q = torch.tensor([[0.5]], device=device, requires_grad=True)
    k = torch.tensor([[0.0], [-1], [0]], device=device)
    out = kb.attention(q, k, torch.eye(3, device=device), **options)
    assert out[0].tolist() == pytest.approx(expected, rel=1e-6, abs=0)
    assert not torch.autograd.grad(out, q, torch.zeros_like(out))[0].any()
