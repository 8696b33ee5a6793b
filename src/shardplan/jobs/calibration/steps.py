"""Times whole steps of a small model on the real runtime, for what no single kernel shows.

A narrow model takes the time to issue its ops, and when it is split, its collectives too. On a
CPU the same cores run the kernels and move the bytes, and both are slower between other work than
in a loop of their own, so a wide model is timed as well: on many tokens for the arithmetic, and
on few for the passes over its weights, which would otherwise be blamed on their collectives.
"""

import math
import statistics
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardplan.config import Cluster, Config
from shardplan.cost.parts import HOST, Part, factor_for, slowed
from shardplan.jobs.calibration import small_model
from shardplan.jobs.steps import Trainer
from shardplan.models import ModelSource
from shardplan.plan.model import Source
from shardplan.runtime.apply import shard, trace_as_planned
from shardplan.search.planner import solve
from shardplan.search.problem import Problem

_ROUNDS, _SWEEPS = 9, 5
_SECONDS_ON_CPUS = 40
"""Cores that a machine shares change their speed for seconds at a time, and ranks that wait for
one another feel every such spell."""
_DEPTH, _MICRO_BATCHES = 4, 2
_MOST_CORRECTION = 100
_LEAST_OF_A_PROBED_RATE = 0.5
"""Work is hardly faster within a step than in a loop of its own, whatever noise suggests."""


class _Trial(NamedTuple):
    parts: tuple[Part, ...]
    """Those that take most of its time, and that it is there to measure."""
    width: int
    seq_len: int
    recipe: Mapping[str, int]


def _trials(cluster: Cluster) -> list[_Trial]:
    """Across nodes, all but the first would mostly time the network."""
    has_peers = cluster.nodes == 1 < cluster.devices
    is_one_cpu_node = cluster.is_cpu and cluster.nodes == 1
    replicated, sharded = {"dp_replicate": cluster.devices}, {"dp_shard": cluster.devices}
    # A plan that has many collectives has them as reshards, so those are the ones to time.
    tp = math.gcd(cluster.devices, small_model.HEADS)
    resharding = {"dp_replicate": cluster.devices // tp, "tp": tp, "sequence_parallel": True}
    trials = [
        (_Trial(("issuing ops",), 32, 8, replicated), True),
        (_Trial(("issuing collectives",), 32, 8, resharding if tp > 1 else sharded), has_peers),
        (_Trial(("matmuls", "attention"), 192, 128, replicated), is_one_cpu_node),
        (_Trial(("memory-bound kernels",), 320, 8, replicated), is_one_cpu_node),
        (_Trial(("collectives",), 320, 8, sharded), is_one_cpu_node and has_peers),
    ]
    return [trial for trial, is_wanted in trials if is_wanted]


class _Run:
    def __init__(self, trial: _Trial, cluster: Cluster) -> None:
        self.trial, self.times, module = trial, list[float](), small_model.__name__
        rows = 2 * _MICRO_BATCHES * cluster.devices
        config = Config.model_validate(
            {
                "model": {
                    "factory": f"{module}:Decoder",
                    "inputs": f"{module}:inputs",
                    "args": {"width": trial.width, "depth": _DEPTH},
                },
                "batch": {
                    "global_size": rows,
                    "seq_len": trial.seq_len,
                    "micro_batches": _MICRO_BATCHES,
                },
                "cluster": cluster,
                "search": {"recompute": "none", "offload": False},
                "recipe": trial.recipe,
            }
        )
        source = ModelSource(config, Path())
        self._problem = Problem(config, source.trace(source.build_meta()))
        self._plan = solve(self._problem, Source(config="./"))
        self._decisions = self._problem.repriced(self._plan).decisions
        model = source.build_random(0)
        sharded = shard(model, self._plan, trace_as_planned(model, self._plan, None), None)
        self._trainer, self._batch = Trainer(sharded, 0.0), source.make_batch(rows, trial.seq_len)

    def step(self) -> None:
        dist.barrier()
        self._trainer.step(self._batch)
        self.times.append(self._trainer.seconds)

    def estimate(self, cluster: Cluster, factors: dict[Part, float], factor: float) -> float:
        cluster = slowed(cluster, factors | dict.fromkeys(self.trial.parts, factor))
        return self._problem.with_cluster(cluster).evaluate(self._decisions).seconds


def _medians_after(rounds: int, runs: list[_Run], device: torch.device) -> list[float]:
    """Of each run's steps so far, on the slowest rank. The first step warms up."""
    # They take turns, so that a change in the machine's load falls on all alike.
    for run in runs * rounds:
        run.step()
    medians = [statistics.median(run.times[1:]) for run in runs]
    slowest = torch.tensor(medians, dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def fitted_to_steps(cluster: Cluster, device: torch.device) -> Cluster:
    """Call on every rank."""
    runs = [_Run(trial, cluster) for trial in _trials(cluster)]
    measured = _medians_after(1 + _ROUNDS, runs, device)
    if cluster.is_cpu and cluster.nodes == 1 < cluster.devices:
        measured = _medians_after(int(_SECONDS_ON_CPUS / sum(measured)), runs, device)
    # Each run has a little of the others' parts too, so they are fitted in turn until that settles.
    factors: dict[Part, float] = {}
    for run, seconds in [*zip(runs, measured, strict=True)] * _SWEEPS:
        factor = factor_for(seconds, partial(run.estimate, cluster, factors), _MOST_CORRECTION)
        for part in run.trial.parts:
            factors[part] = factor if part in HOST else max(factor, _LEAST_OF_A_PROBED_RATE)
    return slowed(cluster, factors)
