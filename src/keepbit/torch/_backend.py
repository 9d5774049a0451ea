"""The two back ends, behind one function: bind a kernel to the layouts of its tensors."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel
from keepbit._cpu import records
from keepbit._cpu.operators import prepare
from keepbit._cpu.program import native_runner
from keepbit._cpu.schedule import scratch_error
from keepbit._cpu.threads.teams import framework_team, framework_threads
from keepbit._strides.axes import Strided
from keepbit.torch._generated import Code, listed
from keepbit.torch._openmp import OPENMP
from keepbit.torch._tensors import DTYPE_NAMES
from keepbit.torch._triton.availability import triton_obstacle

# From examples of a kernel's arrays, to code that runs it on variables of their names, and on `seed`.
Backend = Callable[[Kernel, Any, Mapping[str, Tensor], bool], Code]


def _layout(tensor: Tensor) -> Strided:
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return Strided(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), strides)


def _bind_on_cpu(kernel: Kernel, options: Any, arrays: Mapping[str, Tensor], has_seed: bool) -> Code:
    """The kernels run on PyTorch's threads."""
    threads, layouts = torch.get_num_threads(), {name: _layout(each) for name, each in arrays.items()}
    program, call = prepare(kernel, options, framework_threads(threads), layouts)
    fields = {name: f"call_{name}" for name in call._fields} | {name: f"{name}.data_ptr()" for name in arrays}
    fields["seed"] = "int(seed or 0) % 2**64" if has_seed else "0"
    packed = f"pack({', '.join(fields[name] for name in call._fields)})"
    values = {f"call_{name}": value for name, value in call._asdict().items()} | {
        "run": native_runner(),
        "routine": ctypes.c_void_p(program.kernel),
        "plan": program.plan,
        "pack": records.head(call.__class__).pack,
        "alone": program.is_one_chunk and framework_team(1, 0),
        "team": functools.partial(framework_team, threads, OPENMP),  # a fork changes it
        "scratch_error": scratch_error,
    }
    team = "alone" if program.is_one_chunk else "team()"
    return Code([f"if lacking := run(routine, plan, {packed}, {team}): raise scratch_error(lacking)"], values)


def _bind_on_gpu(kernel: Kernel, options: Any, arrays: Mapping[str, Tensor], has_seed: bool) -> Code:
    from keepbit.torch._triton.kernels import bind_kernel

    seed = "seed if isinstance(seed, Tensor) else (seed or 0) % 2**64" if has_seed else "0"
    values = {"run": bind_kernel(kernel, options, arrays), "Tensor": Tensor}
    return Code([f"run({seed}, {listed(arrays)})"], values)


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
