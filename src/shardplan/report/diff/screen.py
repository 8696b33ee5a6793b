"""A comparison for a terminal. The findings come last, where a log is read from."""

from rich.console import Group, RenderableType
from rich.text import Text

from shardplan.report.diff import tables
from shardplan.report.diff.gate import Finding, PlanDiff, Verdict
from shardplan.report.terminal import heading, indented, plain, titled

_STYLE_BY_LEVEL = {"error": "red", "warning": "yellow", "waived": "cyan", "flagged": "yellow"}


def diff_screen(verdict: Verdict) -> RenderableType:
    parts: list[RenderableType] = []
    for plan in verdict.plans:
        if plan.status != "unchanged":
            parts += [heading(tables.title(plan)), *map(plain, tables.remarks(plan))]
            parts += [titled([*tables.details(plan, narrow=True), tables.totals(plan)]), ""]
    parts += [_finding(plan, finding) for plan in verdict.plans for finding in plan.findings]
    parts += map(plain, verdict.notes)
    colour = "green" if verdict.passed else "red"
    return Group(*parts, plain(f"Gate {tables.conclusion(verdict)}", f"bold {colour}"))


def _finding(plan: PlanDiff, finding: Finding) -> RenderableType:
    label = plain(f"{finding.level} {finding.rule}", f"bold {_STYLE_BY_LEVEL[finding.level]}")
    lines = [finding.message, *(f"cause: {cause}" for cause in finding.causes)]
    lines += [f"reason: {finding.waiver.reason}"] if finding.waiver else []
    return Group(
        Text.assemble(label, plain(f" in {plan.pair.new_place}")),
        indented(lines),
    )
