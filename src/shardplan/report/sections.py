"""A table of a report, before it is written for a terminal, as Markdown or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self


class Figure(NamedTuple):
    """A number and its words. A table sorts by the number."""

    value: float
    words: str


Cell = str | list[str] | Figure
"""A list has one item a line."""


def lines_of(cell: Cell) -> list[str]:
    if isinstance(cell, Figure):
        return [cell.words]
    return [cell] if isinstance(cell, str) else cell


@dataclass(frozen=True)
class Section:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """The first cell of a row names what it is about."""
    note: str = ""

    def holds_figures(self, column: int) -> bool:
        return any(isinstance(row[column], Figure) for row in self.rows)

    def cut(self, rows: int) -> Self:
        if len(self.rows) <= rows:
            return self
        note = f"{len(self.rows) - rows:,} more rows are in `--format json`. {self.note}"
        return replace(self, rows=self.rows[:rows], note=note.strip())
