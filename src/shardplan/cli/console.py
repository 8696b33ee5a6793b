"""The consoles that commands print to. Nothing printed is read as markup or as a control code."""

import json
import os
import sys
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from shardplan.report.text import printable


class Format(StrEnum):
    """The values of `--format`."""

    text = "text"
    json = "json"


class PlainConsole(Console):
    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        # Tables and progress bars ask for markup whatever the console's own setting.
        options.update(markup=False, emoji=False, highlight=False)
        return super().render_str(printable(text, keep="\n\t"), **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        if isinstance(renderable, Text):
            escaped = printable(renderable.plain, keep="\n\t")
            if escaped != renderable.plain:
                renderable = Text(escaped, style=renderable.style, end=renderable.end)
        return super().render(renderable, options)

    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which here means a failed gate.
        self.quiet = True
        raise BrokenPipeError


# A pipe has no width, and would get 80 columns.
out = PlainConsole(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 100)
err = PlainConsole(stderr=True)


def print_json(document: object) -> None:
    """Writes to stdout, with no wrapping and no colour."""
    sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
