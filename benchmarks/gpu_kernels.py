"""Registers, spills, loads and instructions of the main Triton kernels, as compiled. It needs no GPU."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from keepbit._contract.arrays import ArrayInfo
from keepbit._contract.dropout import DropoutOptions, MaskOptions, check_mask_box
from keepbit._gpu.attention.launch import attention, attention_backward
from keepbit._gpu.choice.launch import choice, choice_backward, sample
from keepbit._gpu.dropout.launch import apply_mask, dropout, keep_mask
from keepbit._gpu.launch import Launch
from keepbit._gpu.softmax.launch import softmax, softmax_backward
from keepbit._operators.attention import check_attention
from keepbit._operators.choice import ChoiceOptions
from keepbit._operators.softmax import SoftmaxOptions

from ._gpu_compile import (
    asynchronous_bytes,
    compile_launches,
    float64_instructions,
    instructions,
    instructions_run,
    posing_as,
    registers_and_spills,
    tile_loop,
    widest_load,
)
from .harness import Figure, Report, at_least, at_most

P = 0.1
SHAPE = (2**14, 2**12)
# Four calls of Philox decide 16 bits of each element. That settles 94% of blocks, and the mean is 3.7 calls.
PHILOX_CALLS = 4
TARGETED = "dropout, bfloat16"
MOST_INSTRUCTIONS = 30
HEAD_SIZES = (64, 128)
CARDS = ("sm_86", "sm_90")  # as in an RTX 3090 and an H100
EVERY_HEAD_SIZE = (40, 64, 72, 80, 128)
WHERE_SHAPES = {"no mask": None, "padding": (4, 1, 1, 2048), "a whole mask": (4, 1, 2048, 2048)}

Plan = Callable[[], Iterable[Launch]]


class Cost(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float  # for each element


def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        form, length = arguments["FORM"], arguments["length"]
        trips, elements = length // form.columns, form.rows * length
    threads = 32 * kernel.metadata.num_warps
    return Cost(
        *registers_and_spills(kernel), instructions_run(instructions(kernel), trips) * threads / elements
    )


def attention_launches(
    head_size: int,
    p: float,
    target: str = "sm_90",
    dtype: torch.dtype = torch.bfloat16,
    where: tuple[int, ...] | None = None,
) -> dict[str, Launch]:
    x, stats = meta((4, 16, 2048, head_size), dtype), meta((4, 16, 2048, 2), torch.float32)
    info = ArrayInfo(tuple(x.shape), "bfloat16")
    options = check_attention(info, info, info, {}, True, None, None, p, (), True, None)
    arrays = {"q": x, "k": x, "v": x, "out": x, "stats": stats}
    if where is not None:
        arrays["where"] = meta(where, torch.bool)
    with posing_as(target):
        backward = attention_backward(options, **arrays, dy=x, dq=x, dk=x, dv=x)
        return dict(
            zip(("forward", "dq", "dk and dv"), (*attention(options, **arrays), *backward), strict=True)
        )


def row_calls(length: int, dtype: torch.dtype) -> dict[str, Plan]:
    x, numbers, index = (
        meta((512, length), dtype),
        partial(meta, dtype=torch.float32),
        meta((512,), torch.int64),
    )
    plain, options = SoftmaxOptions(axis=1, scale=0.125, temperature=1.0), ChoiceOptions(0.7)
    picked = {"x": x, "index": index, "stats": numbers((512, 4))}
    each = numbers((512,))
    return {
        "softmax": partial(softmax, plain, x=x, out=x),
        "softmax backward": partial(softmax_backward, plain, dy=x, y=x, out=x),
        "log-probability": partial(choice, options, **picked, log_prob=each, entropy=each),
        "log-probability backward": partial(choice_backward, options, **picked, dlog_prob=each, out=x),
        "sampling": partial(sample, options, x=x, u=numbers((512, 2)), index=index),
    }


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


def attention_on_cards_table(report: Report) -> None:
    table = report.table(
        "Attention's loads and spills",
        ["kernel", *(f"{card}: {what}" for card in CARDS for what in ("load bytes", "spilled bytes"))],
        f"With p={P}, on 2,048 tokens. A load's bytes are those of the narrowest asynchronous one of `q`, "
        "`k`, `v` or `dy`, and 0 if a loop waits for those. "
        "Padding is a `where` with one row for each sequence.",
    )
    halves = itertools.product([torch.bfloat16], EVERY_HEAD_SIZE, WHERE_SHAPES)
    others = [
        (torch.float16, 72, "a whole mask"),
        (torch.float32, 64, "no mask"),
        (torch.float32, 64, "padding"),
    ]
    for (dtype, head_size, mask), name in itertools.product(
        [*halves, *others], ("forward", "dq", "dk and dv")
    ):
        if table.wants(label := f"{name}, {type_name(dtype)}, heads of {head_size}, {mask}"):
            figures = []
            for card in CARDS:
                launch = attention_launches(head_size, P, card, dtype, WHERE_SHAPES[mask])[name]
                ((kernel, _),) = compile_launches([launch], card)
                figures += [
                    Figure(asynchronous_bytes(kernel), target=at_least(16)) if dtype.itemsize == 2 else None,
                    Figure(registers_and_spills(kernel)[1], target=at_most(0) if name == "forward" else None),
                ]
            table.add(label, *figures)


def rows_on_cards_table(report: Report) -> None:
    table = report.table(
        "Rows' loads and float64",
        ["kernel", *(f"{card}: {what}" for card in CARDS for what in ("load bytes", "float64 instructions"))],
        "The widest load, and all the instructions of the PTX that touch a float64.",
    )
    for length, dtype in itertools.product((1000, 50257), (torch.bfloat16, torch.float32)):
        for name, call in row_calls(length, dtype).items():
            if table.wants(label := f"{name}, rows of {length:,}, {type_name(dtype)}"):
                figures = []
                for card in CARDS:
                    ((kernel, _),) = compile_launches(call(), card)
                    figures += [
                        Figure(widest_load(kernel), target=at_least(16)),
                        Figure(float64_instructions(kernel), target=at_most(0)),
                    ]
                table.add(label, *figures)


def run(report: Report) -> None:
    elementwise_table(report)
    attention_table(report)
    attention_on_cards_table(report)
    rows_on_cards_table(report)
