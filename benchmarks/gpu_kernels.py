"""Registers, spills and instructions of the main Triton kernels, compiled for an H100. It needs no GPU."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._gpu.attention.launch import attention, attention_backward
from keepbit._gpu.dropout.launch import apply_mask, dropout, keep_mask
from keepbit._gpu.launch import Launch
from keepbit._gpu.softmax.launch import softmax, softmax_backward
from keepbit._operators.attention import check_attention
from keepbit._operators.softmax import SoftmaxOptions

from ._gpu_compile import compile_launches, instructions, instructions_run, registers_and_spills, tile_loop
from .harness import Figure, Report, at_least, at_most

P = 0.1
SHAPE = (2**14, 2**12)
# Four calls of Philox decide 16 bits of each element. That settles 94% of blocks, and the mean is 3.7 calls.
PHILOX_CALLS = 4
TARGETED = "dropout, bfloat16"
MOST_INSTRUCTIONS = 30
HEAD_SIZES = (64, 128)

Plan = Callable[[], Iterable[Launch]]


class Cost(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float  # for each element


def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def main_calls() -> Iterator[tuple[str, Plan]]:
    draw = DropoutOptions(check_mask_box(SHAPE, (), None), P)
    bits = meta((SHAPE[0] * SHAPE[1] // 8,), torch.uint8)
    yield "keep_mask", partial(keep_mask, draw, bits=bits)
    for name in ("bfloat16", "float32"):
        dtype = getattr(torch, name)
        x, bias = meta(SHAPE, dtype), meta(SHAPE[1:], dtype)
        drop = partial(dropout, draw, x=x, out=x, bits=bits)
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


def cost_of(call: Plan) -> Cost:
    ((kernel, arguments),) = compile_launches(call(), "sm_90")
    if "BLOCK" in arguments:
        trips, elements = PHILOX_CALLS, arguments["BLOCK"]
    else:
        trips, elements = arguments["length"] // arguments["COLUMNS"], arguments["ROWS"] * arguments["length"]
    threads = 32 * kernel.metadata.num_warps
    return Cost(
        *registers_and_spills(kernel), instructions_run(instructions(kernel), trips) * threads / elements
    )


def attention_launches(head_size: int, p: float) -> dict[str, Launch]:
    x, stats = meta((4, 16, 2048, head_size), torch.bfloat16), meta((4, 16, 2048, 2), torch.float32)
    info = ArrayInfo(tuple(x.shape), "bfloat16")
    options = check_attention(info, info, info, {}, True, None, None, p, (), True, None)
    arrays = {"q": x, "k": x, "v": x, "out": x, "stats": stats}
    launches = (*attention(options, **arrays), *attention_backward(options, **arrays, dy=x, dq=x, dk=x, dv=x))
    return dict(zip(("forward", "dq", "dk and dv"), launches, strict=True))


def tile_cost(launch: Launch) -> tuple[Cost, int]:
    """For each score of a full tile, and the loop's instructions for Hopper's tensor cores."""
    ((kernel, arguments),) = compile_launches([launch], "sm_90")
    loop, form = tile_loop(instructions(kernel)), arguments["FORM"]
    for_each_score = len(loop) * 32 * kernel.metadata.num_warps / (form.queries * form.keys)
    return Cost(*registers_and_spills(kernel), for_each_score), sum("HGMMA" in line for line in loop)


def attention_table(report: Report) -> None:
    table = report.table(
        "Attention compiled for sm_90",
        [
            "kernel",
            "registers",
            "spilled bytes",
            "tensor core instructions",
            "instructions a score",
            "at p=0",
        ],
        f"Causal, in bfloat16, on 2,048 tokens with p={P}. Instructions are the SASS of one step over a "
        f"tile that hides nothing, with {PHILOX_CALLS} calls of Philox.",
    )
    for head_size in HEAD_SIZES:
        undropped = attention_launches(head_size, 0.0)
        for name, launch in attention_launches(head_size, P).items():
            if table.wants(label := f"{name}, heads of {head_size}"):
                cost, products = tile_cost(launch)
                table.add(
                    label,
                    Figure(cost.registers),
                    Figure(cost.spilled_bytes, target=at_most(0) if name == "forward" else None),
                    Figure(products, target=at_least(1)),
                    Figure(cost.instructions),
                    Figure(tile_cost(undropped[name])[0].instructions),
                )


def elementwise_table(report: Report) -> None:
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


def run(report: Report) -> None:
    elementwise_table(report)
    attention_table(report)
