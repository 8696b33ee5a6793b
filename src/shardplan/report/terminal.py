"""Rich building blocks in which every cell is plain text."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shardplan.report.sections import Cell, Section, lines_of
from shardplan.report.text import printable


def plain(cell: Cell, style: str = "") -> Text:
    return Text("\n".join(map(printable, lines_of(cell))), style)


def heading(title: str) -> Text:
    return plain(title, "bold")


def labelled(rows: Iterable[tuple[str, Cell]]) -> Table:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style="bold", no_wrap=True, min_width=10)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(plain(label), plain(value))
    return grid


def table(section: Section) -> Table:
    result = Table(
        box=None,
        show_header=any(section.headers),
        header_style="bold",
        pad_edge=False,
        padding=(0, 1),
    )
    for column, header in enumerate(section.headers):
        figures = section.holds_figures(column)
        result.add_column(
            plain(header), justify="right" if figures else "left", no_wrap=figures, overflow="fold"
        )
    for row in section.rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(cell: Cell) -> RenderableType:
    """A line that starts indented stays so when it wraps."""
    lines = lines_of(cell)
    if not any(line.startswith("  ") for line in lines[1:]):
        return plain(cell)
    return Group(*(indented(line[2:]) if line.startswith("  ") else plain(line) for line in lines))


def indented(cell: Cell) -> Padding:
    return Padding(plain(cell), (0, 0, 0, 2), expand=False)


def titled(sections: Iterable[Section]) -> RenderableType:
    """Each section that has rows, after a blank line."""
    parts: list[RenderableType] = []
    for section in sections:
        if section.rows:
            parts += ["", plain(section.title, "bold underline"), table(section)]
            parts += [plain(section.note, "dim")] if section.note else []
    return Group(*parts)
