"""Attention as a server runs it: forward alone and without dropout, beside ONNX Runtime and PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F

import keepbit.torch as kb

from ._peers import Products, onnx_attentions
from .harness import Figure, Report, at_least, check_agreement, duration, race, times

SHAPES = {
    "(16, 12, 128, 64)": ((16, 12, 128, 64), False),
    "(16, 12, 128, 32)": ((16, 12, 128, 32), False),
    "(8, 12, 256, 64)": ((8, 12, 256, 64), False),
    "(4, 12, 512, 64)": ((4, 12, 512, 64), False),
    "(16, 12, 128, 64), causal": ((16, 12, 128, 64), True),
    "(4, 12, 512, 64), causal": ((4, 12, 512, 64), True),
}
SHARE = "share of a product's rate"


def full_rows(report: Report, products: Products) -> None:
    table = report.table(
        "Attention forward",
        ["(B, H, L, D)", "keepbit", "ONNX Runtime / keepbit", "PyTorch / keepbit", SHARE],
        "float32, without dropout. ONNX Runtime's time is the best of `Attention`, `MultiHeadAttention` and, "
        "for causal rows, `GroupQueryAttention`. The share counts two products over the visible scores, "
        "beside the fastest large matrix product of PyTorch and NumPy.",
    )
    for label in filter(table.wants, SHAPES):
        (batch, heads, length, depth), causal = SHAPES[label]
        # The heads lie side by side, as a projection leaves them.
        inputs = [torch.randn(batch, length, heads, depth).transpose(1, 2) for _ in range(3)]
        ours = partial(kb.attention, *inputs, causal=causal)
        pytorch = partial(F.scaled_dot_product_attention, *inputs, is_causal=causal)
        onnx = onnx_attentions(*inputs, causal)
        check_agreement("keepbit", ours(), pytorch())
        for name, call in onnx.items():
            expected = pytorch() if name == "Attention" else pytorch().transpose(1, 2).flatten(2)
            check_agreement(name, call(), expected)
        result = race({"keepbit": ours, "PyTorch": pytorch, **onnx, **products.contenders})
        scores = batch * heads * length * ((length + 1) / 2 if causal else length)
        target = at_least(78) if length == 128 and not causal else None
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(min(result.ratio(name, "keepbit") for name in onnx), at_least(1.25)),
            times(result.ratio("PyTorch", "keepbit")),
            Figure(products.share(result, "keepbit", 2 * 2 * scores * depth), "%", target),
        )


def packed(report: Report, products: Products) -> None:
    table = report.table(
        "Packed documents, forward",
        ["work", "keepbit", "PyTorch / keepbit", SHARE],
        "float32, through `varlen_attn`. PyTorch takes one document at a time, which beats padding them.",
    )
    if not table.wants(label := "64 documents of 16 to 150 tokens, 12 heads of 32"):
        return
    lengths = torch.linspace(16, 150, 64).long()[torch.randperm(64)]
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    inputs = [torch.randn(int(offsets[-1]), 12, 32) for _ in range(3)]
    ours = partial(kb.varlen_attn, *inputs, offsets, offsets, 150, 150)
    documents = list(zip(*(x.transpose(0, 1)[None].split(lengths.tolist(), 2) for x in inputs), strict=True))

    def pytorch() -> torch.Tensor:
        return torch.cat([F.scaled_dot_product_attention(*document) for document in documents], 2)

    check_agreement("varlen_attn", ours(), pytorch()[0].transpose(0, 1))
    result = race({"keepbit": ours, "PyTorch": pytorch, **products.contenders})
    table.add(
        label,
        duration(result.seconds("keepbit")),
        times(result.ratio("PyTorch", "keepbit")),
        Figure(products.share(result, "keepbit", 2 * 2 * 12 * lengths.square().sum().item() * 32), "%"),
    )


def run(report: Report) -> None:
    torch.manual_seed(0)
    products = Products()
    full_rows(report, products)
    packed(report, products)
