"""Calls so small that Python is nearly all of their cost."""

from functools import partial

from . import _steps
from .harness import Report, at_most, duration, times

WORK = {
    "dropout, 512 elements": (partial(_steps.dropout, 512), 1.25),
    "dropout, 2,048 elements": (partial(_steps.dropout, 2048), 1),
    "masked softmax, (64, 20)": (partial(_steps.masked_softmax, (64, 20)), 1),
    "attention with dropout, (2, 2, 8, 16)": (partial(_steps.attention, (2, 2, 8, 16)), 1),
    "a patched MLP, width 64, batch 32": (partial(_steps.patched_mlp, 64, 32), 1.1),
    "the same with no last layer, under `loss = y.sum()`": (
        partial(_steps.patched_mlp, 64, 32, summed=True),
        1.35,
    ),
    "NumPy dropout with a `Generator` and its mask, 4,096 elements": (
        partial(_steps.numpy_dropout, 4096),
        1.2,
    ),
}


def run(report: Report) -> None:
    table = report.table(
        "Small calls",
        ["work", "keepbit", "keepbit / stock"],
        "float32, forward plus backward, at p=0.1. PyTorch's masked softmax is `masked_fill` and `softmax`. "
        "The MLP is a `Sequential` with three hidden layers. The NumPy row is forward alone, beside "
        "`random(shape) >= p` and a product.",
    )
    for label in filter(table.wants, WORK):
        measure, target = WORK[label]
        result = measure(rounds=25)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio(*result.rounds), at_most(target)),
        )
