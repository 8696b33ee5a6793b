"""How two plans' estimates differ, and which modules cause it."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import ModuleCost, Plan
from shardplan.plan.names import family
from shardplan.report import figures
from shardplan.report.text import module_label, percent, signed

# A plan's floats have six significant digits, so a smaller difference is rounding.
_NOISE = 2e-5


class Total(NamedTuple):
    name: str
    unit: str
    old: float
    new: float
    part_of: str | None = None

    def show(self, amount: float) -> str:
        return format_seconds(amount) if self.unit == "s" else format_bytes(amount)

    def change_words(self) -> str:
        if self.new == self.old:
            return "0"
        share = f" ({signed(self.new / self.old - 1, percent)})" if self.old > 0 else ""
        return signed(self.new - self.old, self.show) + share


class Cause(NamedTuple):
    """The change in one module's costs, over all its repeats, at the new plan's work per device."""

    module: str
    compute_s: float
    recompute_s: float
    network_s: float
    network_bytes: float
    state_bytes: float
    activation_bytes: float
    offloaded_bytes: float

    @property
    def time_s(self) -> float:
        return self.compute_s + self.recompute_s + self.network_s

    @property
    def memory_bytes(self) -> float:
        return self.state_bytes + self.activation_bytes


def totals(old: Plan, new: Plan) -> list[Total]:
    def total(name: str, unit: str, measure: Callable[[Plan], float]) -> Total:
        return Total(name, unit, measure(old), measure(new))

    def parts(whole: str, unit: str, split: Callable[[Plan], dict]) -> list[Total]:
        before, after = split(old), split(new)
        return [Total(name, unit, before[name], after[name], whole) for name in before]

    work = unit_of_work(old, new)
    return [
        total("step time", "s", lambda plan: plan.estimate.step_time_s),
        *parts("step time", "s", figures.time_parts),
        total("time per sample", "s", figures.time_per_sample),
        total(f"device time per {work}", "s", lambda plan: device_time(plan, work)),
        total("peak memory", "B", lambda plan: plan.estimate.peak_memory_bytes),
        *parts("peak memory", "B", figures.memory_parts),
        total("headroom", "B", figures.headroom),
        total("network traffic", "B", lambda plan: plan.estimate.network_bytes),
        total("offloaded", "B", lambda plan: plan.estimate.offloaded_bytes),
    ]


def unit_of_work(old: Plan, new: Plan) -> str:
    return "token" if old.config.batch.seq_len and new.config.batch.seq_len else "sample"


def work_per_device(plan: Plan, unit: str) -> float:
    """One device's share of a step's tokens or samples."""
    batch = plan.config.batch
    length = (batch.seq_len or 1) if unit == "token" else 1
    return batch.global_size * length / plan.config.cluster.devices


def device_time(plan: Plan, unit: str) -> float:
    """The seconds that all devices together spend on one token or sample."""
    return plan.estimate.step_time_s / work_per_device(plan, unit)


def batch_growth(old: Plan, new: Plan) -> float:
    """By how much each device's work grew."""
    unit = unit_of_work(old, new)
    return work_per_device(new, unit) / work_per_device(old, unit)


def causes(old: Plan, new: Plan) -> list[Cause]:
    """The largest change in time comes first."""
    before, after, growth = _by_family(old), _by_family(new), batch_growth(old, new)
    found = []
    for module in before | after:
        deltas = []
        for field in Cause._fields[1:]:
            scale = 1 if field in ("state_bytes", "activation_bytes") else growth
            was = scale * sum(getattr(cost, field) for cost in before.get(module, []))
            now = sum(getattr(cost, field) for cost in after.get(module, []))
            deltas.append(now - was if abs(now - was) > _NOISE * was else 0)
        if any(deltas):
            found.append(Cause(module_label(module), *deltas))

    def weight(cause: Cause) -> tuple[float, float, float]:
        return abs(cause.time_s), abs(cause.memory_bytes), abs(cause.network_bytes)

    return sorted(found, key=weight, reverse=True)


def _by_family(plan: Plan) -> dict[str, list[ModuleCost]]:
    costs = defaultdict(list)
    for module, cost in plan.estimate.modules.items():
        costs[family(module)].append(cost)
    return costs
