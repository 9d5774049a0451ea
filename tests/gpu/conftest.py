import dataclasses
from functools import partial

import numpy as np
import pytest

from tests.cases.tensors import to_tensor, to_tensors
from tests.gpu.device import DEVICE, INTERPRETED, SIMULATED, cpu_tensors_go_to
from tests.operators.front_ends import TorchFrontEnd

CAPABILITIES = {"sm_80": 80, "sm_86": 86, "sm_90": 90}


def pytest_configure(config):
    for marker in (
        "compiles: the simulator runs it for each capability, and only in `make stress` unless it is quick",
        "quick(*names): `make test` runs it compiled, for these or for sm_80 and sm_90, at 2 s a kernel",
        "interpreted: `make test` runs it in Triton's interpreter, where a new kernel costs nothing",
    ):
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if SIMULATED and metafunc.definition.get_closest_marker("compiles"):
        metafunc.parametrize("simulator", CAPABILITIES, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not (SIMULATED and item.get_closest_marker("compiles")):
            continue
        quick = item.get_closest_marker("quick")
        if not quick or item.callspec.params["simulator"] not in (quick.args or ("sm_80", "sm_90")):
            item.add_marker(pytest.mark.stress)


@pytest.fixture(autouse=True)
def simulator(request):
    """Sends CPU tensors to the GPU back end, unless there is a device. It is None outside the simulator."""
    from tests import gpusim
    from tests.gpusim.for_keepbit import gpu_back_end

    if not SIMULATED:
        with cpu_tensors_go_to("triton" if INTERPRETED else ""):
            yield None
    elif gpusim.obstacle():
        pytest.skip(gpusim.obstacle())
    else:
        capability = CAPABILITIES[getattr(request, "param", "sm_90")]
        with gpusim.simulate(capability=capability) as device, gpu_back_end(), cpu_tensors_go_to("triton"):
            yield device


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Spare the interpreter two chores that change no result, and take half of its time."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    call = InterpretedFunction.__call__

    def call_directly(function, *args, **kwargs):
        # It patches `tl` anew at each inner call, though the launch has done so.
        is_ours = function.fn.__module__.startswith("keepbit.")
        return function.rewrite()(*args, **kwargs) if is_ours else call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_directly)
    # It does each integer operation again in 64 bits, for a check that it makes only when debugging.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.fixture(autouse=True)
def products_in_order(monkeypatch):
    """Add a product's terms one by one, as a GPU does in float32.

    NumPy's order depends on which operand is which. So backward, which works out `k @ q.T`, would get other
    logits than those that forward summed.
    """
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def multiply(builder, left, right, addend, *precision):
        total = addend.data
        for column, row in zip(left.data.T.astype(float), right.data, strict=True):
            total = (column[:, None] * row + total).astype(total.dtype)
        return TensorHandle(total, addend.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", multiply)


@pytest.fixture
def front(monkeypatch):
    for convert in (to_tensor, to_tensors):
        monkeypatch.setattr(f"tests.operators.front_ends.{convert.__name__}", partial(convert, device=DEVICE))
    return TorchFrontEnd()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that have gone through Triton's own entry, as a first call's do."""
    from keepbit._gpu.dropout import kernels  # this file is loaded without Triton too

    names = []
    kind = type(kernels.dropout_kernel)
    run = kind.run

    def record(kernel, **arguments):
        result = run(kernel, **arguments)
        names.append(kernel.__name__)
        return result

    monkeypatch.setattr(kind, "run", record)
    return names
