"""The gate's rules. Each looks at one plan, before and after, and may find a breach."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import Plan
from shardplan.report import facts, figures
from shardplan.report.diff import changes, costs
from shardplan.report.text import counted, shortlist, signed

Severity = Literal["error", "warning", "off"]

MOST_CAUSES = 3

_SHOW_BY_MEASURE = {
    "time_s": format_seconds,
    "memory_bytes": format_bytes,
    "network_bytes": format_bytes,
}


class Threshold(NamedTuple):
    """A share, or a number of bytes."""

    amount: float
    is_share: bool = True

    def of(self, whole: float) -> float:
        return self.amount * whole if self.is_share else self.amount

    def __str__(self) -> str:
        return f"{self.amount * 100:g}%" if self.is_share else format_bytes(self.amount)


class Breach(NamedTuple):
    message: str
    causes: list[str]


Check = Callable[[Plan | None, Plan | None, Threshold], Breach | None]


class Rule(NamedTuple):
    check: Check
    severity: Severity
    threshold: Threshold | None = None
    takes_bytes: bool = False
    reads_estimates: bool = True


def _grew(was: float, now: float, threshold: Threshold) -> bool:
    # Exactly at the threshold passes, whichever way the floats round.
    return now - was > threshold.of(was) + 1e-12 * was


def _growth(was: float, now: float) -> str:
    return f"{now / was - 1:.2%}" if was else "from nothing"


def _blame(old: Plan, new: Plan, measure: str) -> list[str]:
    """The modules whose `measure` grew the most."""
    growth = {cause.module: getattr(cause, measure) for cause in costs.causes(old, new)}
    worst = sorted(growth, key=growth.__getitem__, reverse=True)[:MOST_CAUSES]
    show = _SHOW_BY_MEASURE[measure]
    return [f"{module} {signed(growth[module], show)}" for module in worst if growth[module] > 0]


def _blame_time_parts(old: Plan, new: Plan) -> list[str]:
    """For time that belongs to no module, such as the optimizer's."""
    before, scale = figures.time_parts(old), costs.batch_growth(old, new)
    growth = {part: now - scale * before[part] for part, now in figures.time_parts(new).items()}
    return [f"{part} {signed(more, format_seconds)}" for part, more in growth.items() if more > 0]


def _blame_memory(old: Plan | None, new: Plan) -> list[str]:
    if old is None:
        return []
    was, now = old.config.cluster.memory_limit, new.config.cluster.memory_limit
    limit = [f"cluster.memory_limit {signed(now - was, format_bytes)}"] if now < was else []
    return limit + _blame(old, new, "memory_bytes")


def _step_time(old: Plan | None, new: Plan | None, threshold: Threshold) -> Breach | None:
    if old is None or new is None:
        return None
    unit = costs.unit_of_work(old, new)
    was, now = costs.device_time(old, unit), costs.device_time(new, unit)
    if not _grew(was, now, threshold):
        return _older_estimate(old, new)
    measure = f"device time per {unit}"
    # On the same devices and at the same length, the more familiar figure rises by the same share.
    sizes = {(plan.config.cluster.devices, plan.config.batch.seq_len) for plan in (old, new)}
    if len(sizes) == 1:
        measure = "time per sample"
        was, now = figures.time_per_sample(old), figures.time_per_sample(new)
    return Breach(
        f"{measure} rose {_growth(was, now)}, from {format_seconds(was)} to "
        f"{format_seconds(now)}; the threshold is {threshold}",
        _blame(old, new, "time_s") or _blame_time_parts(old, new),
    )


def _older_estimate(old: Plan, new: Plan) -> Breach | None:
    """`check` cannot confirm the figures of an older version, so a change may not bring them."""
    went_back = (
        new.estimate.cost_model < old.estimate.cost_model
        or new.graph.trace_version < old.graph.trace_version
    )
    if not went_back or not (changes.edits(old, new) or changes.decision_changes(old, new)):
        return None
    return Breach(
        "the plan changed, and its estimate is from an older shardplan than the one that it "
        "replaces, so its time cannot be confirmed; run `shardplan check --update`",
        [],
    )


