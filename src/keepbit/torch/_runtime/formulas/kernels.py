"""Each kernel by its definition's formula."""

import math
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.bitmask import BitMask
from keepbit._contract.kernel import Kernel
from keepbit._formulas.namespace import Named
from keepbit._operators.choice import UNIFORM
from keepbit._operators.definition import Definition
from keepbit._operators.graph import EDGE_DOT, EDGE_SUM
from keepbit.torch._arguments.tensors import without_autocast
from keepbit.torch._runtime.formulas import attention, stream
from keepbit.torch._runtime.namespace import XP

_BLOCK_ELEMENTS = 2**24  # of the edges' rows that a formula holds at one time


def _runs_of_edges(operands: Named) -> Iterator[Named]:
    """There is always one."""
    _, heads, channels = operands["values"].shape
    size = max(_BLOCK_ELEMENTS // max(heads * channels, 1), 1)
    for first in range(0, max(len(operands["sources"]), 1), size):
        by_edge = operands.keys() & {"weights", "sources", "targets"}
        yield operands | {name: operands[name][first : first + size] for name in by_edge}


def _results(kernel: Definition, options: Any, seed: Any, device: torch.device, operands: Named) -> Named:
    if kernel is UNIFORM:
        return {"u": stream.uniform(math.prod(options.rows), seed, device).view(*options.rows, 2)}
    if kernel is EDGE_SUM:
        sums = (EDGE_SUM.wide_sums(XP, options, **run) for run in _runs_of_edges(operands))
        return {"out": sum(sums, next(sums))}
    if kernel is EDGE_DOT:
        return {
            "out": torch.cat([kernel.formula(XP, options, **run)["out"] for run in _runs_of_edges(operands)])
        }
    if (draw := kernel.draw(options)) is None:
        return kernel.formula(XP, options, **operands)
    keep = stream.keep_mask(draw.box, draw.p, seed, device)
    results = kernel.formula(XP, options, keep=keep, **operands)
    return results | {"bits": BitMask.from_bool(keep).bits} if draw.with_bits else results


def run(kernel: Any, options: Any, names: tuple[str, ...], seed: Any, tensors: list[Tensor]) -> None:
    """Fill the results among `tensors`. It makes no call that waits for the device."""
    arrays, device = dict(zip(names, tensors, strict=True)), tensors[0].device
    seed = 0 if seed is None else seed
    with torch.no_grad(), without_autocast(tensors[0]):
        if kernel.operator == "attention":  # it writes a block at a time
            return getattr(attention, kernel.name)(options, seed=seed, **arrays)
        wanted = {name: arrays.pop(name) for name in kernel.results if name in arrays}
        results = _results(kernel, options, seed, device, arrays)
        for name, result in wanted.items():
            # Through `data`, as a kernel writes: the caller says whether autograd is to count it.
            result.data.copy_(results[name])


def serves(kernel: Kernel) -> bool:
    return kernel.operator != "linear"  # PyTorch's own products serve that


@cache
def warn_once(device: torch.device, reason: str) -> None:
    slower = f"keepbit uses plain PyTorch operators on {device}, with the same masks, and this is slower"
    warnings.warn(f"{slower}: {reason}", stacklevel=1)
