"""Where these tests run: on CUDA under `TRITON_INTERPRET=0`, and otherwise in Triton's interpreter."""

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
DEVICE = "cpu" if INTERPRETED else "cuda"

needs_cuda = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device; run `make gpu-check` on one")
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


def for_each(case_list, quick_step=1):
    """Parametrize a test by the list's quick cases, or by all under `KEEPBIT_ALL_CASES=1`.

    The interpreter leaves all but every `quick_step`-th of the quick ones to `-m stress`.
    """
    everything = os.environ.get("KEEPBIT_ALL_CASES") == "1"
    no_type = pytest.mark.skipif(not find_spec("ml_dtypes"), reason="NumPy has no bfloat16 without ml_dtypes")

    def marked(number, case):
        is_left = INTERPRETED and not everything and number % quick_step != 0
        return pytest.param(
            case, marks=[no_type] * ("bfloat16" in str(case)) + [pytest.mark.stress] * is_left
        )

    chosen = case_list if everything else cases.quick(case_list)
    return pytest.mark.parametrize("case", [marked(*each) for each in enumerate(chosen)], ids=str)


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
