"""The outer search over meshes and micro-batch counts, with one CP-SAT solve for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardplan.config import Config
from shardplan.program.decisions import Decisions
from shardplan.solve.bounds import Bounds
from shardplan.solve.model import Model
from shardplan.solve.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.solve.setting import Priced, Setting, divisors
from shardplan.solve.space import Space
from shardplan.spmd.layout import Mesh

Progress = Callable[[str], None]
TOLERANCE = 0.005
"""A candidate is skipped unless it could beat the best plan by this much."""
_EFFORT = 12.0
"""CP-SAT's deterministic seconds for a whole search, at `search.effort = 1`."""
_EFFORT_PER_SOLVE = 1.5
_FIRST_SLACK = 1.08
_CORRECTIONS = 4


@dataclass
class Candidate:
    space: Space
    bounds: Bounds
    bound: float


def meshes(config: Config) -> list[Mesh]:
    """Meshes whose axes end at node boundaries, or divide a node or a group of nodes evenly."""
    if config.search.mesh:
        return [tuple(config.search.mesh)]
    devices, node = config.cluster.devices, config.cluster.devices_per_node
    inner = [n for n in divisors(devices) if 1 < n < devices and (node % n == 0 or n % node == 0)]
    # An inner axis of many nodes is of use only where the batch cannot fill the outer one.
    needed = devices // math.gcd(devices, config.batch.global_size)
    widths = [
        n
        for n in inner
        if n <= 2 * max(node, needed) and (n <= node or n >= needed or n == 2 * node)
    ]
    return [(devices,), *((devices // n, n) for n in widths)]


class Search:
    def __init__(self, setting: Setting, pins: Pins, progress: Progress) -> None:
        self._setting, self._pins, self._progress = setting, pins, progress
        self._limit = setting.config.cluster.memory_limit
        self._effort = _EFFORT * setting.config.search.effort
        self.best: Priced | None = None
        self.bound = math.inf
        """No plan that was not ruled out is faster than this."""
        self.exhausted = False

    def offer(self, priced: Priced) -> None:
        if self.best is None or priced.merit < self.best.merit:
            self.best = priced

    @property
    def _cutoff(self) -> float:
        return self.best.seconds * (1 - TOLERANCE) if self.best and self.best.fits else math.inf

    def over_meshes(self, shapes: Sequence[Mesh]) -> None:
        spaces, refusals = [], []
        for mesh in shapes:
            try:
                spaces.append(
                    [self._space(mesh, n) for n in self._setting.micro_batch_counts(mesh)[:1]]
                )
            except ImpossiblePinError as refusal:
                refusals.append(refusal)
        if not spaces:
            raise refusals[-1]
        shapes = [found[0].pricer.mesh for found in spaces]
        self._run(
            [[(m, n) for n in self._setting.micro_batch_counts(m)] for m in shapes],
            lambda c: self._space(*c),
        )

    def over_schedules(self, layouts: Sequence[Decisions]) -> None:
        """Search only what to recompute and offload, for each of a recipe's micro-batch counts."""

        def space(fixed: Decisions) -> Space:
            pricer = self._setting.pricer(fixed.mesh, fixed.micro_batches)
            return Space(fixed.factored, pricer, fixed.micro_batches, {}, fixed)

        self._run([layouts], space)

    def _space(self, mesh: Mesh, count: int) -> Space:
        factored, pricer = self._setting.factorings.on(mesh), self._setting.pricer(mesh, count)
        return Space(factored, pricer, count, required_strategies(factored, self._pins, pricer))

    def _run(self, ladders: Sequence[Sequence], make: Callable[..., Space]) -> None:
        """Each ladder has one mesh's candidates, by rising micro-batch count."""
        if self._state_fits():
            for ladder in ladders:
                self._climb(ladder, make)
        if not (self.best and self.best.fits):
            self._progress("Looking for the plan that needs least memory")
            for ladder in ladders:
                self._shrink(make(ladder[-1]))

    def _state_fits(self) -> bool:
        graph, cluster = self._setting.graph, self._setting.config.cluster
        kinds = [graph.types[value] for value in graph.parameters.values()]
        least = sum(math.prod(k.shape) * k.item_size * (1 + k.differentiable) for k in kinds)  # type: ignore[arg-type,misc]
        return least / cluster.devices <= self._limit

    def _climb(self, ladder: Sequence, make: Callable[..., Space]) -> None:
        # More micro-batches never take less time before memory is counted, so one rung's bound
        # holds for all the rungs above it.
        for rung in ladder:
            space = make(rung)
            self._progress(
                f"Bounding mesh {list(space.pricer.mesh)}, {space.micro_batches} micro-batches"
            )
            bounds = Bounds(space, self._cutoff)
            if bounds.seconds >= self._cutoff:
                self.bound = min(self.bound, bounds.seconds)
                break
            self._solve(Candidate(space, bounds, bounds.seconds))

    def _solve(self, candidate: Candidate) -> None:
        space, bounds = candidate.space, candidate.bounds
        self._progress(
            f"Solving mesh {list(space.pricer.mesh)}, {space.micro_batches} micro-batches"
        )
        # Looking near the bound first gives a small model, and often the answer.
        for slack in (_FIRST_SLACK, 2, math.inf):
            reach = min(bounds.seconds * slack, self._cutoff)
            if self._effort <= 0:
                self.exhausted = True
                break
            candidate.bound = max(
                candidate.bound, min(reach, self._solve_within(space, bounds, reach))
            )
            if reach >= self._cutoff:
                break
        self.bound = min(self.bound, candidate.bound)

    def _solve_within(self, space: Space, bounds: Bounds, reach: float) -> float:
        """Offer the best plan among those that can take `reach`. Returns a bound on them."""
        pruned = bounds.prune(reach)
        if not all(pruned.options):
            return math.inf
        model = Model(space, pruned, bounds.seconds, self._setting.host_limit)
        limit, bound = float(self._limit), 0.0
        for _ in range(_CORRECTIONS):
            cutoff = self._cutoff if math.isfinite(self._cutoff) else None
            outcome = model.solve(
                limit,
                min(self._effort, _EFFORT_PER_SOLVE * self._setting.config.search.effort),
                cutoff,
            )
            self._effort -= outcome.effort
            bound = bound or outcome.bound
            if outcome.decisions is None:
                break
            priced = self._setting.price(outcome.decisions)
            self.offer(priced)
            if priced.fits:
                break
            # The simulator found a higher peak than the model did: ask for that much less.
            limit = min(limit, outcome.peak) - (priced.peak - self._limit) - 0.002 * self._limit
        return bound

    def _shrink(self, space: Space) -> None:
        bounds = Bounds(space, math.inf)
        model = Model(space, bounds.prune(math.inf), bounds.seconds, self._setting.host_limit)
        outcome = model.solve(None, _EFFORT_PER_SOLVE)
        if outcome.decisions:
            self.offer(self._setting.price(outcome.decisions))
