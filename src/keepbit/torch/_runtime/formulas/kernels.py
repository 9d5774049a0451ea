"""Each kernel by its formula. A function here takes the options and the operands, and gives the results."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from keepbit import _formulas
from keepbit._contract.bitmask import BitMask
from keepbit._contract.kernel import Kernel
from keepbit._formulas import choice, graph
from keepbit.torch._runtime.formulas import attention, stream
from keepbit.torch._runtime.namespace import XP
from keepbit.torch._runtime.plain import Named, without_autocast

_BLOCK_ELEMENTS = 2**24  # of the edges' rows that a formula holds at one time


def _keep_mask(options: Any, seed: Any, device: torch.device) -> Tensor:
    return BitMask.from_bool(stream.keep_mask(options.box, options.p, seed, device)).bits


def _dropout(options: Any, seed: Any, device: torch.device, x: Tensor, **addends: Tensor) -> Named:
    keep = stream.keep_mask(options.box, options.p, seed, device)
    out = _formulas.dropout_add(XP, x, addends.get("residual"), addends.get("bias"), keep, options.p)
    return {"out": out, "bits": BitMask.from_bool(keep).bits} if options.with_bits else {"out": out}


def _apply_mask(options: Any, x: Tensor, bits: Tensor) -> Tensor:
    return _formulas.apply_mask(XP, x, BitMask(bits, options.mask_shape).to_bool(), options.p)


def _uniform(options: Any, seed: Any, device: torch.device) -> Tensor:
    return stream.uniform(math.prod(options.rows), seed, device).view(*options.rows, 2)


def _runs_of_edges(operands: Named) -> Iterator[Named]:
    """There is always one."""
    _, heads, channels = operands["values"].shape
    size = max(_BLOCK_ELEMENTS // max(heads * channels, 1), 1)
    for first in range(0, max(len(operands["sources"]), 1), size):
        by_edge = operands.keys() & {"weights", "sources", "targets"}
        yield operands | {name: operands[name][first : first + size] for name in by_edge}


def _edge_sum(options: Any, **operands: Tensor) -> Tensor:
    sums = (graph.edge_sum(XP, options, **run) for run in _runs_of_edges(operands))
    return sum(sums, next(sums))


def _edge_dot(options: Any, **operands: Tensor) -> Tensor:
    return torch.cat([graph.edge_dot(XP, options, **run) for run in _runs_of_edges(operands)])


_FORMULAS: dict[str, Callable[..., Tensor | Named]] = {
    "keep_mask": _keep_mask,
    "dropout": _dropout,
    "apply_mask": _apply_mask,
    "softmax": partial(_formulas.softmax, XP),
    "softmax_backward": partial(_formulas.softmax_backward, XP),
    "choice": partial(choice.choice, XP),
    "choice_backward": lambda options, stats, **operands: choice.choice_backward(XP, options, **operands),
    "uniform": _uniform,
    "sample": partial(choice.sample, XP),
    "segment_softmax": partial(graph.segment_softmax, XP),
    "segment_softmax_backward": partial(graph.segment_softmax_backward, XP),
    "edge_sum": _edge_sum,
    "edge_dot": _edge_dot,
}


def run(kernel: Kernel, options: Any, names: tuple[str, ...], seed: Any, tensors: list[Tensor]) -> None:
    """Fill the results among `tensors`. It makes no call that waits for the device."""
    arrays, device = dict(zip(names, tensors, strict=True)), tensors[0].device
    seed = 0 if seed is None else seed
    with torch.no_grad(), without_autocast(tensors[0]):
        if kernel.operator == "attention":  # it writes a block at a time
            return getattr(attention, kernel.name)(options, seed=seed, **arrays)
        wanted = {name: arrays.pop(name) for name in kernel.results if name in arrays}
        draws = {"seed": seed, "device": device} if "seed" in kernel.operands else {}
        results = _FORMULAS[kernel.name](options, **draws, **arrays)
        for name, result in wanted.items():
            # Through `data`, as a kernel writes: the caller says whether autograd is to count it.
            result.data.copy_(results if isinstance(results, Tensor) else results[name])


def serves(kernel: Kernel) -> bool:
    return kernel.operator == "attention" or kernel.name in _FORMULAS


@cache
def warn_once(device: torch.device, reason: str) -> None:
    slower = f"keepbit uses plain PyTorch operators on {device}, with the same masks, and this is slower"
    warnings.warn(f"{slower}: {reason}", stacklevel=1)
