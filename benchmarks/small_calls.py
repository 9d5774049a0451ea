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
}


def run(report: Report) -> None:
    table = report.table(
        "Small calls",
        ["work", "keepbit", "keepbit / PyTorch"],
        "float32, forward plus backward, at p=0.1. PyTorch's masked softmax is `masked_fill` and `softmax`. "
        "The MLP is a `Sequential` with three hidden layers.",
    )
    for label in filter(table.wants, WORK):
        measure, target = WORK[label]
        result = measure(rounds=25)
        table.add(
            label,
            duration(result.seconds("keepbit")),
            times(result.ratio("keepbit", "PyTorch"), at_most(target)),
        )
