"""Words for numbers and names, shared by every output format."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

MAX_LABEL_LENGTH = 50


def printable(text: str, keep: str = "") -> str:
    """`text` with its control and invisible characters, other than `keep`, written as escapes."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def rounded(amount: float) -> str:
    """Three significant digits, or all of the whole part."""
    if amount == 0 or abs(amount) >= 100 or not math.isfinite(amount):
        return f"{amount:,.0f}"
    return f"{amount:.3g}"


def clauses(words: str) -> list[str]:
    """One clause a line, with all but the first indented."""
    return words.replace(", ", ",\n  ").split("\n")


def module_label(name: str) -> str:
    return name or "(model)"


def merge_siblings(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in their last part, and share one short line."""
    by_parent: dict[str, list[list[str]]] = defaultdict(list)
    for name in names:
        groups = by_parent[name.rpartition(":" if ":" in name else ".")[0] or name]
        if groups and len(sibling_label([*groups[-1], name])) <= MAX_LABEL_LENGTH:
            groups[-1].append(name)
        else:
            groups.append([name])
    return [group for groups in by_parent.values() for group in groups]


def sibling_label(siblings: Sequence[str]) -> str:
    """Such as `mlp.{gate_proj,up_proj}`."""
    if len(siblings) == 1:
        return module_label(siblings[0])
    separator = ":" if ":" in siblings[0] else "."
    parent = siblings[0].rpartition(separator)[0] + separator
    if not all(name.startswith(parent) for name in siblings):
        return ", ".join(map(module_label, siblings))
    return f"{parent}{{{','.join(name.removeprefix(parent) for name in siblings)}}}"


def shortlist(names: Iterable[str], lines: int) -> list[str]:
    """`names` with siblings merged, in at most `lines` lines; the last counts any left out."""
    groups = merge_siblings(names)
    labels = [sibling_label(group) for group in groups[:lines]]
    if left_out := sum(map(len, groups[lines:])):
        labels[-1] += f" and {left_out:,} more"
    return labels


def signed(amount: float, show: Callable[[float], str]) -> str:
    return f"{'+' if amount > 0 else '-'}{show(abs(amount))}" if amount else "0"
