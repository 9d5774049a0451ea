"""Run any kernel on tensors. A launcher is prepared once a signature, and then only binds addresses."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel, Result
from keepbit.torch._backend import backend_for, picker
from keepbit.torch._guards import GuardedCache, key_for
from keepbit.torch._internals import empty_on_cpu
from keepbit.torch._tensors import DTYPES, info, memory_order

Named = dict[str, Any]  # operands, results or gradients, without those that are absent
Operands = tuple[Any, ...]  # in a given order, with None for those that are absent
Results = tuple[Any, ...]  # in the kernel's order, with None for those that are not wanted
Launcher = Callable[[Operands], Results]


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
    made = [each for each in results[in_place:] if each is not None]
    # The kernel's arrays are the operands, and then the results that a launch allocates.
    places = {
        name: at
        for at, name in enumerate(operands)
        if name == "seed" or (name in given and name in kernel.operands)
    }
    wanted = [name for name, each in zip(kernel.results, results, strict=True) if each is not None]
    places |= dict(
        zip(wanted, [0] * in_place + list(range(len(values), len(values) + len(made))), strict=True)
    )
    pick_results = picker(
        [places[name] if name in wanted else len(values) + len(made) for name in kernel.results]
    )
    device = values[0].device
    bound = backend_for(device.type == "cuda")(kernel, options, places, (*values, *made))
    empty = empty_on_cpu if device.type == "cpu" else functools.partial(_empty_on, device)
    layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in made]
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
        arrays = (*operands, *itertools.starmap(empty, layouts), None)
        bound(arrays)
        return pick_results(arrays)

    return launch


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
    return launcher((x, *others.values()))


def _packed(places: Sequence[int], operands: Sequence[Any]) -> Operands:
    return tuple(value.contiguous() if place in places else value for place, value in enumerate(operands))


def _empty_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