def _is_short_of(wanted: float, old: Plan | None, new: Plan) -> bool:
    """A change is not blamed for a shortage that it did not make worse."""
    spare = figures.headroom(new)
    return spare < wanted and (old is None or spare < figures.headroom(old))


def _fits(old: Plan | None, new: Plan | None, _: Threshold) -> Breach | None:
    if new is None:
        return None
    if _is_short_of(0, old, new):
        message = f"the plan does not fit: {facts.memory_headline(new)}"
        return Breach(message, _blame_memory(old, new))
    spare = _spare_on_device(new)
    if spare < 0 and (old is None or spare < _spare_on_device(old)):
        cluster = new.config.cluster
        return Breach(
            f"the plan does not fit: it needs {format_bytes(cluster.memory - spare)}, and the "
            f"device has {format_bytes(cluster.memory)}, whatever memory_limit allows",
            _blame_memory(old, new),
        )
    return None


def _spare_on_device(plan: Plan) -> int:
    needed = plan.estimate.peak_memory_bytes + plan.estimate.communicator_bytes
    return plan.config.cluster.memory - needed


def fitted(plan: Plan) -> bool:
    return figures.headroom(plan) >= 0 and _spare_on_device(plan) >= 0


def _headroom(old: Plan | None, new: Plan | None, threshold: Threshold) -> Breach | None:
    if new is None or not _is_short_of(threshold.of(figures.memory_limit(new)), old, new):
        return None
    return Breach(
        f"headroom is under {threshold}: {facts.memory_headline(new)}", _blame_memory(old, new)
    )


def _peak_memory(old: Plan | None, new: Plan | None, threshold: Threshold) -> Breach | None:
    if old is None or new is None:
        return None
    was, now = old.estimate.peak_memory_bytes, new.estimate.peak_memory_bytes
    if not _grew(was, now, threshold):
        return None
    return Breach(
        f"peak memory rose {_growth(was, now)}, from {format_bytes(was)} to {format_bytes(now)}; "
        f"the threshold is {threshold}",
        _blame(old, new, "memory_bytes"),
    )


def _network_traffic(old: Plan | None, new: Plan | None, threshold: Threshold) -> Breach | None:
    if old is None or new is None:
        return None
    was = old.estimate.network_bytes * costs.batch_growth(old, new)
    now = new.estimate.network_bytes
    if not _grew(was, now, threshold):
        return None
    return Breach(
        f"traffic per {costs.unit_of_work(old, new)} rose {_growth(was, now)}, to "
        f"{format_bytes(now)} a step on each device; the threshold is {threshold}",
        _blame(old, new, "network_bytes"),
    )


def _op_without_rule(old: Plan | None, new: Plan | None, _: Threshold) -> Breach | None:
    known = set(old.ops_without_rule if old else ())
    if new is None or not (kinds := [kind for kind in new.ops_without_rule if kind not in known]):
        return None
    return Breach(
        f"{counted(len(kinds), 'new op kind')} without a sharding rule",
        [facts.op_without_rule(new, kind) for kind in kinds[:MOST_CAUSES]],
    )


def _stored_layout(old: Plan | None, new: Plan | None, _: Threshold) -> Breach | None:
    if old is None or new is None or not (moved := changes.stored_layout_changes(old, new)):
        return None
    return Breach(
        "parameters rest in another layout, so a checkpoint is resharded as it loads",
        shortlist((change.subject for change in moved), MOST_CAUSES),
    )


def _removed_plan(old: Plan | None, new: Plan | None, _: Threshold) -> Breach | None:
    return Breach("the plan was removed", []) if old and not new else None


RULES = {
    "step-time": Rule(_step_time, "error", Threshold(0.02)),
    "fits": Rule(_fits, "error"),
    "peak-memory": Rule(_peak_memory, "warning", Threshold(0.05), takes_bytes=True),
    "headroom": Rule(_headroom, "warning", Threshold(0.05), takes_bytes=True),
    "network-traffic": Rule(_network_traffic, "warning", Threshold(0.10), takes_bytes=True),
    "op-without-rule": Rule(_op_without_rule, "warning", reads_estimates=False),
    "stored-layout": Rule(_stored_layout, "warning", reads_estimates=False),
    "removed-plan": Rule(_removed_plan, "warning", reads_estimates=False),
}
