"""Dropout beside the floor (`x * s`: one read and one write), PyTorch, JAX and ONNX Runtime."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import keepbit.torch as kb

from ._peers import as_tensor, backward_of, compiled, jitted, onnx_operator
from .harness import Figure, Report, at_least, at_most, check_agreement, duration, race, saved_bytes, times

P = 0.1
SCALE = 1 / (1 - P)
SIZES = {"512": 2**9, "8K": 2**13, "64K": 2**16, "1M": 2**20, "4M": 2**22, "16M": 2**24}


def nonzero(*shape: int) -> torch.Tensor:
    """Data in which a zero can only mean "dropped"."""
    return torch.rand(shape) + 1


def check_drops(name: str, y: torch.Tensor, x: torch.Tensor, p: float = P, draws: int | None = None) -> None:
    """The contenders' masks differ, so each must drop about the share `p` and scale the rest."""
    keep = y != 0
    check_agreement(name, y, x.double() * keep / (1 - p), tolerance=4 * torch.finfo(x.dtype).eps)
    dropped = 1 - keep.count_nonzero().item() / keep.numel()
    if abs(dropped - p) > 5 * math.sqrt(p * (1 - p) / (draws or x.numel())):
        raise AssertionError(f"{name} dropped {dropped:.2%} of the elements at p={p}")


def torch_dropout(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x, P)


def jax_dropout(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - P, x.shape), x * SCALE, 0)


def forward(report: Report) -> None:
    peers = ["PyTorch", "compiled", "JAX", "ONNX Runtime"]
    table = report.table(
        "Dropout forward",
        ["elements", "keepbit", "keepbit / floor", *(f"{peer} / keepbit" for peer in peers)],
        "float32 at p=0.1. The input needs a gradient, so keepbit and PyTorch also save their masks.",
    )
    floor_targets = {"4M": at_most(1.25)}
    torch_targets = {"512": at_least(1 / 2.5), "64K": at_least(5), "4M": at_least(20)}
    for label in filter(table.wants, SIZES):
        x = nonzero(SIZES[label]).requires_grad_()
        contenders = {
            "keepbit": partial(kb.dropout, x, P),
            "PyTorch": partial(F.dropout, x, P),
            "compiled": compiled(torch_dropout, x),
            "JAX": jitted(jax_dropout, jax.random.key(0), x),
            "ONNX Runtime": onnx_operator("Dropout", x, np.float32(P), np.True_),
        }
        for name, contender in contenders.items():
            check_drops(name, as_tensor(contender()), x)
        result = race({"floor": partial(torch.mul, x.detach(), SCALE), **contenders})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor"), floor_targets.get(label)),
            times(result.ratio("PyTorch", "keepbit"), torch_targets.get(label)),
            *(times(result.ratio(peer, "keepbit")) for peer in peers[1:]),
        )


def backward(report: Report) -> None:
    table = report.table(
        "Dropout backward",
        ["elements", "keepbit", "keepbit / floor", "PyTorch / keepbit", "keepbit saves", "PyTorch saves"],
        "Through `torch.autograd.grad`, whose own cost the floor does not pay. Bits are for each element.",
    )
    for label in filter(table.wants, SIZES):
        x, dy = nonzero(SIZES[label]).requires_grad_(), nonzero(SIZES[label])
        contenders = {"floor": partial(torch.mul, dy, SCALE)}
        bits = {}
        for name, dropout in {"keepbit": kb.dropout, "PyTorch": F.dropout}.items():
            y = dropout(x, P)
            contenders[name] = backward_of(y, x, dy)
            check_agreement(name, contenders[name](), dy * (y != 0) * SCALE)
            bits[name] = 8 * saved_bytes(partial(dropout, x, P)) / x.numel()
        result = race(contenders)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor"), at_most(1.2) if label == "4M" else None),
            times(result.ratio("PyTorch", "keepbit")),
            Figure(bits["keepbit"], " bit", at_most(1)),
            Figure(bits["PyTorch"], " bits"),
        )


def types_and_layouts(report: Report) -> None:
    table = report.table(
        "Dropout in other types and layouts",
        ["input", "keepbit", "keepbit / floor", "PyTorch / keepbit"],
        "Forward, on about 4M elements that need a gradient.",
    )
    inputs: dict[str, Callable[[], torch.Tensor]] = {
        "float16": lambda: nonzero(2**22).half(),
        "bfloat16": lambda: nonzero(2**22).bfloat16(),
        "float64": lambda: nonzero(2**22).double(),
        "transposed (2048, 2048)": lambda: nonzero(2048, 2048).T,
        "heads transposed (16, 8, 512, 64)": lambda: nonzero(16, 512, 8, 64).transpose(1, 2),
        "channels-last (20, 64, 56, 56)": lambda: nonzero(20, 56, 56, 64).permute(0, 3, 1, 2),
        "channels-last (28, 3, 224, 224)": lambda: nonzero(28, 224, 224, 3).permute(0, 3, 1, 2),
        "rows of 7, contiguous": lambda: nonzero(600_000, 7),
        "rows of 7, cut from rows of 8": lambda: nonzero(600_000, 8)[:, :7],
    }
    for label in filter(table.wants, inputs):
        x = inputs[label]().requires_grad_()
        contenders = {"keepbit": partial(kb.dropout, x, P), "PyTorch": partial(F.dropout, x, P)}
        for name, contender in contenders.items():
            check_drops(name, contender(), x)
        result = race({"floor": partial(torch.mul, x.detach(), SCALE), **contenders})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor")),
            times(result.ratio("PyTorch", "keepbit"), None if label == "float64" else at_least(5)),
        )


def variants(report: Report) -> None:
    table = report.table(
        "Other forms of dropout",
        ["call", "keepbit", "keepbit / floor", "PyTorch / keepbit"],
        "Forward, on float32 of shape (20, 64, 56, 56) that needs no gradient.",
    )
    x, residual = nonzero(20, 64, 56, 56), nonzero(20, 64, 56, 56)

    def measure(label: str, ours: Callable, theirs: Callable, check: Callable) -> None:
        if not table.wants(label):
            return
        check("keepbit", ours())
        check("PyTorch", theirs())
        result = race({"floor": partial(torch.mul, x, SCALE), "keepbit": ours, "PyTorch": theirs})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor")),
            times(result.ratio("PyTorch", "keepbit")),
        )

    for p in (0.1, 0.5):
        check = partial(check_drops, x=x, p=p)
        measure(f"`dropout`, p={p}", partial(kb.dropout, x, p), partial(F.dropout, x, p), check)
    measure(
        "`dropout_add`",
        lambda: kb.dropout_add(x, residual, P),
        lambda: residual + F.dropout(x, P),
        lambda name, y: check_drops(name, y - residual, x),
    )
    check = partial(check_drops, x=x, draws=x.shape[0] * x.shape[1])
    measure("`dropout2d`", lambda: kb.dropout2d(x, P), lambda: F.dropout2d(x, P), check)


def run(report: Report) -> None:
    torch.manual_seed(0)
    forward(report)
    backward(report)
    types_and_layouts(report)
    variants(report)
