"""The three back ends, behind one function: bind a kernel to the layouts of its tensors."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import Run, bind
from keepbit._cpu.threads import teams
from keepbit._strides.axes import Strided
from keepbit.torch._private.compiler import constant_when_traced
from keepbit.torch._runtime.formulas import kernels as formulas
from keepbit.torch._runtime.openmp import OPENMP
from keepbit.torch._runtime.triton.availability import device_obstacle, triton_obstacle

Backend = Callable[[Kernel, Any, Mapping[str, Strided]], Run]


def thread_counts() -> tuple[int, int | None]:
    """What a plan depends on, beside its call."""
    return torch.get_num_threads(), teams.chosen


def _bind_on_cpu(kernel: Kernel, options: Any, layouts: Mapping[str, Strided]) -> Run:
    """The kernels run on PyTorch's threads."""
    threads = torch.get_num_threads()
    launch = prepare(kernel, options, teams.framework_threads(threads), layouts)
    team = teams.ALONE if launch.program.is_one_chunk else teams.framework_team(threads, OPENMP)
    return bind(launch, team, list(layouts), Tensor.data_ptr)


def _bind_formulas(kernel: Kernel, options: Any, layouts: Mapping[str, Strided]) -> Run:
    if not formulas.serves(kernel):
        raise NotImplementedError(f"{kernel.name} has no formula")
    return functools.partial(formulas.run, kernel, options, tuple(layouts))


def _bind_on_gpu(kernel: Kernel, options: Any, layouts: Mapping[str, Strided]) -> Run:
    from keepbit.torch._runtime.triton import kernels

    if kernel.operator not in kernels.OPERATORS:  # no GPU has a kernel for it, so a warning would help nobody
        return _bind_formulas(kernel, options, layouts)
    return functools.partial(kernels.run, [], kernel, options, tuple(layouts))


@constant_when_traced
def why_no_kernel(device: torch.device) -> str:
    """Empty where kernels can run."""
    if device.type != "cuda":
        return "" if device.type == "cpu" else f"it has no kernels for the {device.type} device"
    return device_obstacle(device)


def chosen_backend() -> str:
    choice = os.environ.get("KEEPBIT_BACKEND", "")
    if choice not in ("", "triton", "formulas"):
        raise ValueError(
            f"KEEPBIT_BACKEND is {choice!r}; set it to 'triton' or 'formulas', or leave it unset"
        )
    return choice


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """It is imported, and the environment read, on first use."""
    choice = chosen_backend()
    if choice == "formulas":
        return _bind_formulas
    if reason := why_no_kernel(device):
        formulas.warn_once(device, reason)
        return _bind_formulas
    if device.type == "cpu" and not choice:
        return _bind_on_cpu
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            "KEEPBIT_BACKEND is 'triton', but only Triton's interpreter can run CPU tensors; "
            "set TRITON_INTERPRET=1 too"
        )
    if obstacle := triton_obstacle():
        raise ImportError(f"KEEPBIT_BACKEND is 'triton', but {obstacle}")
    return _bind_on_gpu


def bind_on(device: torch.device, kernel: Kernel, options: Any, layouts: Mapping[str, Strided]) -> Run:
    return (_bind_formulas if kernel.is_by_blocks else backend_for(device))(kernel, options, layouts)
