"""Fused attention with dropout, beside the yardstick: PyTorch's fused kernel, which takes no dropout."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import keepbit
import keepbit.torch as kb

from ._peers import Products
from .harness import (
    Figure,
    Report,
    at_least,
    at_most,
    check_agreement,
    duration,
    in_fresh_process,
    megabytes,
    peak_resident_bytes,
    race,
    saved_bytes,
    times,
    under,
)

P = 0.1
ROUNDS = 5  # A call takes up to seconds.
SHAPES = {
    "(16, 12, 128, 64)": ((16, 12, 128, 64), False),
    "(4, 12, 512, 64)": ((4, 12, 512, 64), False),
    "(1, 12, 2048, 64), causal": ((1, 12, 2048, 64), True),
    "(8, 6, 197, 32)": ((8, 6, 197, 32), False),
    "(2, 8, 512, 128)": ((2, 8, 512, 128), False),
}


class Problem:
    """Inputs of shape (B, H, L, D), and one mask as keepbit's options and as PyTorch's."""

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        queries: int | None = None,
        dtype: torch.dtype = torch.float32,
        visible: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        batch, heads, keys, depth = shape
        query_shape = (batch, heads, queries or keys, depth)
        self.inputs = [torch.randn(s, dtype=dtype, requires_grad=True) for s in (query_shape, shape, shape)]
        self.dy = torch.randn(query_shape, dtype=dtype)
        self.options = options
        self.torch_options = {"attn_mask": visible, "is_causal": options.get("causal", False)}

    def keepbit(self, p: float = P, seed: int | None = None) -> torch.Tensor:
        return kb.attention(*self.inputs, dropout_p=p, seed=seed, **self.options)

    def keepbit_unmasked(self) -> torch.Tensor:
        return kb.attention(*self.inputs, dropout_p=P)

    def pytorch(self, p: float = 0.0) -> torch.Tensor:
        return F.scaled_dot_product_attention(*self.inputs, dropout_p=p, **self.torch_options)

    def step(self, forward: Callable[..., torch.Tensor], *args: object) -> Callable[[], list[torch.Tensor]]:
        """A call that runs forward and backward, and gives the output and the three gradients."""

        def call() -> list[torch.Tensor]:
            y = forward(*args)
            return [y, *torch.autograd.grad(y, self.inputs, self.dy)]

        return call

    def check(self) -> None:
        """Checks the very call that is timed: its first head against plain operators under its mask."""
        q, k, v = (x[0, 0].detach().float().requires_grad_() for x in self.inputs)
        scores = q @ k.T / math.sqrt(q.shape[-1])
        visible = torch.ones(scores.shape, dtype=torch.bool)
        if self.torch_options["is_causal"]:
            visible = visible.tril()
        if self.torch_options["attn_mask"] is not None:
            visible &= self.torch_options["attn_mask"][0, 0]
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        tolerance = max(1e-4, 4 * torch.finfo(self.dy.dtype).eps)
        check_agreement("PyTorch", self.pytorch()[0, 0], weights @ v, tolerance)
        y = (weights * kb.keep_mask(scores.shape, P, seed=1).to_bool() / (1 - P)) @ v
        expected = [y, *torch.autograd.grad(y, (q, k, v), self.dy[0, 0].float())]
        results = self.step(self.keepbit, P, 1)()
        for name, actual, wanted in zip(("output", "dq", "dk", "dv"), results, expected, strict=True):
            check_agreement(f"keepbit's {name}", actual[0, 0], wanted, tolerance)


def speed(report: Report) -> None:
    table = report.table(
        "Attention speed",
        [
            "(B, H, L, D)",
            "keepbit",
            "keepbit / yardstick",
            "keepbit at p=0 / yardstick",
            "PyTorch at p=0.1 / keepbit",
            "share of a product's rate",
        ],
        "float32, forward plus backward. keepbit runs at `dropout_p=0.1`, and the yardstick is PyTorch's "
        "fused kernel at `dropout_p=0`. The share counts the seven products of a fused step over the visible "
        "scores, beside the fastest large matrix product of PyTorch and NumPy.",
    )
    products = Products()
    for label in filter(table.wants, SHAPES):
        shape, causal = SHAPES[label]
        problem = Problem(shape, causal=causal)
        problem.check()
        contenders = {
            "keepbit": problem.step(problem.keepbit),
            "yardstick": problem.step(problem.pytorch),
            "keepbit at p=0": problem.step(problem.keepbit, 0.0),
            "PyTorch": problem.step(problem.pytorch, P),
        }
        result = race(contenders | products.contenders, rounds=ROUNDS)
        batch, heads, length, depth = shape
        scores = batch * heads * length * ((length + 1) / 2 if causal else length)
        share = products.share(result, "keepbit", 7 * 2 * scores * depth)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "yardstick"), at_most(0.95 if depth == 128 else 1.1)),
            times(result.ratio("keepbit at p=0", "yardstick")),
            times(result.ratio("PyTorch", "keepbit")),
            Figure(share, "%", at_least(90) if (length, depth) == (512, 64) else None),
        )


def half_precision(report: Report) -> None:
    table = report.table(
        "Attention in bfloat16",
        ["(B, H, L, D)", "keepbit", "keepbit / PyTorch", "forward alone"],
        "Forward plus backward, both sides at `dropout_p=0`. keepbit multiplies in float32, and PyTorch "
        "uses the processor's bfloat16 instructions if it has any.",
    )
    for label in filter(table.wants, SHAPES):
        shape, causal = SHAPES[label]
        problem = Problem(shape, dtype=torch.bfloat16, causal=causal)
        problem.check()
        contenders = {
            "keepbit": problem.step(problem.keepbit, 0.0),
            "PyTorch": problem.step(problem.pytorch),
            "keepbit's forward": partial(problem.keepbit, 0.0),
            "PyTorch's forward": problem.pytorch,
        }
        result = race(contenders, rounds=ROUNDS)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "PyTorch"), at_most(1)),
            times(result.ratio("keepbit's forward", "PyTorch's forward"), at_most(1)),
        )


def hidden_tiles(report: Report) -> None:
    table = report.table(
        "Attention with hidden tiles",
        ["mask", "visible", "keepbit", "keepbit / with no mask", "keepbit / yardstick"],
        "Forward plus backward. PyTorch is given each mask as a bool tensor.",
    )
    position = torch.arange(4096)
    window = ((position - position[:, None]).abs() <= 128)[None, None]
    lengths = torch.tensor([512, 300, 150, 62])
    padding = position[:512] < lengths.view(-1, 1, 1, 1)
    document = torch.repeat_interleave(torch.tensor([400, 90, 250, 30, 254]))
    packing = (document == document[:, None])[None, None]
    rows = {
        "`window=(128, 128)`, (1, 12, 4096, 64)": ((1, 12, 4096, 64), window, {"window": (128, 128)}),
        "padded by `lengths`, (4, 12, 512, 64)": ((4, 12, 512, 64), padding, {"lengths": lengths}),
        "padded by `where`, (4, 12, 512, 64)": ((4, 12, 512, 64), padding, {"where": padding}),
        "5 packed documents, (1, 12, 1024, 64)": ((1, 12, 1024, 64), packing, {"where": packing}),
    }
    for label in filter(table.wants, rows):
        shape, visible, options = rows[label]
        problem = Problem(shape, visible=visible, **options)
        problem.check()
        contenders = {
            "keepbit": problem.step(problem.keepbit),
            "no mask": problem.step(problem.keepbit_unmasked),
            "yardstick": problem.step(problem.pytorch),
        }
        result = race(contenders, rounds=3)
        table.add(
            label,
            Figure(100 * visible.float().mean().item(), "%"),
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "no mask"), at_most(0.2) if visible is window else None),
            times(result.ratio("keepbit", "yardstick")),
        )


def on_one_thread(call: Callable[[], object]) -> None:
    keepbit.set_num_threads(1)
    call()
    keepbit.set_num_threads(torch.get_num_threads())


def narrow_work(report: Report) -> None:
    table = report.table(
        "Attention with one head or one query",
        ["work", "keepbit", "keepbit / yardstick", "keepbit on one thread / keepbit"],
        "The shape is that of the keys. A step is forward plus backward; decoding is forward alone, with no "
        "dropout and no gradient.",
    )
    rows = {
        "one head, step, (1, 1, 2048, 64)": ((1, 1, 2048, 64), None, False),
        "one query, step, (1, 12, 4096, 64)": ((1, 12, 4096, 64), 1, False),
        "one query, decoding, (1, 1, 32768, 64)": ((1, 1, 32768, 64), 1, True),
    }
    for label in filter(table.wants, rows):
        shape, queries, decoding = rows[label]
        problem = Problem(shape, queries=queries)
        problem.check()
        ours = partial(problem.keepbit, 0.0) if decoding else problem.step(problem.keepbit)
        theirs = problem.pytorch if decoding else problem.step(problem.pytorch)
        with torch.set_grad_enabled(not decoding):
            result = race({"keepbit": ours, "yardstick": theirs, "one thread": partial(on_one_thread, ours)})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "yardstick")),
            times(result.ratio("one thread", "keepbit")),
        )


def saved_for_backward(report: Report) -> None:
    table = report.table(
        "Attention's bytes saved for backward",
        ["(B, H, L, D)", "keepbit", "keepbit / yardstick", "PyTorch at p=0.1"],
    )
    for label in filter(table.wants, SHAPES):
        shape, causal = SHAPES[label]
        problem = Problem(shape, causal=causal)
        ours = saved_bytes(problem.keepbit)
        table.add(
            label,
            megabytes(ours),
            times(ours / saved_bytes(problem.pytorch), at_most(1.05)),
            megabytes(saved_bytes(partial(problem.pytorch, P))),
        )


def peak_after_step(length: int) -> int:
    problem = Problem((1, 1, length, 32), causal=True)
    problem.step(problem.keepbit)()
    return peak_resident_bytes()


def peak_memory(report: Report) -> None:
    table = report.table(
        "Attention's peak memory",
        ["(B, H, L, D)", "more than at L=256", "one score matrix"],
        "The peak resident memory of a new process that runs forward and backward once, inputs included.",
    )
    if table.wants(label := "(1, 1, 20480, 32), causal"):
        peak_after_step(256)  # Fills the kernel cache: the compiler's own peak would hide the difference.
        growth = in_fresh_process(peak_after_step, 20480) - in_fresh_process(peak_after_step, 256)
        table.add(label, megabytes(growth, under(200)), megabytes(20480**2 * 4))


def run(report: Report) -> None:
    torch.manual_seed(0)
    speed(report)
    half_precision(report)
    hidden_tiles(report)
    narrow_work(report)
    saved_for_backward(report)
    peak_memory(report)
