"""A comparison as tables and sentences, for the terminal and for Markdown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from shardplan.config.units import format_bytes, format_seconds
from shardplan.report import facts
from shardplan.report.diff.changes import ABSENT, Change
from shardplan.report.diff.costs import batch_growth
from shardplan.report.diff.gate import PlanDiff, Verdict
from shardplan.report.sections import Cell, Figure, Section
from shardplan.report.text import counted, shortlist, signed

MOST_CHANGES = 15
MOST_MODULES = 10
NAME_LINES = 3

_ALWAYS_SHOWN = ("step time", "peak memory", "headroom", "network traffic")


def conclusion(verdict: Verdict) -> str:
    """Such as "failed: 1 error, 2 warnings; 1 plan changed"."""
    levels = [
        counted(count, level) for level in ("error", "warning") if (count := verdict.count(level))
    ]
    levels += [
        f"{count} {level}" for level in ("waived", "flagged") if (count := verdict.count(level))
    ]
    statuses = Counter(plan.status for plan in verdict.plans)
    plans = [f"{counted(count, 'plan')} {status}" for status, count in sorted(statuses.items())]
    tally = "; ".join(", ".join(words) for words in (levels, plans) if words)
    return f"{'passed' if verdict.passed else 'failed'}: {tally}"


def title(plan: PlanDiff) -> str:
    pair = plan.pair
    if pair.old and pair.new:
        return f"{pair.old_place} → {pair.new_place}"
    return f"{pair.new_place if pair.new else pair.old_place} ({plan.status})"


def remarks(plan: PlanDiff) -> list[str]:
    if plan.pair.old or not (new := plan.pair.new):
        return plan.notes
    step = format_seconds(new.estimate.step_time_s)
    return [f"Estimated step time {step}; peak memory {facts.memory_headline(new)}."]


def totals(plan: PlanDiff) -> Section:
    rows: list[Sequence[Cell]] = [
        (
            f"  {total.name}" if total.part_of else total.name,
            Figure(total.old, total.show(total.old)),
            Figure(total.new, total.show(total.new)),
            Figure(total.new - total.old, total.change_words()),
        )
        for total in plan.totals
        if total.old != total.new or total.name in _ALWAYS_SHOWN
    ]
    return Section("Estimates", ["Per device", "Old", "New", "Change"], rows)


def details(plan: PlanDiff, narrow: bool = False) -> list[Section]:
    """`narrow` puts each change under its names, which a terminal has no room beside."""
    return [
        _changes("Inputs", plan.inputs, narrow).cut(MOST_CHANGES),
        _changes("Decisions", plan.decisions, narrow).cut(MOST_CHANGES),
        _causes(plan).cut(MOST_MODULES),
    ]


def _changes(heading: str, changes: list[Change], narrow: bool) -> Section:
    subjects = defaultdict(list)
    for change in changes:
        subjects[change.aspect, _change_words(change)].append(change.subject)
    rows = [(shortlist(names, NAME_LINES), *difference) for difference, names in subjects.items()]
    if narrow:
        return Section(heading, [""], [[[*names, f"  {what}: {how}"]] for names, what, how in rows])
    return Section(heading, ["Name", "What", "Change"], rows)


def _change_words(change: Change) -> str:
    if change.aspect not in ("ops", "connections"):
        return f"{change.old} → {change.new}"
    # These are hashes, which tell a reader nothing.
    return "added" if change.old == ABSENT else "removed" if change.new == ABSENT else "changed"


def _causes(plan: PlanDiff) -> Section:
    def change(amount: float, show: Callable[[float], str]) -> Figure:
        return Figure(amount, signed(amount, show))

    rows: list[Sequence[Cell]] = [
        (
            cause.module,
            change(cause.compute_s + cause.recompute_s, format_seconds),
            change(cause.network_s, format_seconds),
            change(cause.memory_bytes, format_bytes),
            change(cause.network_bytes, format_bytes),
        )
        for cause in plan.causes
    ]
    note = "Network time includes what computation hides."
    if plan.pair.old and plan.pair.new and batch_growth(plan.pair.old, plan.pair.new) != 1:
        note += " Old times and traffic are scaled to each device's new share of the batch."
    headers = ["Module", "Compute", "Network", "Memory", "Traffic"]
    return Section("Cost changes by module", headers, rows, note)
