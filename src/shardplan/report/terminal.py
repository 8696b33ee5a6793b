"""Rich building blocks in which every cell is plain text."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from shardplan.report.text import printable

Cell = str | list[str] | Text
"""A list has one item a line."""


def plain(cell: Cell, style: str = "") -> Text:
    if isinstance(cell, Text):
        return cell
    return Text("\n".join(map(printable, [cell] if isinstance(cell, str) else cell)), style)


def heading(title: str) -> Text:
    return plain(title, "bold")


def labelled(rows: Iterable[tuple[str, Cell]]) -> Table:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style="bold", no_wrap=True, min_width=10)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(plain(label), plain(value))
    return grid


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A header that starts with `>` marks a column of figures."""
    result = Table(box=None, header_style="bold", pad_edge=False, padding=(0, 1))
    for header in headers:
        is_figure = header.startswith(">")
        result.add_column(
            plain(header.removeprefix(">")),
            justify="right" if is_figure else "left",
            no_wrap=is_figure,
            overflow="fold",
        )
    for row in rows:
        result.add_row(*map(plain, row))
    return result
