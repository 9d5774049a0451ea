"""Log-probability, entropy and sampling under a mask, beside PyTorch's usual way."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import keepbit.torch as kb

from .harness import (
    Report,
    at_least,
    check_agreement,
    duration,
    in_fresh_process,
    megabytes,
    peak_growth,
    race,
    times,
)

SHAPES = [(512, 50_257), (4096, 64)]


def inputs(shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, a visible index for each row, and a mask that shows half."""
    visible = torch.empty(shape, dtype=torch.bool).bernoulli_(0.5)
    index = torch.randint(shape[-1], shape[:-1])
    return torch.randn(shape, requires_grad=True), index, visible.scatter_(-1, index[..., None], True)


def by_pytorch(x: Tensor, index: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """As `Categorical` does it with a filled mask. `log_p.exp()`, or a fill of -inf, is slower."""
    log_p = x.masked_fill(hidden, -1e9).log_softmax(-1)
    return log_p.gather(-1, index[..., None])[..., 0], -(log_p.softmax(-1) * log_p).sum(-1)


by_keepbit = partial(kb.masked_log_prob, return_entropy=True)


def step(
    forward: Callable[..., tuple[Tensor, Tensor]], x: Tensor, index: Tensor, mask: Tensor
) -> Callable[[], Tensor]:
    gradients = torch.ones(index.shape), torch.full(index.shape, 0.01)
    return lambda: torch.autograd.grad(forward(x, index, mask), x, gradients)[0]


def log_prob(report: Report) -> None:
    table = report.table(
        "Log-probability with entropy",
        ["logits", "keepbit", "PyTorch / keepbit", "compiled / keepbit"],
        "float32, half visible, forward plus backward. PyTorch runs `masked_fill`, `log_softmax`, `gather` "
        "and a sum.",
    )
    for shape in SHAPES:
        if not table.wants(str(shape)):
            continue
        x, index, visible = inputs(shape)
        steps = {
            "keepbit": step(by_keepbit, x, index, visible),
            "PyTorch": step(by_pytorch, x, index, ~visible),
            "compiled": step(torch.compile(by_pytorch, dynamic=False), x, index, ~visible),
        }
        check_agreement("the gradient", steps["keepbit"](), steps["PyTorch"]())
        result = race(steps)
        table.add(
            str(shape),
            duration(result.seconds("keepbit")),
            times(result.ratio("PyTorch", "keepbit"), at_least(6)),
            times(result.ratio("compiled", "keepbit"), at_least(3)),
        )


def sampled_by_pytorch(x: Tensor, hidden: Tensor) -> Tensor:
    return torch.multinomial(x.masked_fill(hidden, -torch.inf).softmax(-1), 1)


def sampling(report: Report) -> None:
    table = report.table(
        "A sample from each row",
        ["logits", "keepbit", "PyTorch / keepbit"],
        "PyTorch runs `masked_fill`, `softmax` and `multinomial`, and always gets its mask as bools.",
    )
    rows = [*((shape, False, 10) for shape in SHAPES), ((1, 128_256), True, 5), ((1, 18), False, 1)]
    for shape, is_packed, target in rows:
        if not table.wants(label := f"{shape}{', under a `BitMask`' * is_packed}"):
            continue
        x, _, visible = (each.detach() for each in inputs(shape))
        ours = partial(kb.masked_sample, x, kb.BitMask.from_bool(visible) if is_packed else visible)
        assert visible.gather(-1, ours()[:, None]).all()
        result = race({"keepbit": ours, "PyTorch": partial(sampled_by_pytorch, x, ~visible)})
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("PyTorch", "keepbit"), at_least(target)),
        )


def _beyond_the_gradient(forward: Callable[..., tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> int:
    step(forward, *inputs((8, shape[-1])))()
    x, index, mask = inputs(shape)
    return max(peak_growth(step(forward, x, index, mask)) - x.nbytes, 0)


def memory(report: Report) -> None:
    table = report.table(
        "Memory for a choice",
        ["logits", "keepbit", "PyTorch"],
        "How far forward plus backward raises a new process's peak, beyond the gradient.",
    )
    if table.wants(str(shape := SHAPES[0])):
        growths = (in_fresh_process(_beyond_the_gradient, each, shape) for each in (by_keepbit, by_pytorch))
        table.add(str(shape), *map(megabytes, growths))


def run(report: Report) -> None:
    torch.manual_seed(0)
    for measure in (log_prob, sampling, memory):
        measure(report)
