"""Run any kernel on tensors. A launcher is prepared once a signature, and then only binds addresses."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from keepbit._contract.kernel import Kernel, Result
from keepbit._cpu.program import PLAN_CACHE_SIZE
from keepbit._cpu.threads.teams import framework_threads
from keepbit.torch._backend import backend_for
from keepbit.torch._internals import UNUSUAL_KEYS, dispatch_keys, empty_on_cpu
from keepbit.torch._tensors import DTYPES, info, memory_order

Named = dict[str, Any]  # operands, results or gradients, without those that are absent
Operands = tuple[Any, ...]  # in a given order, with None for those that are absent
Results = tuple[Any, ...]  # in the kernel's order, with None for those that are not wanted
Launcher = Callable[[Operands], Results]

_Value = TypeVar("_Value")


class Cache(dict[Hashable, _Value]):
    """Starts again when it is full, which costs a lookup nothing."""

    def keep(self, key: Hashable, value: _Value) -> _Value:
        if len(self) >= PLAN_CACHE_SIZE:
            self.clear()
        self[key] = value
        return value


def signature(operands: Operands) -> tuple[Any, ...] | None:
    """All that checks and launchers depend on, but the options. None unless every tensor is plain."""
    parts: list[Any] = [framework_threads(torch.get_num_threads()), backend_for(False)]
    for tensor in operands:
        if tensor is None:
            parts.append(None)
        elif (type(tensor) is Tensor or type(tensor) is Parameter) and not (
            dispatch_keys(tensor).raw_repr() & UNUSUAL_KEYS
        ):
            parts += (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.requires_grad)
        else:
            return None
    return tuple(parts)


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


def prepare(kernel: Kernel, options: Any, operands: Mapping[str, Any], in_place: bool = False) -> Launcher:
    """For operands like these, in their order. `in_place` writes the result over the first."""
    values = list(operands.values())
    given = {name: value for name, value in operands.items() if value is not None}
    packs = [
        at for at, name in enumerate(operands) if name in kernel.packed and not values[at].is_contiguous()
    ]
    if packs:
        launcher = prepare(
            kernel, options, dict(zip(operands, _packed(packs, values), strict=True)), in_place
        )
        return lambda operands: launcher(_packed(packs, operands))
    results = allocate(kernel, options, given)
    results = (values[0], *results[1:]) if in_place else results
    places = {
        name: place
        for place, (name, value) in enumerate((*operands.items(), *zip(kernel.results, results, strict=True)))
        if name in kernel.results or name in kernel.operands
        if value is not None or name == "seed"
    }
    device = values[0].device
    bound = backend_for(device.type == "cuda")(kernel, options, places, (*values, *results))
    empty = empty_on_cpu if device.type == "cpu" else functools.partial(_empty_on, device)
    layouts = [None if each is None else (tuple(each.shape), each.stride(), each.dtype) for each in results]
    # FSDP frees a parameter's storage under its views, and no signature shows that.
    spans = [
        (name, place, _span(values[place]), values[place].itemsize)
        for name, place in places.items()
        if place < len(values) and name != "seed" and values[place].numel()
    ]

    def launch(operands: Operands) -> Results:
        for name, place, span, size in spans:
            tensor = operands[place]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * size:
                raise _freed_storage(name, tensor)
        results: Results = (operands[0],) if in_place else ()
        for layout in layouts[in_place:]:
            results += (layout and empty(*layout),)
        bound(operands + results)
        return results

    return launch


_in_place: Cache[Launcher] = Cache()


def overwrite(kernel: Kernel, options: Any, **operands: Any) -> Results:
    """Write the result over the first operand, out of autograd's sight. The tensors are plain."""
    key = kernel, options, signature(tuple(value for name, value in operands.items() if name != "seed"))
    launcher = _in_place.get(key) or _in_place.keep(key, prepare(kernel, options, operands, in_place=True))
    return launcher(tuple(operands.values()))


def _packed(places: Sequence[int], operands: Sequence[Any]) -> Operands:
    return tuple(value.contiguous() if place in places else value for place, value in enumerate(operands))


def _empty_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
