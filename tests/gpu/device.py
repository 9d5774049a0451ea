"""These tests run in Triton's interpreter if it is set, or else on CUDA, or else in the simulator."""

import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import keepbit.torch
from keepbit._strides import replay
from keepbit.torch._runtime.backend import backend_for
from tests import cases
from tests.cases.tensors import to_array, to_tensor, to_tensors
from tests.gpu import half_products

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if not INTERPRETED and torch.cuda.is_available() else "cpu"
SIMULATED = DEVICE == "cpu" and not INTERPRETED

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device; run `make gpu-check` on one")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="only the GPU simulator shows this")
both_forms = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


@contextlib.contextmanager
def cpu_tensors_go_to(backend):
    """`backend` is "triton", or "" for the CPU's kernels."""
    with mock.patch.dict(os.environ, KEEPBIT_BACKEND=backend):
        backend_for.cache_clear()
        replay.forget()
        try:
            yield
        finally:
            backend_for.cache_clear()
            replay.forget()


def for_each(case_list, few=2):
    """Parametrize by the list's quick cases, or by all in the simulator or under `KEEPBIT_ALL_CASES=1`.

    `make test` has time to compile only a `few`, which are spread over the quick ones.
    """
    no_type = pytest.mark.skipif(not find_spec("ml_dtypes"), reason="NumPy has no bfloat16 without ml_dtypes")
    quick = cases.quick(case_list)
    sampled = {id(quick[(2 * at + 1) * len(quick) // (2 * few)]) for at in range(few)}

    def marked(case):
        marks = [no_type] * ("bfloat16" in str(case)) + [pytest.mark.quick] * (id(case) in sampled)
        return pytest.param(case, marks=marks)

    chosen = case_list if SIMULATED or os.environ.get("KEEPBIT_ALL_CASES") == "1" else quick
    return pytest.mark.parametrize("case", [marked(case) for case in chosen], ids=str)


def quick_for(values, *quick):
    """Parameters, of which only the `quick` ones are for `make test`."""
    return [pytest.param(value, marks=[pytest.mark.stress] * (value not in quick)) for value in values]


def _each(convert, value):
    """Attention's result may be `(out, lse)`."""
    return tuple(map(convert, value)) if isinstance(value, tuple) else convert(value)


def differentiate(name, arguments, inputs, **options):
    """Call an operator on a case's arrays. Returns its results, and a function from `dy` to the gradients."""
    tensors = to_tensors(arguments, DEVICE)
    leaves = [tensors[name].requires_grad_() for name in inputs if tensors.get(name) is not None]
    result = getattr(keepbit.torch, name)(tensors.pop(inputs[0]), **tensors, **options)
    y, *rest = result if isinstance(result, tuple) and name != "attention" else [result]

    def backward(dy):
        dy = _each(lambda array: to_tensor(array, DEVICE), dy)
        return [to_array(gradient) for gradient in torch.autograd.grad(y, leaves, dy)]

    return _each(to_array, y), *rest, backward


def check_softmax(arguments, log):
    y, backward = differentiate("masked_log_softmax" if log else "masked_softmax", arguments, ["x", "bias"])
    cases.check_softmax(y, arguments, log)
    dy = cases.output_gradient(y, ignored=y == (-torch.inf if log else 0))
    dx, *dbias = backward(dy)
    cases.check_softmax_backward(dx, dy, y, arguments, log, *dbias)
    return y


def check_attention(arguments, is_fused=True):
    out, backward = differentiate("attention", arguments, ["q", "k", "v", "bias", "sinks"])
    dy = cases.output_gradient(out)
    gradients = backward(dy)
    if is_fused and arguments["q"].itemsize == 2:
        half_products.check_attention(out, gradients, dy, arguments)
    else:
        cases.check_attention(out, arguments)
        cases.check_attention_backward(gradients, dy, arguments)
    return out, *gradients
