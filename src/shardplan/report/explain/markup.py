"""Builds HTML and SVG in which a plain string is always text."""

import html

from shardplan.report.text import printable


class Markup(str):
    """A string that is already HTML."""


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """`class_` is written as `class`, and `data_value` as `data-value`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def joined(*children: str) -> Markup:
    return Markup(
        "".join(c if isinstance(c, Markup) else html.escape(printable(c)) for c in children)
    )


def _attribute(value: str | float) -> str:
    return html.escape(printable(value)) if isinstance(value, str) else f"{value:.6g}"
