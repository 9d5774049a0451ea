"""Collects a suite's tables, and writes them as Markdown."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from .figures import Figure

Cell = Figure | str | None


class Skip(Exception):
    """Raised by a suite that this machine cannot run; its section of the docs stays as it is."""


def as_grid(columns: Sequence[str], cells: Sequence[Sequence[Cell]]) -> str:
    rows = [columns, *(["-" if cell is None else str(cell) for cell in row] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    note: str
    patterns: Sequence[str]
    left_out: Sequence[str]
    rows: list[tuple[Cell, ...]] = field(default_factory=list)

    def wants(self, label: str) -> bool:
        """Whether the row was asked for. Ask before measuring it."""
        name = f"{self.title}: {label}".lower()
        if any(pattern.lower() in name for pattern in self.left_out):
            return False
        return not self.patterns or any(pattern.lower() in name for pattern in self.patterns)

    def add(self, label: str, *cells: Cell) -> None:
        """Adds a row; `None` stands for a figure that does not apply."""
        if 1 + len(cells) != len(self.columns):
            raise ValueError(f"row {label!r} has {1 + len(cells)} cells for the columns {self.columns}")
        self.rows.append((label, *cells))
        figures = "; ".join(
            f"{name} {cell}" for name, cell in zip(self.columns[1:], cells, strict=True) if cell
        )
        print(f"measured {self.title}: {label}: {figures}", file=sys.stderr)

    def __str__(self) -> str:
        grid = as_grid(self.columns, self.rows)
        return "\n\n".join(part for part in (f"### {self.title}", self.note, grid) if part)


@dataclass
class Report:
    patterns: Sequence[str] = ()
    """Texts to look for in "table title: row label". With none, every row is measured."""
    left_out: Sequence[str] = ()
    tables: list[Table] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    """Hardware to name beside the CPU."""

    def table(self, title: str, columns: Sequence[str], note: str = "") -> Table:
        """Starts a table, whose first column holds the rows' labels. One with no rows is not shown."""
        self.tables.append(Table(title, columns, note, self.patterns, self.left_out))
        return self.tables[-1]

    def __str__(self) -> str:
        return "\n\n".join(str(table) for table in self.tables if table.rows)
