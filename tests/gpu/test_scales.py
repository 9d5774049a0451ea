"""Every back end clamps a scale that the compute type cannot hold, and honours any temperature."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import keepbit.torch as kb
from keepbit.torch._functions.choice import SAMPLE
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.operator import Operator
from tests.cases.softmax import EXTREMES, extreme_rows
from tests.gpu.device import DEVICE, SIMULATED, check_softmax, cpu_tensors_go_to
from tests.operators.test_choice import check_everything
from tests.reference.choice import uniform

THIRD, HIDDEN = 1 / 3, -math.inf
CAPPED = 1 / (2 + math.exp(-2))


# To compile these would take long, so in the simulator they are for `make stress`.
TRITON = pytest.param("Triton", marks=[pytest.mark.interpreted] + [pytest.mark.stress] * SIMULATED)


@pytest.fixture(params=[TRITON, "the CPU's kernels", "the formulas"])
def device(request):
    if request.param == "Triton":
        yield DEVICE
    elif request.param == "the formulas":
        with (
            mock.patch.object(Operator, "run_if_plain", lambda *_: None),
            mock.patch.object(Operator, "__call__", by_formula),
        ):
            yield "cpu"
    else:
        with cpu_tensors_go_to(""):
            yield "cpu"


def by_formula(operator, options, call=None, /, **named):
    if operator is SAMPLE:  # its formula for export draws other numbers
        u = torch.tensor(uniform(named["x"].shape[:-1], named["seed"]))
        return (SAMPLE.definition.formula(XP, options, named["x"], torch.stack([u, 0 * u], -1))["index"],)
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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "size", "temperature"), EXTREMES)
def test_logits_and_temperatures_at_the_ends_of_the_type(device, front, dtype, size, temperature):
    arguments = {"x": extreme_rows(dtype, size), "temperature": temperature}
    check_softmax(arguments, log=False)
    log_p = check_softmax(arguments, log=True)
    arguments["index"] = np.where(log_p == HIDDEN, 1, log_p).argmin(
        -1
    )  # the least likely that has a gradient
    check_everything(front, arguments)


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
