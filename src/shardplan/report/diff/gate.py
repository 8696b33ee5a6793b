"""Compares pairs of plans, and judges them by a policy."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from shardplan.plan.model import Plan
from shardplan.report.diff import changes, costs
from shardplan.report.diff.places import Pair
from shardplan.report.diff.policy import Policy, Waiver
from shardplan.report.diff.rules import RULES, Threshold, fitted

_NOT_PRICED = ("cluster.price_per_device_hour",)


class Finding(NamedTuple):
    rule: str
    level: Literal["error", "warning", "waived", "flagged"]
    message: str
    causes: list[str]
    waiver: Waiver | None = None


class PlanDiff(NamedTuple):
    pair: Pair
    findings: list[Finding]
    notes: list[str]
    inputs: list[changes.Change]
    decisions: list[changes.Change]
    totals: list[costs.Total]
    causes: list[costs.Cause]

    @property
    def status(self) -> Literal["added", "removed", "changed", "unchanged"]:
        if self.pair.old is None:
            return "added"
        if self.pair.new is None:
            return "removed"
        moved = any(total.old != total.new for total in self.totals)
        differs = self.inputs or self.decisions or self.causes or self.notes or moved
        return "changed" if differs else "unchanged"


class Verdict(NamedTuple):
    plans: list[PlanDiff]
    policy: Policy
    notes: list[str]

    def count(self, level: str) -> int:
        return sum(finding.level == level for plan in self.plans for finding in plan.findings)

    @property
    def passed(self) -> bool:
        return not self.count("error")


def judge(pairs: list[Pair], policy: Policy) -> Verdict:
    plans = [_compare(pair, policy) for pair in pairs]
    used = {finding.waiver for plan in plans for finding in plan.findings}
    unused = [
        f"The waiver of {waiver.rule} for {waiver.plan} waives nothing here. "
        "Remove it if its change is merged."
        for waiver in policy.waivers
        if waiver not in used
    ]
    return Verdict(plans, policy, policy.notes + unused)


def _compare(pair: Pair, policy: Policy) -> PlanDiff:
    old, new = pair.old, pair.new
    if old is None or new is None:
        return PlanDiff(pair, list(_findings(pair, policy, excused=set())), [], [], [], [], [])
    notes, excused = [], set()
    if pair.is_renamed:
        notes.append("The plan was renamed.")
    if upgrade := _upgrade(old, new):
        if any(change.subject not in _NOT_PRICED for change in changes.edits(old, new)):
            notes.append(
                f"shardplan was upgraded ({upgrade}) and the plan's inputs changed too, so the "
                "estimates are gated. To judge the change alone, merge the upgrade first."
            )
        else:
            notes.append(
                f"shardplan was upgraded ({upgrade}) and the plan's inputs are the same, so the "
                "estimates are flagged, not gated."
            )
            excused = {name for name, rule in RULES.items() if rule.reads_estimates}
            # Whichever release makes a plan, it makes one that fits.
            if fitted(old) and new.source.random_seed is None:
                excused.remove("fits")
    return PlanDiff(
        pair,
        list(_findings(pair, policy, excused)),
        notes,
        changes.input_changes(old, new),
        changes.decision_changes(old, new),
        costs.totals(old, new),
        costs.causes(old, new),
    )


def _upgrade(old: Plan, new: Plan) -> str:
    """What a later release changed in how the plan is priced; empty if nothing."""
    versions = {
        "cost model": (old.estimate.cost_model, new.estimate.cost_model),
        "trace version": (old.graph.trace_version, new.graph.trace_version),
    }
    if any(now < was for was, now in versions.values()):
        return ""
    changed = [f"{name} {was} to {now}" for name, (was, now) in versions.items() if was < now]
    is_other_release = old.versions.get("shardplan") != new.versions.get("shardplan")
    if (changed or is_other_release) and changes.default_changes(old, new):
        changed.append("new defaults")
    return ", ".join(changed)


def _findings(pair: Pair, policy: Policy, excused: set[str]) -> Iterator[Finding]:
    paths = [pair.new_place.full_path]
    if pair.is_renamed:
        paths.append(pair.old_place.full_path)
    waivers = [waiver for waiver in policy.waivers if any(map(waiver.names, paths))]
    for name, rule in RULES.items():
        severity = policy.severity(name)
        if severity == "off":
            continue
        if breach := rule.check(pair.old, pair.new, policy.threshold(name) or Threshold(0)):
            if waiver := next((waiver for waiver in waivers if waiver.rule == name), None):
                yield Finding(name, "waived", *breach, waiver)
            else:
                yield Finding(name, "flagged" if name in excused else severity, *breach)


def as_json(verdict: Verdict) -> dict[str, Any]:
    policy = verdict.policy
    return {
        "passed": verdict.passed,
        "policy": policy.source,
        "rules": {
            rule: {
                "severity": policy.severity(rule),
                "threshold": str(threshold) if (threshold := policy.threshold(rule)) else None,
            }
            for rule in RULES
        },
        "notes": verdict.notes,
        "plans": [_plan_json(plan) for plan in verdict.plans],
    }


def _plan_json(plan: PlanDiff) -> dict[str, Any]:
    return {
        "old": str(plan.pair.old_place) if plan.pair.old else None,
        "new": str(plan.pair.new_place) if plan.pair.new else None,
        "status": plan.status,
        "notes": plan.notes,
        "findings": [
            finding._asdict() | {"waiver": finding.waiver._asdict() if finding.waiver else None}
            for finding in plan.findings
        ],
        "inputs": [change._asdict() for change in plan.inputs],
        "decisions": [change._asdict() for change in plan.decisions],
        "totals": [total._asdict() for total in plan.totals],
        "modules": [cause._asdict() for cause in plan.causes],
    }
