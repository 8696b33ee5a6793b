"""Compares pairs of plans, and judges them by a policy."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from shardplan.report.diff import changes, costs
from shardplan.report.diff.places import Pair
from shardplan.report.diff.policy import Policy, Waiver
from shardplan.report.diff.rules import RULES, Threshold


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
        return PlanDiff(pair, list(_findings(pair, policy, comparable=True)), [], [], [], [], [])
    comparable = old.estimate.cost_model == new.estimate.cost_model
    versions = (
        f"The estimates come from different cost models (versions {old.estimate.cost_model} and "
        f"{new.estimate.cost_model}), so they are flagged, not gated."
    )
    return PlanDiff(
        pair,
        list(_findings(pair, policy, comparable)),
        [] if comparable else [versions],
        changes.input_changes(old, new),
        changes.decision_changes(old, new),
        costs.totals(old, new),
        costs.causes(old, new),
    )


def _findings(pair: Pair, policy: Policy, comparable: bool) -> Iterator[Finding]:
    waivers = [waiver for waiver in policy.waivers if waiver.names(pair.new_place.full_path)]
    for name, rule in RULES.items():
        severity = policy.severity(name)
        if severity == "off":
            continue
        if breach := rule.check(pair.old, pair.new, policy.threshold(name) or Threshold(0)):
            if waiver := next((waiver for waiver in waivers if waiver.rule == name), None):
                yield Finding(name, "waived", *breach, waiver)
            elif rule.reads_estimates and not comparable:
                yield Finding(name, "flagged", *breach)
            else:
                yield Finding(name, severity, *breach)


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
