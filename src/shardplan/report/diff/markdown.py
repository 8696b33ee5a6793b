"""A comparison as a pull-request comment."""

import re

from shardplan.report.diff import tables
from shardplan.report.diff.gate import Finding, PlanDiff, Verdict
from shardplan.report.sections import Section, lines_of
from shardplan.report.text import counted, printable

MARKER = "<!-- shardplan diff -->"
"""The first line, by which a job finds its earlier comment."""
MAX_CHARACTERS = 60_000
"""GitHub refuses a comment of over 65,536."""
MAX_CELL_CHARACTERS = 300

# A point or colon inside a word could start a link or an emoji.
_PROSE = re.compile(r"(?:[A-Za-z0-9 ,;%+()/→×-]|[.:](?![^ ])|(?<=\d)\.(?=\d))*")


def diff_markdown(verdict: Verdict) -> str:
    blocks = [f"{MARKER}\n### shardplan gate {tables.conclusion(verdict)}"]
    blocks += [f"> {_text(note)}" for note in verdict.notes[: tables.MOST_CHANGES]]
    changed = [plan for plan in verdict.plans if plan.status != "unchanged"]
    changed.sort(key=lambda plan: all(finding.level != "error" for finding in plan.findings))
    room, left_out = MAX_CHARACTERS - sum(map(len, blocks)), 0
    for plan in changed:
        block = "\n\n".join(_plan(plan))
        if len(block) < room:
            blocks.append(block)
            room -= len(block) + 2
        else:
            left_out += 1
    if left_out:
        blocks.append(f"{counted(left_out, 'more plan')} did not fit here; run `shardplan diff`.")
    return "\n\n".join(blocks) + "\n"


def _plan(plan: PlanDiff) -> list[str]:
    blocks = [f"#### {_code(tables.title(plan))}"]
    blocks += [f"> {_text(remark)}" for remark in tables.remarks(plan)]
    blocks += ["\n".join(map(_finding, plan.findings))] if plan.findings else []
    blocks += [_table(tables.totals(plan), first_holds_names=False)] if plan.totals else []
    for section in tables.details(plan):
        if section.rows:
            blocks += [f"<details><summary>{section.title}</summary>", _table(section)]
            blocks += [*filter(None, [section.note]), "</details>"]
    return blocks


def _finding(finding: Finding) -> str:
    lines = [f"- **{finding.level}** `{finding.rule}`: {_text(finding.message)}"]
    lines += [f"  - cause: {_code(cause)}" for cause in finding.causes]
    lines += [f"  - reason: {_text(finding.waiver.reason)}"] if finding.waiver else []
    return "\n".join(lines)


def _table(section: Section, first_holds_names: bool = True) -> str:
    columns = range(len(section.headers))
    rows = [section.headers, ["--:" if section.holds_figures(n) else "---" for n in columns]]
    for first, *others in section.rows:
        cells = ["<br>".join(map(_code if first_holds_names else _indented, lines_of(first)))]
        cells += ["<br>".join(map(_text, lines_of(cell))) for cell in others]
        rows.append([cell.replace("|", "\\|") for cell in cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _indented(text: str) -> str:
    return _text(text).replace("  ", "&emsp;")


def _text(text: str) -> str:
    is_prose = len(text) <= MAX_CELL_CHARACTERS and _PROSE.fullmatch(text)
    return text if is_prose else _code(text)


def _code(text: str) -> str:
    """Unlike backslashes, a code span also stops mentions and automatic links."""
    text = printable(text)
    if len(text) > MAX_CELL_CHARACTERS:
        text = text[:MAX_CELL_CHARACTERS] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
