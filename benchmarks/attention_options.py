"""Attention on packed sequences, with its options, and in decoding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import keepbit
import keepbit.torch as kb

from .harness import (
    Figure,
    Report,
    at_most,
    check_agreement,
    duration,
    in_fresh_process,
    megabytes,
    peak_growth,
    race,
    times,
)

P = 0.1


def leaves(*shape: int) -> list[Tensor]:
    return [torch.randn(shape, requires_grad=True) for _ in range(3)]


def step(forward: Callable[..., Any], inputs: list[Tensor]) -> Callable[[], object]:
    """Forward plus backward, through every result."""
    first = forward(*inputs)
    gradients = list(map(torch.randn_like, first if isinstance(first, tuple) else [first]))
    return lambda: torch.autograd.grad(forward(*inputs), inputs, gradients)


def packed(report: Report) -> None:
    table = report.table(
        "Packed sequences",
        ["work", "keepbit", "visible share of the padded scores", "keepbit / PyTorch padded"],
        "Forward plus backward, with 12 heads of 64. `varlen_attn` runs at p=0.1, and PyTorch's fused "
        "kernel at p=0, on the sequences padded to the longest.",
    )
    if not table.wants(label := "16 sequences of 16 to 512 tokens"):
        return
    lengths = torch.linspace(16, 512, 16).long()[torch.randperm(16)]
    offsets, is_token = F.pad(lengths.cumsum(0), (1, 0)), torch.arange(512) < lengths[:, None]
    padded = leaves(16, 12, 512, 64)
    tokens = [each.detach().transpose(1, 2)[is_token].requires_grad_() for each in padded]
    ours = partial(kb.varlen_attn, cu_seq_q=offsets, cu_seq_k=offsets, max_q=512, max_k=512)
    theirs = partial(F.scaled_dot_product_attention, attn_mask=is_token[:, None, None])
    check_agreement("varlen_attn", ours(*tokens), theirs(*padded).transpose(1, 2)[is_token])
    result = race(
        {"keepbit": step(partial(ours, dropout_p=P), tokens), "PyTorch": step(theirs, padded)}, rounds=7
    )
    share = lengths.square().sum().item() / (16 * 512**2)
    ratio = times(result.ratio("keepbit", "PyTorch"), at_most(round(share, 3)))
    table.add(label, duration(result.seconds("keepbit")), Figure(share), ratio)


def _windowed(tokens: int) -> dict[str, Any]:
    return {"window": (32, 0)}


def _documents(tokens: int) -> dict[str, Any]:
    return {"starts": (torch.arange(tokens) // 128 * 128)[None], "causal": True}


def scaling(report: Report) -> None:
    table = report.table(
        "Ten times the tokens", ["mask and (H, L, D)", "keepbit", "at ten times L"], "Forward plus backward."
    )
    rows = {
        "`window=(32, 0)`, (1, 65536, 16)": (_windowed, 1, 65_536, 16),
        "`window=(32, 0)`, (4, 4096, 64)": (_windowed, 4, 4096, 64),
        "causal documents of 128, (4, 4096, 64)": (_documents, 4, 4096, 64),
    }
    for label in filter(table.wants, rows):
        masks, heads, tokens, depth = rows[label]
        steps = {
            name: step(partial(kb.attention, dropout_p=P, **masks(length)), leaves(heads, length, depth))
            for name, length in (("short", tokens), ("long", 10 * tokens))
        }
        result = race(steps, rounds=5)
        table.add(label, duration(result.seconds("short")), times(result.ratio("long", "short"), at_most(12)))


def options(report: Report) -> None:
    table = report.table(
        "The cost of an option",
        ["option", "keepbit", "/ without it"],
        "Forward plus backward on (2, 12, 512, 64), at p=0.1. `sinks` and `lse` have gradients.",
    )
    inputs, plain = leaves(2, 12, 512, 64), partial(kb.attention, dropout_p=P)
    sinks = torch.randn(12, requires_grad=True)
    rows = {
        "`softcap`": (step(partial(plain, softcap=50.0), inputs), 1.25),
        "`sinks`": (step(lambda q, k, v, sinks: plain(q, k, v, sinks=sinks), [*inputs, sinks]), 1.05),
        "`return_lse`": (step(partial(plain, return_lse=True), inputs), 1.05),
    }
    for label in filter(table.wants, rows):
        call, target = rows[label]
        result = race({"with": call, "without": step(plain, inputs)}, rounds=15)
        table.add(
            label, duration(result.seconds("with")), times(result.ratio("with", "without"), at_most(target))
        )


def decoding(report: Report) -> None:
    table = report.table(
        "Decoding",
        ["heads, groups and size", "keepbit", "keepbit / PyTorch"],
        "One query, 4,096 keys, forward.",
    )
    shapes = [(12, 12, 64), (32, 8, 128), (9, 3, 64), (32, 4, 64)]
    for dtype, target in ((torch.float32, 1), (torch.bfloat16, 1.25)):
        for heads, groups, depth in shapes:
            if not table.wants(label := f"{heads}, {groups}, {depth}, {str(dtype).removeprefix('torch.')}"):
                continue
            q, (k, v) = (
                torch.randn(1, heads, 1, depth, dtype=dtype),
                torch.randn(2, 1, groups, 4096, depth, dtype=dtype),
            )
            calls = {
                "keepbit": partial(kb.attention, q, k, v),
                "PyTorch": partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True),
            }
            check_agreement(
                label, calls["keepbit"](), calls["PyTorch"](), max(1e-4, 4 * torch.finfo(dtype).eps)
            )
            result = race(calls, rounds=15)
            ratio = times(result.ratio("keepbit", "PyTorch"), at_most(target))
            table.add(label, duration(result.seconds("keepbit")), ratio)


def _growth_with_bias(threads: int, groups: int) -> int:
    keepbit.set_num_threads(threads)

    def with_bias(length: int) -> Callable[[], object]:
        inputs = [torch.randn(heads, length, 64, requires_grad=True) for heads in (4, groups, groups)]
        inputs.append(torch.randn(length, length, requires_grad=True))
        return lambda: torch.autograd.grad(kb.attention(*inputs[:3], bias=inputs[3]).sum(), inputs)

    with_bias(16)()
    return peak_growth(with_bias(2048))


def scratch(report: Report) -> None:
    table = report.table(
        "Peak memory with a learned bias",
        ["4 heads of 64, on", "1 thread", "16 threads", "64 threads"],
        "How far forward plus backward raises a new process's peak, with a (2048, 2048) bias.",
    )
    for groups in (1, 4):
        if table.wants(label := f"{groups} group{'s' * (groups > 1)}"):
            table.add(
                label, *(megabytes(in_fresh_process(_growth_with_bias, n, groups)) for n in (1, 16, 64))
            )


def run(report: Report) -> None:
    torch.manual_seed(0)
    for measure in (packed, scaling, options, decoding, scratch):
        measure(report)
