"""Run any kernel on tensors. A launcher is prepared from their layouts, and then only allocates and runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.kernel import Kernel, Result
from keepbit._formulas.namespace import Named
from keepbit._strides.axes import ITEM_SIZES, Strided, is_contiguous
from keepbit._strides.replay import prepared
from keepbit._strides.results import dense, result_layouts
from keepbit.torch._arguments.tensors import DTYPES, info, memory_order
from keepbit.torch._private.dispatch import empty_on_cpu
from keepbit.torch._private.modes import has_function_modes, without_function_modes
from keepbit.torch._runtime.backend import bind_on, thread_counts
from keepbit.torch._runtime.signatures import device_of, layouts_of, signature

Operands = tuple[Any, ...]  # in a given order, with None for those that are absent
Results = tuple[Any, ...]  # in the kernel's order, with None for those that are not wanted
Layouts = Mapping[str, Strided | None]  # of the operands but the seed, in order
Launcher = Callable[..., Results]  # takes the operands, and last the seed if the kernel has one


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
    """Shape inference: empty results, as a launcher would lay them out. Sizes may be symbolic."""
    wanted, first = describe(kernel, options, operands), next(iter(operands.values()))
    return tuple(_empty(wanted[name], operands, first) if name in wanted else None for name in kernel.results)


def _span(layout: Strided) -> int:
    """In bytes, from its first element in memory to the end of its last."""
    steps = zip(layout.shape, layout.strides, strict=True)
    return 0 if 0 in layout.shape else ITEM_SIZES[layout.dtype] + sum((n - 1) * stride for n, stride in steps)


def must_pack(layout: Any) -> bool:
    """Whether `contiguous()` would copy."""
    return 0 not in layout.shape and not is_contiguous(layout)


def _freed_storage(name: str, tensor: Tensor, span: int) -> ValueError:
    return ValueError(
        f"{'input' if name == 'x' else name} needs {tensor.storage_offset() * tensor.itemsize + span} bytes "
        f"of storage, but its storage holds {tensor.untyped_storage().nbytes()}; pass a tensor whose storage "
        "has not been freed or shrunk"
    )


def _launch(
    reads: Any, has_seed: bool, in_place: bool, empty: Any, wanted: Any, run: Any, *operands: Any
) -> Results:
    if has_function_modes():  # each question to a tensor would be put to them
        with without_function_modes():
            return _launch(reads, has_seed, in_place, empty, wanted, run, *operands)
    arrays: list[Tensor] = []
    results: list[Tensor | None] = []
    for place, name, item_size, span, packs in reads:
        tensor = operands[place]
        # FSDP frees a parameter's storage under its views, and no signature shows that.
        if span and tensor.untyped_storage().nbytes() < tensor.storage_offset() * item_size + span:
            raise _freed_storage(name, tensor, span)
        arrays.append(tensor.contiguous() if packs else tensor)
    for layout in wanted:
        if layout is None:
            results.append(None)
        else:
            results.append(tensor := arrays[0] if in_place and not results else empty(*layout))
            arrays.append(tensor)
    run(operands[-1] if has_seed else 0, arrays)
    return tuple(results)


def _empty_on(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def prepare(kernel: Kernel, options: Any, device: Any, layouts: Layouts, in_place: bool = False) -> Launcher:
    """`in_place` writes the first result over the first operand, or over the packed copy of that."""
    given, reads = {name: each for name, each in layouts.items() if each is not None}, []
    for place, (name, layout) in enumerate(layouts.items()):
        if layout is not None and name in kernel.operands:
            packs = name in kernel.packed and must_pack(layout)
            reads.append((place, name, ITEM_SIZES[layout.dtype], _span(layout), packs))
            given[name] = dense(layout.dtype, layout.shape) if packs else layout
    made = result_layouts(kernel, options, given, follows_order=True)
    if in_place:
        made[kernel.results[0]] = next(iter(given.values()))
    wanted = tuple(
        each and (each.shape, tuple(n // ITEM_SIZES[each.dtype] for n in each.strides), DTYPES[each.dtype])
        for each in map(made.get, kernel.results)
    )
    arrays = {name: given[name] for _, name, *_ in reads} | made
    empty = empty_on_cpu if device.type == "cpu" else partial(_empty_on, device)
    run = bind_on(device, kernel, options, arrays)
    return partial(_launch, tuple(reads), "seed" in kernel.operands, in_place, empty, wanted, run)


def _prepare_in_place(kernel: Kernel, options: Any, names: Any, signatures: Any, *_: Any) -> Launcher:
    return prepare(kernel, options, device_of(signatures), layouts_of(names, signatures), in_place=True)


def overwrite(kernel: Kernel, options: Any, seed: Any = None, **tensors: Tensor) -> Results:
    """Write the result over the first tensor, out of autograd's sight. The tensors are plain."""
    signatures = tuple(map(signature, tensors.values()))
    launcher = prepared(_prepare_in_place, kernel, options, tuple(tensors), signatures, *thread_counts())
    return launcher(*tensors.values(), seed)
