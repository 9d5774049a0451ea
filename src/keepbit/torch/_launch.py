"""Run any kernel on tensors. A launcher is prepared once a signature, and then only binds addresses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel, Result
from keepbit.torch._backend import backend_for
from keepbit.torch._generated import Code, define, listed
from keepbit.torch._guards import GuardedCache, key_for
from keepbit.torch._internals import empty_on_cpu
from keepbit.torch._tensors import DTYPES, info, memory_order

Named = dict[str, Any]  # operands, results or gradients, without those that are absent
Operands = tuple[Any, ...]  # in a given order, with None for those that are absent
Results = tuple[Any, ...]  # in the kernel's order, with None for those that are not wanted
Launcher = Callable[..., Results]  # takes the operands


def _empty(result: Result, operands: Named, first: Tensor) -> Tensor:
    dtype = DTYPES[result.dtype]
    if result.like is not None:
        return torch.empty_like(operands[result.like], dtype=dtype)
    if result.ordered_as is not None:
        order = memory_order(operands[result.ordered_as])
        return torch.empty_permuted(result.shape, order, dtype=dtype, device=first.device)
    return first.new_empty(result.shape, dtype=dtype)


def describe(kernel: Kernel, options: Any, operands: Named) -> dict[str, Result]:
    return kernel.describe(options, **{name: info(each) for name, each in operands.items() if name != "seed"})


def allocate(kernel: Kernel, options: Any, operands: Named) -> Results:
    """Empty results. This is shape inference too, so sizes may be symbolic."""
    wanted, first = describe(kernel, options, operands), next(iter(operands.values()))
    return tuple(_empty(wanted[name], operands, first) if name in wanted else None for name in kernel.results)


def _span(tensor: Tensor) -> int:
    """In elements, from its first in memory to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)


def _freed_storage(name: str, tensor: Tensor) -> ValueError:
    needed = (tensor.storage_offset() + _span(tensor)) * tensor.itemsize
    return ValueError(
        f"{'input' if name == 'x' else name} needs {needed} bytes of storage, but its storage holds "
        f"{tensor.untyped_storage().nbytes()}; pass a tensor whose storage has not been freed or shrunk"
    )


def _check_storages(read: Mapping[str, Tensor]) -> Code:
    """FSDP frees a parameter's storage under its views, and no signature shows that."""
    lines = [
        f"if {name}.untyped_storage().nbytes() < ({name}.storage_offset() + {name}_span) * {each.itemsize}: "
        f"raise freed_storage('{name}', {name})"
        for name, each in read.items()
        if each.numel()
    ]
    spans = {f"{name}_span": _span(each) for name, each in read.items()}
    return Code(lines, spans | {"freed_storage": _freed_storage})


def _allocate_like(made: Mapping[str, Tensor], device: torch.device) -> Code:
    empty = empty_on_cpu if device.type == "cpu" else functools.partial(_empty_on, device)
    layouts = {
        f"{name}_layout": (tuple(each.shape), each.stride(), each.dtype) for name, each in made.items()
    }
    return Code([f"{name} = empty(*{name}_layout)" for name in made], layouts | {"empty": empty})


def prepare(kernel: Kernel, options: Any, operands: Mapping[str, Any], in_place: bool = False) -> Launcher:
    """For operands like these, in their order. `in_place` writes the result over the first."""
    given = {name: value for name, value in operands.items() if value is not None}
    unpacked = [name for name in kernel.packed if name in given and not given[name].is_contiguous()]
    given |= {name: given[name].contiguous() for name in unpacked}
    first_name, first = next(iter(given.items()))
    read = {name: each for name, each in given.items() if name in kernel.operands and name != "seed"}
    allocated = zip(kernel.results, allocate(kernel, options, given), strict=True)
    made = {name: each for name, each in allocated if each is not None}
    returned = listed(name if name in made else None for name in kernel.results)
    reused = {kernel.results[0]: first} if in_place else {}
    bind = backend_for(first.is_cuda)
    return define(
        kernel.name,
        operands,
        _check_storages({name: operands[name] for name in read}),
        Code([f"{name} = {name}.contiguous()" for name in unpacked], {}),
        Code([f"{name} = {first_name}" for name in reused], {}),
        _allocate_like({name: each for name, each in made.items() if name not in reused}, first.device),
        bind(kernel, options, read | made | reused, "seed" in operands),
        Code([f"return {returned}"], {}),
    )


_in_place: GuardedCache[Launcher] = GuardedCache()


def overwrite(kernel: Kernel, options: Any, x: Tensor, **others: Any) -> Results:
    """Write the result over `x`, out of autograd's sight. The tensors are plain."""
    key, tensors = (
        key_for((kernel, options), x),
        [x, *(each for name, each in others.items() if name != "seed")],
    )
    launcher = _in_place.find(key, tensors)
    if launcher is None:
        launcher = _in_place.keep(key, tensors, prepare(kernel, options, {"x": x, **others}, in_place=True))
    return launcher(x, *others.values())


def _empty_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
