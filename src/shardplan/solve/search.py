"""The outer search over meshes and micro-batch counts, with one CP-SAT solve for each."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial

from shardplan.config import Config
from shardplan.graph.sizes import BATCH, evaluate, product
from shardplan.program.decisions import Decisions
from shardplan.program.draw import Requirements
from shardplan.solve.bounds import Bounds
from shardplan.solve.model import Model
from shardplan.solve.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.solve.setting import Priced, Setting, divisors
from shardplan.solve.space import Space
from shardplan.spmd.layout import Mesh

Progress = Callable[[str], None]
Ladder = Sequence[Callable[[], Space]]
"""One mesh's spaces, by rising micro-batch count."""
TOLERANCE = 0.005
"""A candidate is skipped unless it could beat the best plan by this much."""
_EFFORT = 12.0
"""CP-SAT's deterministic seconds for a whole search, at `search.effort = 1`."""
_EFFORT_PER_SOLVE = 1.5
_SLACKS = (1.08, 1.5, 3, math.inf)
_MARGIN = 0.002
_SLOWEST_SHRUNK = 4
_CORRECTIONS = 4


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


def refinements(mesh: Mesh, node: int) -> list[Mesh]:
    """Three-axis meshes that can do all that `mesh` can: its outer axis is cut where it leaves
    a node, or into a few replicas of a large group."""
    outer, inner = mesh if len(mesh) == 2 else (mesh[0], 1)
    within = node // inner if node % inner == 0 else 1
    middles = [n for n in divisors(outer) if 1 < n < outer and n % within == 0]
    chosen = [*middles[:1] * (within > 1), *[n for n in middles if n * n >= outer][:1]]
    return [(outer // n, n, inner) for n in dict.fromkeys(chosen) if inner > 1]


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
        ladders, refusals = [], []
        for mesh in shapes:
            counts = self._setting.micro_batch_counts(mesh)
            try:
                self._required(mesh, counts[0])
            except ImpossiblePinError as refusal:
                refusals.append(refusal)
            else:
                ladders.append([partial(self._space, mesh, count) for count in counts])
        if refusals and not ladders:
            raise refusals[-1]
        self._run(ladders)

    def over_schedules(self, layouts: Sequence[Decisions]) -> None:
        """Search only what to recompute and offload, for each of a recipe's micro-batch counts."""

        def space(fixed: Decisions) -> Space:
            pricer = self._setting.pricer(fixed.mesh, fixed.micro_batches)
            return Space(fixed.factored, pricer, fixed.micro_batches, {}, fixed)

        self._run([[partial(space, fixed) for fixed in layouts]])

    def _required(self, mesh: Mesh, count: int) -> Requirements:
        setting = self._setting
        return required_strategies(
            setting.factorings.on(mesh), self._pins, setting.pricer(mesh, count)
        )

    def _space(self, mesh: Mesh, count: int) -> Space:
        factored, pricer = self._setting.factorings.on(mesh), self._setting.pricer(mesh, count)
        return Space(factored, pricer, count, self._required(mesh, count))

    def _run(self, ladders: Sequence[Ladder]) -> None:
        if self._state_fits():
            self._best_first(ladders)
        if not (self.best and self.best.fits):
            self._progress("Looking for the plan that needs least memory")
            for ladder in ladders:
                self._shrink(ladder)

    def _state_fits(self) -> bool:
        graph, cluster = self._setting.graph, self._setting.config.cluster
        kinds = [graph.types[value] for value in graph.parameters.values()]
        sizes = (evaluate(product(kind.shape), {}) * kind.item_size for kind in kinds)
        return sum(sizes) / cluster.devices <= self._limit

    def _best_first(self, ladders: Sequence[Ladder]) -> None:
        """Before memory is counted, more micro-batches never take less time. So a rung's bound
        holds for those above it, and the most promising rung of all is always solved next."""
        waiting: list[tuple[float, int, int, Bounds | None]]
        waiting = [(0, number, 0, None) for number in range(len(ladders))]
        while waiting and waiting[0][0] < self._cutoff and self._effort > 0:
            least, number, rung, bounds = heapq.heappop(waiting)
            if bounds is None:
                space = ladders[number][rung]()
                mesh, count = list(space.pricer.mesh), space.micro_batches
                self._progress(f"Searching: mesh {mesh}, {count} micro-batches")
                bounds = Bounds(space, self._cutoff)
                self._effort -= bounds.effort
                heapq.heappush(waiting, (max(least, bounds.seconds), number, rung, bounds))
                continue
            self.bound = min(self.bound, self._solve(bounds))
            if rung + 1 < len(ladders[number]):
                heapq.heappush(waiting, (least, number, rung + 1, None))
        if waiting:
            self.exhausted |= waiting[0][0] < self._cutoff
            self.bound = min(self.bound, waiting[0][0])

    def _solve(self, bounds: Bounds) -> float:
        """Offer a space's best plan, and return a bound on all of its plans."""
        proven = bounds.seconds
        # Looking near the bound first gives a small model, and often the answer.
        for slack in _SLACKS:
            reach = min(bounds.seconds * slack, self._cutoff)
            proven = max(proven, min(reach, self._solve_within(bounds, reach)))
            if reach >= self._cutoff or self._effort <= 0:
                break
        return proven

    def _solve_within(self, bounds: Bounds, reach: float) -> float:
        pruned = bounds.prune(reach)
        if not all(pruned.options):
            return math.inf
        model = Model(bounds.space, pruned, bounds.seconds, self._setting.host_limit)
        limit, bound = float(self._limit), math.inf
        too_much = math.inf
        for _ in range(_CORRECTIONS):
            effort = _EFFORT_PER_SOLVE * self._setting.config.search.effort
            cutoff = self._cutoff if math.isfinite(self._cutoff) else None
            outcome = model.solve(limit, effort, cutoff)
            self._effort -= outcome.effort
            bound = min(bound, outcome.bound)
            if outcome.decisions is None:
                break
            priced = self._setting.price(outcome.decisions)
            self.offer(priced)
            # Move the model's limit by what it misjudged, until the simulator's peak just fits.
            spare = self._limit - priced.peak
            if not priced.fits:
                too_much = outcome.peak
                limit = outcome.peak + min(spare, 0) - _MARGIN * self._limit
            elif priced.peak < outcome.peak and outcome.seconds * (1 - TOLERANCE) > bounds.seconds:
                raised = min(outcome.peak + spare, too_much) - _MARGIN * self._limit
                if raised < limit + 5 * _MARGIN * self._limit:
                    break
                limit = raised
            else:
                break
        return bound

    def _shrink(self, ladder: Ladder) -> None:
        """Offer the smallest plans of the last rungs in which the outer axis still has rows."""
        spaces = [ladder[0]()]
        for rung in ladder[1:]:
            space = rung()
            if space.pricer.sizes[BATCH] < space.pricer.mesh[0] and len(space.pricer.mesh) > 1:
                break
            spaces.append(space)
        with_rows = [s for s in spaces if s.pricer.sizes[BATCH] >= s.pricer.mesh[0]]
        for space in dict.fromkeys([*with_rows[-1:], spaces[-1]]):
            bounds = Bounds(space, math.inf)
            pruned = bounds.prune(bounds.seconds * _SLOWEST_SHRUNK)
            model = Model(space, pruned, bounds.seconds, self._setting.host_limit)
            outcome = model.solve(None, _EFFORT_PER_SOLVE / 3) if all(pruned.options) else None
            if outcome and outcome.decisions:
                self.offer(self._setting.price(outcome.decisions))
