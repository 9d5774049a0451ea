"""Each operator beside PyTorch from 64 elements to 16M, which shows where the gain starts."""

import math

from . import _steps
from .harness import Report, times

TITLE = "Speed by size"
SIZES = {f"{4**power:,}": 4**power for power in range(3, 13)}


def _rows(elements: int, longest: int) -> tuple[int, int]:
    length = min(math.isqrt(elements), longest)
    return elements // length, length


def _heads(scores: int) -> tuple[int, ...]:
    length = min(math.isqrt(scores), 512)
    return 1, scores // length**2, length, min(length, 64)


OPERATORS = {
    "dropout": _steps.dropout,
    "masked softmax": lambda elements, rounds: _steps.masked_softmax(_rows(elements, 512), rounds),
    "attention": lambda scores, rounds: _steps.attention(_heads(scores), rounds),
    "dropout_linear": lambda elements, rounds: _steps.dropout_linear(_rows(elements, 1024), rounds),
}


def run(report: Report) -> None:
    table = report.table(
        TITLE,
        ["elements", *OPERATORS],
        "PyTorch's time over keepbit's, in float32, forward plus backward, at p=0.1. Attention's "
        "elements are its scores. Each array is square until its rows reach 512, or 1,024 for "
        "`dropout_linear`, which gives 16 features.",
    )
    for label in filter(table.wants, SIZES):
        results = (measure(SIZES[label], 5) for measure in OPERATORS.values())
        table.add(label, *(times(result.ratio("PyTorch", "keepbit")) for result in results))
