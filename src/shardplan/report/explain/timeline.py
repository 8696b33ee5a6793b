"""Lays a plan's phases out in time, and writes them as a trace for Perfetto."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardplan.plan.model import Phase, Plan
from shardplan.report.facts import model_name
from shardplan.report.text import module_label

MAX_TRACED_PHASES = 50_000
LANES = {"compute": "compute_s", "network": "network_s", "host link": "host_link_s"}
"""Per lane, the field of a phase that says how long it is busy."""


class Stretch(NamedTuple):
    """Micro-batches that run alike, or the optimizer's update."""

    label: str
    start_s: float
    repeats: int
    phases: list[Phase]

    @property
    def once_s(self) -> float:
        return sum(phase.time_s for phase in self.phases)


def stretches(plan: Plan, fold_middle: bool) -> list[Stretch]:
    """The step in order. `fold_middle` makes one stretch of all the middle micro-batches."""
    count, timeline = plan.micro_batches, plan.estimate.timeline

    def passes(which: str) -> list[Phase]:
        return [p for p in timeline if p.micro_batch == which and p.kind != "optimizer"]

    runs = [("micro-batch 1", 1, passes("first"))] if count > 1 else []
    if fold_middle and count > 3:
        runs.append((f"micro-batches 2 to {count - 1}", count - 2, passes("middle")))
    elif middle := passes("middle"):
        runs += [(f"micro-batch {number}", 1, middle) for number in range(2, count)]
    runs.append((f"micro-batch {count}", 1, passes("last")))
    runs.append(("optimizer", 1, [phase for phase in timeline if phase.kind == "optimizer"]))

    result, clock, backlog = [], 0.0, dict.fromkeys(LANES.values(), 0.0)
    for label, repeats, phases in runs:
        if phases:
            result.append(Stretch(label, clock, repeats, [_spill(p, backlog) for p in phases]))
            clock += repeats * result[-1].once_s
    return result


def _spill(phase: Phase, backlog: dict[str, float]) -> Phase:
    """A plan counts a transfer in the phase that starts it, but it may run on into the next."""
    busy = {}
    for lane, waiting in backlog.items():
        work = waiting + getattr(phase, lane)
        busy[lane] = min(work, phase.time_s)
        backlog[lane] = work - busy[lane]
    return phase.model_copy(update=busy)


def phase_label(phase: Phase) -> str:
    if phase.kind == "optimizer":
        return "optimizer"
    repeats = f" ×{phase.segments}" if phase.segments > 1 else ""
    return f"{phase.kind} {module_label(phase.name)}{repeats}"


def perfetto_trace(plan: Plan) -> dict[str, Any]:
    """One device's step in the Trace Event Format."""
    fold = plan.micro_batches * len(plan.estimate.timeline) > MAX_TRACED_PHASES
    events = [_naming("process_name", 0, f"{model_name(plan)}: one device, simulated")]
    events += [_naming("thread_name", n, name) for n, name in enumerate(["step", *LANES], 1)]
    for stretch in stretches(plan, fold):
        events += _stretch_events(stretch)
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _stretch_events(stretch: Stretch) -> Iterator[dict[str, Any]]:
    clock, scale = stretch.start_s, stretch.repeats
    ends = clock
    for phase in stretch.phases:
        ends += scale * phase.time_s
    yield _slice(stretch.label, 1, clock, ends)
    for phase in stretch.phases:
        label, end = phase_label(phase), clock + scale * phase.time_s
        yield _slice(label, 1, clock, end)
        for track, field in enumerate(LANES.values(), 2):
            if busy := scale * getattr(phase, field):
                yield _slice(label, track, clock, clock + busy)
        last_segment = end - (end - clock) / phase.segments
        for moment, memory in {clock: phase.first_peak, last_segment: phase.last_peak}.items():
            yield {"ph": "C", "name": "memory", "pid": 1, "ts": _us(moment), "args": dict(memory)}
        clock = end


def _us(seconds: float) -> int:
    # Whole microseconds keep rounding from pushing a slice past the one around it.
    return round(seconds * 1e6)


def _slice(name: str, track: int, start_s: float, end_s: float) -> dict[str, Any]:
    start, end = _us(start_s), _us(end_s)
    return {"ph": "X", "name": name, "pid": 1, "tid": track, "ts": start, "dur": end - start}


def _naming(what: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": 1, "tid": track, "args": {"name": name}}
