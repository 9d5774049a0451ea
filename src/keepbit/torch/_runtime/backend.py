"""The two back ends, behind one function: bind a kernel to the layouts of its tensors."""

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
from keepbit.torch._runtime.openmp import OPENMP
from keepbit.torch._runtime.triton.availability import triton_obstacle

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


def _bind_on_gpu(kernel: Kernel, options: Any, layouts: Mapping[str, Strided]) -> Run:
    from keepbit.torch._runtime.triton.kernels import bind_kernel

    return bind_kernel(kernel, options, tuple(layouts))


@functools.cache
def backend_for(on_cuda: bool) -> Backend:
    """The back end for CUDA or for CPU tensors. It is imported, and the environment read, on first use."""
    choice = os.environ.get("KEEPBIT_BACKEND", "")
    if choice not in ("", "triton"):
        raise ValueError(f"KEEPBIT_BACKEND is {choice!r}; set it to 'triton', or leave it unset")
    if not (on_cuda or choice):
        return _bind_on_cpu
    if not on_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            "KEEPBIT_BACKEND is 'triton', but only Triton's interpreter can run CPU tensors; "
            "set TRITON_INTERPRET=1 too"
        )
    if obstacle := triton_obstacle():
        raise ImportError(f"keepbit's GPU kernels cannot run: {obstacle}")
    return _bind_on_gpu
