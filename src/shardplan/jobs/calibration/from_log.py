"""Compares a real run's log with its plan's estimate, part by part, and corrects the cluster."""

from typing import NamedTuple

from shardplan.config import Cluster
from shardplan.cost.parts import HOST, KERNELS, Part, factor_for, slowed, without_network
from shardplan.cost.simulator import SimulatedStage
from shardplan.jobs.lone_rank import fullest_rank
from shardplan.jobs.step_log import Log
from shardplan.plan import Plan
from shardplan.search.problem import Problem

_TOO_SMALL = 0.01
"""A part below this share of the step says too little about its rate."""
_MOST_FOR_THE_HOST = 3
"""A GPU's step that only a far slower host would explain was slow for some other reason."""
_MOST_FOR_THE_REST = 1000


class Finding(NamedTuple):
    part: str
    estimated_s: float
    measured_s: float


class Lesson(NamedTuple):
    cluster: Cluster
    step: Finding
    findings: list[Finding]
    unexplained_s: float
    """What no part accounts for, and is spread over all rates."""
    corrected_s: float
    """The step's estimate on `cluster`."""


class _Estimates:
    """Of what the log measured, on any cluster."""

    def __init__(self, plan: Plan, problem: Problem, is_alone: bool) -> None:
        self._problem, self._is_alone = problem, is_alone
        self._decisions = problem.repriced(plan).decisions
        # Rank 0 writes the log of a whole run.
        ranks = plan.config.cluster.devices // plan.pipeline_stages
        self._stage = fullest_rank(plan) // ranks if is_alone else 0

    def _simulated(self, cluster: Cluster) -> tuple[float, SimulatedStage]:
        cluster = without_network(cluster) if self._is_alone else cluster
        simulation = self._problem.with_cluster(cluster).evaluate(self._decisions).simulation
        stage = simulation.stages[self._stage]
        return stage.busy_s if self._is_alone else simulation.step_time_s, stage

    def step_s(self, cluster: Cluster) -> float:
        return self._simulated(cluster)[0]

    def part_s(self, cluster: Cluster, part: Part) -> float:
        """Hidden or not. That is what all work together gains when the part takes twice as long."""

        def work_s(on: Cluster) -> float:
            stage = self._simulated(on)[1]
            busy = sum((s.compute_s + s.recompute_s + s.host_s) * s.repeats for s in stage.spans)
            travel = sum(each.seconds * count for each, count in stage.transfers.items())
            return busy + travel

        return work_s(slowed(cluster, {part: 2})) - work_s(cluster)


def learn(plan: Plan, problem: Problem, log: Log) -> Lesson:
    before, estimates = problem.config.cluster, _Estimates(plan, problem, log.is_alone)
    step = Finding("step", estimates.step_s(before), log.step_s)
    findings, factors = [], dict[Part, float]()
    # On a CPU, whatever slowed the profiled step, such as the profiler, slowed its parts too.
    scale = log.step_s / max(log.profiled_s, log.step_s) if before.is_cpu else 1
    for part, profiled_s in log.parts_s:
        if log.is_alone and part == "collectives":
            continue
        estimated_s, measured_s = estimates.part_s(before, part), scale * profiled_s
        if (
            estimated_s > 0
            and measured_s
            and max(estimated_s, measured_s) > _TOO_SMALL * log.step_s
        ):
            findings.append(Finding(part, estimated_s, measured_s))
            factors[part] = measured_s / estimated_s
    cluster = slowed(before, factors)
    # What is left is the host's, if the log has told the other parts and the host can explain it.
    most = _MOST_FOR_THE_REST if cluster.is_cpu else _MOST_FOR_THE_HOST
    if factors and (closer := _explained_by(HOST, most, cluster, estimates, log.step_s)):
        others_s = estimates.step_s(slowed(cluster, dict.fromkeys(HOST, 1 / _MOST_FOR_THE_REST)))
        waits = estimates.step_s(cluster) - others_s, log.step_s - others_s
        findings.append(Finding("waiting for the host", *waits))
        return Lesson(closer, step, findings, 0, estimates.step_s(closer))
    everything: tuple[Part, ...] = KERNELS if log.is_alone else (*KERNELS, "collectives")
    if closer := _explained_by(everything, _MOST_FOR_THE_REST, cluster, estimates, log.step_s):
        unexplained_s = log.step_s - estimates.step_s(cluster)
        return Lesson(closer, step, findings, unexplained_s, estimates.step_s(closer))
    return Lesson(cluster, step, findings, 0, estimates.step_s(cluster))


def _explained_by(
    parts: tuple[Part, ...], most: float, cluster: Cluster, estimates: _Estimates, seconds: float
) -> Cluster | None:
    def with_factor(factor: float) -> Cluster:
        return slowed(cluster, dict.fromkeys(parts, factor))

    def estimate(factor: float) -> float:
        return estimates.step_s(with_factor(factor))

    # A host is never much faster than assumed, so a step that is far shorter has another cause.
    least = 1 / (_MOST_FOR_THE_HOST if parts == HOST else most)
    if not estimate(least) < seconds < estimate(most):
        return None
    return with_factor(factor_for(seconds, estimate, most))
