"""The two back ends, behind one function: bind a kernel to the layouts of its tensors."""

import ctypes
import functools
import importlib
import operator
import os
from collections.abc import Callable, Mapping, Sequence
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
from keepbit.torch._openmp import OPENMP
from keepbit.torch._tensors import DTYPE_NAMES

# It runs the kernel on tensors of those layouts, and a seed, which are at their `Places` in the sequence.
Bound = Callable[[Sequence[Any]], None]
Places = Mapping[str, int]
Backend = Callable[[Kernel, Any, Places, Sequence[Any]], Bound]


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """From a tuple to the tuple of its items at `places`, with no Python frame."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _layout(tensor: Tensor) -> Strided:
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return Strided(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), strides)


def _bind_on_cpu(kernel: Kernel, options: Any, places: Places, examples: Sequence[Any]) -> Bound:
    """The kernels run on PyTorch's threads."""
    threads, arrays = torch.get_num_threads(), {name: at for name, at in places.items() if name != "seed"}
    layouts = {name: _layout(examples[place]) for name, place in arrays.items()}
    program, call = prepare(kernel, options, framework_threads(threads), layouts)
    # The call's fields, picked from its own values, then the seed, then the addresses.
    sources = {name: at for at, name in enumerate((*call._fields, "seed", *arrays))}
    fields, tensors = picker([sources[name] for name in call._fields]), picker(list(arrays.values()))
    pack, run, data_ptr = records.head(call.__class__).pack, native_runner(), Tensor.data_ptr
    constants, seed_place = tuple(call), places.get("seed")
    alone = program.is_one_chunk and framework_team(1, 0)
    routine, plan = ctypes.c_void_p(program.kernel), program.plan

    def bound(values: Sequence[Any]) -> None:
        seed = 0 if seed_place is None else int(values[seed_place] or 0) % 2**64
        packed = pack(*fields((*constants, seed, *map(data_ptr, tensors(values)))))
        if lacking := run(routine, plan, packed, alone or framework_team(threads, OPENMP)):
            raise scratch_error(lacking)

    return bound


def _bind_on_gpu(kernel: Kernel, options: Any, places: Places, examples: Sequence[Any]) -> Bound:
    operators = _triton_operators()
    if kernel.operator not in operators:
        raise NotImplementedError(f"{kernel.name} has no GPU kernel")
    launch = getattr(operators[kernel.operator], kernel.name)

    def bound(values: Sequence[Any]) -> None:
        named = {name: values[place] for name, place in places.items()}
        if "seed" in named and not isinstance(named["seed"], Tensor):
            named["seed"] = (named["seed"] or 0) % 2**64
        launch(options, **named)

    return bound


def _triton_operators() -> Mapping[str, Any]:
    try:
        return importlib.import_module("keepbit._gpu").OPERATORS
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError(
            "keepbit's GPU kernels need Triton, which is missing; run `pip install 'keepbit[gpu]'`"
        ) from error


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
    _triton_operators()
    return _bind_on_gpu
