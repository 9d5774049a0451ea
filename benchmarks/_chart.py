"""Draws the chart of docs/benchmarks.md from the table of the `sizes` suite."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from .harness import Table
from .harness.page import PAGE
from .sizes import SIZES


def draw_sizes(table: Table) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    labels, *columns = zip(*table.rows, strict=True)
    for operator, cells, marker in zip(table.columns[1:], columns, "os^D", strict=True):
        sizes, speedups = [SIZES[label] for label in labels], [cell.value for cell in cells]
        axes.loglog(sizes, speedups, marker=marker, markersize=4, label=operator)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.set(xlabel="elements", ylabel="speed-up over eager PyTorch")
    axes.set_title("Forward plus backward (CPU, float32, p=0.1)", fontsize="medium")
    axes.minorticks_off()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "keepbit"}):
        figure.savefig(PAGE.with_name("sizes.svg"), metadata={"Date": None, "Creator": None})
