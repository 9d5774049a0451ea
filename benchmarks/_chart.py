"""Draws the charts from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from . import sizes

DOCS = Path(__file__).parent.parent / "docs"

# Each bar's label, and its table, row and column.
BARS = [
    ("dropout, 4M elements", "Dropout forward", "4M", "PyTorch / keepbit"),
    ("dropout, 64K elements", "Dropout forward", "64K", "PyTorch / keepbit"),
    ("dropout, 512 elements", "Dropout forward", "512", "PyTorch / keepbit"),
    ("masked softmax, rows of 128", "Softmax forward", "(32, 12, 128, 128)", "PyTorch / keepbit"),
    ("masked softmax, rows of 512", "Softmax forward", "(2, 12, 512, 512)", "PyTorch / keepbit"),
    ("attention step, L=128", "Attention speed", "(16, 12, 128, 64)", "PyTorch at p=0.1 / keepbit"),
    ("attention step, L=512", "Attention speed", "(4, 12, 512, 64)", "PyTorch at p=0.1 / keepbit"),
    (
        "attention step, L=2048, causal",
        "Attention speed",
        "(1, 12, 2048, 64), causal",
        "PyTorch at p=0.1 / keepbit",
    ),
]


def read_figure(page: str, title: str, row: str, column: str) -> float:
    section = page.split(f"### {title}\n")[1].split("\n#")[0]
    header, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in section.splitlines()
        if line.startswith("|")
    )
    (cells,) = (cells for cells in rows if cells[0] == row)
    return float(re.findall(r"[\d.]+", cells[header.index(column)])[0])


def _draw_speedups(page: str) -> None:
    speedups = {label: read_figure(page, *place) for label, *place in reversed(BARS)}
    figure = Figure(figsize=(7.5, 3.1), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if speedup >= 1 else "#c8553d" for speedup in speedups.values()]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colours)
    axes.bar_label(bars, [f"{speedup:.2g}x" for speedup in speedups.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as eager PyTorch (CPU, float32, p=0.1)")
    axes.margins(x=0.08)
    _save(figure, "speed.svg")


def _draw_sizes(page: str) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for operator, marker in zip(sizes.OPERATORS, "os^D", strict=True):
        speedups = [read_figure(page, sizes.TITLE, row, operator) for row in sizes.SIZES]
        axes.loglog(list(sizes.SIZES.values()), speedups, marker=marker, markersize=4, label=operator)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.set(xlabel="elements", ylabel="times as fast as eager PyTorch")
    axes.set_title("Forward plus backward (CPU, float32, p=0.1)", fontsize="medium")
    axes.minorticks_off()
    axes.legend(frameon=False)
    _save(figure, "sizes.svg")


def draw_charts(page: str) -> None:
    _draw_speedups(page)
    _draw_sizes(page)


def _save(figure: Figure, name: str) -> None:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "keepbit"}):
        figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})
