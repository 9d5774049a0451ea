"""The part of a table that the manual shows: some rows and columns, and no targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .figures import Figure, times
from .report import Cell, Report, as_grid

Row = Mapping[str, Cell]
Column = str | Callable[[Row], Cell]


def quotient(top: str | None, bottom: str) -> Column:
    """A column of ratios divided by another. With no `top`, it is turned upside down."""

    def divide(row: Row) -> Cell:
        above, below = Figure(1) if top is None else row[top], row[bottom]
        if isinstance(above, Figure) and isinstance(below, Figure):
            return times(above.value / below.value)
        return None

    return divide


def inverse(name: str) -> Column:
    return quotient(None, name)


@dataclass(frozen=True)
class Excerpt:
    """What is left empty is taken whole from the suite's table of that title."""

    title: str
    note: str = ""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """Each heading, and where its cells come from. The rows' labels always come first."""
    rows: Sequence[str] = ()

    def patterns(self) -> list[str]:
        """For a `Report` that measures these rows."""
        return [f"{self.title}: {label}" for label in self.rows or [""]]

    def text(self, report: Report) -> str:
        table = {table.title: table for table in report.tables}[self.title]
        measured = {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}
        columns = self.columns or {name: name for name in table.columns[1:]}
        rows = [
            [label, *(_cell(measured[label], column) for column in columns.values())]
            for label in self.rows or measured
        ]
        note = self.note or f"{table.title}. {table.note}".strip()
        return f"{note}\n\n{as_grid([table.columns[0], *columns], rows)}"


def _cell(row: Row, column: Column) -> Cell:
    cell = row[column] if isinstance(column, str) else column(row)
    return replace(cell, target=None) if isinstance(cell, Figure) else cell
