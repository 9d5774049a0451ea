"""The operators in `torch.ops.keepbit`: schemas, shape inference and tracing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keepbit.torch as kt
from tests.torch_ops.calls import CALLS, Call


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "keepbit":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def _operator_calls(call):
    with _Recorder() as recorder:
        call.bound(torch.tensor(3))(*call.inputs(requires_grad=False))
        call.bound(2**63)(*call.inputs()).sum().backward()
        if call.name == "attention":  # no other has an operator for its tangent
            inputs = tuple(call.inputs(requires_grad=False))
            torch.func.jvp(call.bound(), inputs, inputs)
    return recorder.calls


def _sample(x, *, seed, training):
    return x.sum(-1) * kt.masked_sample(x, seed=seed)


NAMES = (
    "shared_axes",
    "keep_mask",
    "dropout_add",
    "dropout_linear",
    "masked_softmax",
    "attention",
    "capped",
    "graph",
    "log_prob",
)
CHECKED = [*(call for call in CALLS if call.name in NAMES), Call("sample", _sample, lambda n: [(n, 5)])]


@pytest.mark.parametrize("call", CHECKED, ids=lambda call: call.name)
def test_opcheck(call):
    for op, arguments in _operator_calls(call).items():
        leaves = [
            value.detach().clone().requires_grad_(value.is_floating_point())
            if isinstance(value, torch.Tensor)
            else value
            for value in arguments
        ]
        torch.library.opcheck(op, leaves)


def test_opcheck_reaches_every_operator():
    reached = {op.name() for call in CHECKED for op in _operator_calls(call)}
    assert reached == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("keepbit::")
    } - {"keepbit::seed_like"}


def test_pytorch_s_own_samples():
    pytest.importorskip("expecttest")
    subprocess.run([sys.executable, Path(__file__).with_name("opinfo_samples.py")], check=True)
