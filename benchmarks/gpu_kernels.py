"""Registers, spills and instructions of the main Triton kernels, compiled for an H100. It needs no GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._contract.softmax import SoftmaxOptions
from keepbit._gpu.dropout.launch import apply_mask, dropout, keep_mask
from keepbit._gpu.softmax.launch import softmax, softmax_backward

from ._gpu_compile import compile_launches, instructions, instructions_run, registers_and_spills
from .harness import Figure, Report, at_most

P = 0.1
SHAPE = (2**14, 2**12)
# Four calls of Philox decide 16 bits of each element. That settles 94% of blocks, and the mean is 3.7 calls.
PHILOX_CALLS = 4
TARGETED = "dropout, bfloat16"
MOST_INSTRUCTIONS = 30


class Cost(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float  # for each element


def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def main_calls() -> Iterator[tuple[str, Callable[[], None]]]:
    draw, seed = DropoutOptions(check_mask_box(SHAPE, (), None), P), meta((), torch.int64)
    bits = meta((SHAPE[0] * SHAPE[1] // 8,), torch.uint8)
    yield "keep_mask", partial(keep_mask, draw, seed=seed, bits=bits)
    for name in ("bfloat16", "float32"):
        dtype = getattr(torch, name)
        x, bias = meta(SHAPE, dtype), meta(SHAPE[1:], dtype)
        drop = partial(dropout, draw, x=x, seed=seed, out=x, bits=bits)
        yield f"dropout, {name}", drop
        yield f"dropout backward, {name}", partial(apply_mask, MaskOptions(SHAPE, P), x=x, bits=bits, out=x)
        yield f"dropout_add with bias, {name}", partial(drop, bias=bias, residual=x)
        options = SoftmaxOptions(axis=2, scale=0.125, temperature=1.0)
        for length in (128, 4096, 32768, 131072):
            x, padding = meta((8, 64, length), dtype), meta((8, 1, length), torch.bool)
            forward = partial(softmax, options, x=x, where=padding, out=x)
            yield f"masked softmax, rows of {length:,}, {name}", forward
            if length in (4096, 131072):
                backward = partial(softmax_backward, options, dy=x, y=x, out=x)
                yield f"softmax backward, rows of {length:,}, {name}", backward


def cost_of(call: Callable[[], None]) -> Cost:
    ((kernel, arguments),) = compile_launches(call, "sm_90")
    if "BLOCK" in arguments:
        trips, elements = PHILOX_CALLS, arguments["BLOCK"]
    else:
        trips, elements = arguments["length"] // arguments["COLUMNS"], arguments["ROWS"] * arguments["length"]
    threads = 32 * kernel.metadata.num_warps
    return Cost(
        *registers_and_spills(kernel), instructions_run(instructions(kernel), trips) * threads / elements
    )


def run(report: Report) -> None:
    table = report.table(
        "Kernels compiled for sm_90",
        ["kernel", "registers", "spilled bytes", "instructions an element"],
        "Read from the compiler's output; nothing here ran on a GPU. The tensors are contiguous, and softmax "
        "has a padding mask. Instructions are the SASS on a full block's path, with dropout's Philox loop "
        f"counted {PHILOX_CALLS} times, which settles 94% of blocks.",
    )
    for label, call in main_calls():
        if table.wants(label):
            cost = cost_of(call)
            table.add(
                label,
                Figure(cost.registers),
                Figure(cost.spilled_bytes, target=at_most(0)),
                Figure(cost.instructions, target=at_most(MOST_INSTRUCTIONS) if label == TARGETED else None),
            )
