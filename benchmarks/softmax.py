"""Masked softmax beside PyTorch and JAX with the same mask, and ONNX Runtime and oneDNN with none."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import torch

import keepbit.torch as kb

from ._peers import as_tensor, backward_of, compiled, jitted, onnx_operator
from .harness import (
    Report,
    at_least,
    at_most,
    check_agreement,
    duration,
    in_fresh_process,
    megabytes,
    peak_growth,
    race,
    times,
    under,
)

SCORES = {str(shape): shape for shape in [(32, 12, 128, 128), (2, 12, 512, 512)]}
SMALL_SCORES = {str(shape): shape for shape in [(8, 6, 197, 197), (1, 4, 64, 64)]}
TARGET_ROW_LENGTHS = 128, 197, 512  # beside ONNX Runtime


def scattered(*shape: int, axis: int = -1) -> torch.Tensor:
    """A mask with 80% visible. Each row shows something, since PyTorch gives NaN for one that does not."""
    visible = torch.rand(shape) < 0.8
    return visible | ~visible.any(axis, keepdim=True)


def scores_and_mask(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(shape), scattered(shape[0], 1, 1, shape[-1])


def torch_softmax(x: torch.Tensor, hidden: torch.Tensor, axis: int = -1, log: bool = False) -> torch.Tensor:
    return (torch.log_softmax if log else torch.softmax)(x.masked_fill(hidden, -math.inf), axis)


def where_softmax(x: torch.Tensor, visible: torch.Tensor, axis: int = -1, log: bool = False) -> torch.Tensor:
    return (torch.log_softmax if log else torch.softmax)(torch.where(visible, x, -math.inf), axis)


def jax_softmax(x: jax.Array, visible: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(visible, x, -jnp.inf))


def forward(report: Report) -> None:
    with_mask = {"PyTorch": at_least(4), "`torch.where`": None, "compiled": at_least(4), "JAX": at_least(4)}
    targets = with_mask | {"oneDNN": None}
    table = report.table(
        "Softmax forward",
        [
            "scores",
            "keepbit",
            "keepbit / floor",
            "keepbit / ONNX Runtime",
            *(f"{peer} / keepbit" for peer in targets),
        ],
        "float32, under a scattered (B, 1, 1, K) mask with 80% visible. PyTorch runs "
        "`x.masked_fill(hidden, -inf).softmax(-1)`; the same with `torch.where` saves it a pass. ONNX "
        "Runtime and oneDNN have no mask, and oneDNN's input is converted beforehand.",
    )
    shapes = SCORES | SMALL_SCORES
    for label in filter(table.wants, shapes):
        x, visible = scores_and_mask(shapes[label])
        contenders = {
            "keepbit": partial(kb.masked_softmax, x, visible),
            "PyTorch": partial(torch_softmax, x, ~visible),
            "`torch.where`": partial(where_softmax, x, visible),
            "compiled": compiled(torch_softmax, x, ~visible),
            "JAX": jitted(jax_softmax, x, visible),
            "ONNX Runtime": onnx_operator("Softmax", x),
            "oneDNN": partial(x.to_mkldnn().softmax, -1),
        }
        for name, contender in contenders.items():
            expected = torch_softmax(x, ~visible) if name in ("keepbit", *with_mask) else x.softmax(-1)
            check_agreement(name, as_tensor(contender()), expected)
        result = race({"floor": partial(torch.mul, x, 2.0), **contenders})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor")),
            times(
                result.ratio("keepbit", "ONNX Runtime"),
                at_most(0.9) if x.shape[-1] in TARGET_ROW_LENGTHS else None,
            ),
            *(
                times(result.ratio(peer, "keepbit"), targets[peer] if label in SCORES else None)
                for peer in targets
            ),
        )


def structured_masks(report: Report) -> None:
    table = report.table(
        "Softmax under masks that can be skipped",
        ["mask", "keepbit", "keepbit / with a scattered mask", "PyTorch / keepbit"],
        "Forward, on float32 of shape (2, 12, 512, 512).",
    )
    x, visible = scores_and_mask((2, 12, 512, 512))
    key, query = torch.arange(512), torch.arange(512)[:, None]
    lengths = torch.tensor([384, 128])
    rows = {
        "causal": ({"causal": True}, key > query, at_most(1)),
        "window=(64, 64)": ({"window": (64, 64)}, (key - query).abs() > 64, None),
        "lengths 384 and 128": ({"lengths": lengths}, key >= lengths.view(2, 1, 1, 1), None),
    }
    for label in filter(table.wants, rows):
        options, hidden, target = rows[label]
        ours, theirs = partial(kb.masked_softmax, x, **options), partial(torch_softmax, x, hidden)
        check_agreement("keepbit", ours(), theirs())
        result = race(
            {"keepbit": ours, "scattered": partial(kb.masked_softmax, x, visible), "PyTorch": theirs}
        )
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "scattered"), target),
            times(result.ratio("PyTorch", "keepbit")),
        )


def backward(report: Report) -> None:
    table = report.table(
        "Softmax backward",
        ["scores", "keepbit", "keepbit / `torch.mul(dy, y)`", "PyTorch / keepbit"],
        "Through `torch.autograd.grad`, under the scattered mask.",
    )
    for label in filter(table.wants, SCORES):
        x, visible = scores_and_mask(SCORES[label])
        y, dy = kb.masked_softmax(x.requires_grad_(), visible), torch.randn_like(x)
        ours, theirs = backward_of(y, x, dy), backward_of(torch_softmax(x, ~visible), x, dy)
        check_agreement("keepbit", ours(), theirs())
        result = race({"floor": partial(torch.mul, dy, y.detach()), "keepbit": ours, "PyTorch": theirs})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor"), at_most(1.25)),
            times(result.ratio("PyTorch", "keepbit")),
        )


@dataclass(frozen=True)
class Work:
    shape: tuple[int, ...]
    axis: int = -1
    log: bool = False
    dtype: torch.dtype = torch.float32


def other_shapes(report: Report) -> None:
    table = report.table(
        "Softmax in other shapes and types",
        ["work", "keepbit", "keepbit / floor", "PyTorch / keepbit", "`torch.where` / keepbit"],
        "Forward, each under a scattered mask of the input's own shape.",
    )
    rows = {
        "(500000, 6)": Work((500_000, 6)),
        "(64, 50257)": Work((64, 50257)),
        "axis 1 of (16, 21, 96, 96)": Work((16, 21, 96, 96), axis=1),
        "axis 0 of (2048, 2048)": Work((2048, 2048), axis=0),
        "log form, (32, 12, 128, 128)": Work((32, 12, 128, 128), log=True),
        "log form, (64, 50257)": Work((64, 50257), log=True),
        "bfloat16, (32, 12, 128, 128)": Work((32, 12, 128, 128), dtype=torch.bfloat16),
        "float16, (32, 12, 128, 128)": Work((32, 12, 128, 128), dtype=torch.float16),
    }
    for label in filter(table.wants, rows):
        work = rows[label]
        x, visible = torch.randn(work.shape, dtype=work.dtype), scattered(*work.shape, axis=work.axis)
        ours = partial(kb.masked_log_softmax if work.log else kb.masked_softmax, x, visible, axis=work.axis)
        theirs = partial(torch_softmax, x, ~visible, work.axis, work.log)
        check_agreement("keepbit", ours(), theirs(), tolerance=max(1e-5, 2 * torch.finfo(x.dtype).eps))
        where = partial(where_softmax, x, visible, work.axis, work.log)
        result = race(
            {"floor": partial(torch.mul, x, 2.0), "keepbit": ours, "PyTorch": theirs, "where": where}
        )
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "floor")),
            times(result.ratio("PyTorch", "keepbit"), at_least(2)),
            times(result.ratio("where", "keepbit")),
        )


def bytes_beyond_output(rows: int, ours: bool) -> int:
    x, mask = torch.randn(rows, 512), scattered(rows, 512)
    softmax = kb.masked_softmax if ours else torch_softmax
    softmax(x[:1024], mask[:1024])  # Loads the kernel and starts the threads.
    return max(0, peak_growth(partial(softmax, x, mask)) - x.nbytes)


def memory(report: Report) -> None:
    table = report.table(
        "Softmax memory",
        ["input", "output", "keepbit, beyond the output", "PyTorch, beyond the output"],
        "How far one call raises a new process's peak resident memory, which Linux counts to about 0.3 MB.",
    )
    for rows in (20_000, 200_000):
        if table.wants(label := f"({rows}, 512)"):
            table.add(
                label,
                megabytes(rows * 512 * 4),
                megabytes(in_fresh_process(bytes_beyond_output, rows, True), under(1)),
                megabytes(in_fresh_process(bytes_beyond_output, rows, False)),
            )


def run(report: Report) -> None:
    torch.manual_seed(0)
    forward(report)
    structured_masks(report)
    backward(report)
    other_shapes(report)
    memory(report)
