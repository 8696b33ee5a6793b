"""The outer search over meshes and micro-batch counts, with one CP-SAT solve for each."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from shardplan.config import Config
from shardplan.ir.sizes import BATCH
from shardplan.program.decisions import Decisions
from shardplan.program.random_decisions import Requirements
from shardplan.search.bounds import Bounds, Pruned
from shardplan.search.memory_bound import least_memory
from shardplan.search.model import Model, Outcome
from shardplan.search.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.search.problem import Evaluated, Problem, divisors
from shardplan.search.solvers import (
    MOST_VARIABLES,
    Answer,
    LinearProblem,
    relax,
    round_off,
    solve_exactly,
)
from shardplan.search.space import Space
from shardplan.sharding.layout import Mesh

Progress = Callable[[str], None]
Ladder = Sequence[Callable[[], Space]]
"""One mesh's spaces, by rising micro-batch count."""
TOLERANCE = 0.005
"""A candidate is skipped unless it could beat the best plan by this much."""
_EFFORT = 12.0
"""CP-SAT's deterministic seconds for a whole search, at `search.effort = 1`."""
_EFFORT_PER_STRATEGY = 3e-5
_EFFORT_PER_CHOICE = 1e-4
_PRUNING = 4
_EFFORT_PER_PROOF = 1.0
_SLACKS = (1.5, math.inf)
_MANY_GROUPS = 500
_GROUPS_WASTED = 2
_CLEAR_LEAD = 1.03
_MARGIN = 0.002
_SLACKS_WHEN_SHRINKING = (4, 1.2)
_ROOMY = 0.8
"""A plan that uses less than this share of the limit would gain nothing from more."""
_CORRECTIONS = 3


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


def evenly_shared_s(problem: Problem) -> float:
    """The time of a step in which every op is shared out perfectly, and nothing else is done."""
    factored, cost_model = problem.factorings.on((1,)), problem.cost_model((1,), 1)
    whole = [factored.signatures[i].strategy({}) for i in sorted(factored.training_nodes)]
    return (
        sum(cost_model.op(strategy).seconds for strategy in whole) / problem.config.cluster.devices
    )


class Search:
    def __init__(self, problem: Problem, pins: Pins, progress: Progress) -> None:
        self._problem, self._pins, self._progress = problem, pins, progress
        self._effort, self._spent = problem.config.search.effort, 0.0
        self.best: Evaluated | None = None
        self.bound = math.inf
        """No plan that was not ruled out is faster than this."""
        self.exhausted = False
        self._largest = 0
        """The most choices that any candidate's model had."""

    def offer(self, priced: Evaluated) -> None:
        if self.best is None or priced.sort_key < self.best.sort_key:
            self.best = priced

    @property
    def _to_beat(self) -> float:
        return self.best.seconds if self.best and self.best.fits else math.inf

    @property
    def _cutoff(self) -> float:
        return self._to_beat * (1 - TOLERANCE)

    @property
    def _effort_left(self) -> float:
        """A low limit applies only once there is a plan to show for it."""
        scale = self._effort if math.isfinite(self._to_beat) else max(self._effort, 1)
        return _EFFORT * scale - self._spent

    def over_meshes(self, shapes: Sequence[Mesh]) -> None:
        ladders, refusals = [], []
        for mesh in shapes:
            counts = self._problem.micro_batch_counts(mesh)
            try:
                self._required(mesh, counts[0])
            except ImpossiblePinError as refusal:
                refusals.append(refusal)
            else:
                ladders.append([partial(self._space, mesh, count) for count in counts])
        if refusals and not ladders:
            raise refusals[-1]
        self._run(ladders)

    @property
    def can_afford_three_axes(self) -> bool:
        """A third axis makes a model about nine times as large."""
        return 9 * self._largest * _EFFORT_PER_CHOICE <= _EFFORT * self._effort / 2

    def over_schedules(self, layouts: Sequence[Decisions]) -> None:
        """Search only what to recompute and offload, for each of a recipe's micro-batch counts."""

        def space(fixed: Decisions) -> Space:
            cost_model = self._problem.cost_model(fixed.mesh, fixed.micro_batches)
            return Space(fixed.factored, cost_model, fixed.micro_batches, {}, fixed)

        self._run([[partial(space, fixed) for fixed in layouts]])

    def _required(self, mesh: Mesh, count: int) -> Requirements:
        problem = self._problem
        return required_strategies(
            problem.factorings.on(mesh), self._pins, problem.cost_model(mesh, count)
        )

    def _space(self, mesh: Mesh, count: int) -> Space:
        factored, cost_model = (
            self._problem.factorings.on(mesh),
            self._problem.cost_model(mesh, count),
        )
        return Space(factored, cost_model, count, self._required(mesh, count))

    def _run(self, ladders: Sequence[Ladder]) -> None:
        self._best_first(ladders)
        if not (self.best and self.best.fits):
            self._progress("Looking for the plan that needs least memory")
            for ladder in ladders:
                self._shrink(ladder)

    def _best_first(self, ladders: Sequence[Ladder]) -> None:
        """Always work on the candidate whose bound is least, until none can win."""
        waiting: list[tuple[float, int, Iterator[float]]] = []
        order = itertools.count()

        def climb(ladder: Ladder) -> Iterator[float]:
            space = ladder[0]()
            mesh, count = list(space.cost_model.mesh), space.micro_batches
            self._progress(f"Searching: mesh {mesh}, {count} micro-batches")
            if not self._can_afford(_least_choices(space)):
                yield self._evenly_shared_s
                return
            self._spent += _EFFORT_PER_STRATEGY * sum(map(len, space.strategies.values()))
            if least_memory(space) > space.cost_model.memory_limit:
                yield from climb(ladder[1:]) if ladder[1:] else [math.inf]
                return
            bounds = Bounds(space, self._to_beat, space.cost_model.memory_limit)
            self._spent += bounds.effort
            if ladder[1:]:
                heapq.heappush(waiting, (bounds.seconds, next(order), climb(ladder[1:])))
            yield bounds.seconds
            yield from self._examine(bounds)

        candidates = list(map(climb, ladders))
        waiting += [(0, next(order), each) for each in candidates[1:]]
        # The first mesh is the simplest. Its plan comes quickly, and narrows the others.
        for first in candidates[:1]:
            least = max(itertools.islice(first, 2 * (self._effort_left > 0)), default=0)
            heapq.heappush(waiting, (least, next(order), first))
        while waiting and waiting[0][0] < self._cutoff and self._effort_left > 0:
            least, _, candidate = heapq.heappop(waiting)
            if (bound := next(candidate, None)) is None:
                self.bound = min(self.bound, least)
            else:
                heapq.heappush(waiting, (max(least, bound), next(order), candidate))
        if waiting:
            self.exhausted |= waiting[0][0] < self._cutoff
            self.bound = min(self.bound, waiting[0][0] or self._evenly_shared_s)

    @cached_property
    def _evenly_shared_s(self) -> float:
        """A bound for meshes that were never looked at."""
        return evenly_shared_s(self._problem)

    def _examine(self, bounds: Bounds) -> Iterator[float]:
        """Offers a space's best plans, and yields better bounds, each at more cost."""
        if bounds.seconds >= self._cutoff:
            return
        # Looking near the bound first gives a smaller model, and usually the answer.
        for slack in self._slacks(bounds.space):
            reach = min(bounds.seconds * slack, self._to_beat)
            pruned = bounds.prune(reach)
            self._largest = max(self._largest, pruned.size)
            if not self._can_afford(pruned.size):
                return
            if model := self._model(bounds, pruned):
                for bound in self._solve(model, bounds.space.cost_model.memory_limit, reach):
                    yield min(bound, reach)
            else:
                yield reach
            if reach >= self._to_beat:
                return

    def _slacks(self, space: Space) -> Iterator[float]:
        """Among very many groups, no one choice moves the step much, so few are ruled out.
        Only those that waste a few groups' time at most are tried, if that gives a plan."""
        if len(space.options) > _MANY_GROUPS * max(self._effort, 1):
            yield 1 + _GROUPS_WASTED / len(space.options)
            if math.isfinite(self._to_beat):
                self.exhausted = True
                return
        yield from _SLACKS

    def _can_afford(self, choices: int) -> bool:
        """Whether a model of this size may be built. Any may, until some plan fits."""
        is_too_large = (
            math.isfinite(self._to_beat) and choices * _EFFORT_PER_CHOICE > self._effort_left
        )
        self.exhausted |= is_too_large
        return not is_too_large

    def _model(self, bounds: Bounds, pruned: Pruned) -> Model | None:
        if not all(pruned.options):
            return None
        return Model(bounds.space, pruned, bounds.seconds, self._problem.host_limit)

    def _solve(self, model: Model, limit: int, reach: float) -> Iterator[float]:
        ilp = model.ilp(limit)
        relaxed = self._charged(relax(ilp))
        # A plan that is likely to win is made at once, since it narrows all that follows.
        if relaxed.bound * _CLEAR_LEAD > min(reach, self._cutoff):
            yield relaxed.bound
        rounded = self._rounded(model, ilp, relaxed)
        if rounded:
            self._fit(model, limit, rounded, relaxed)
        yield relaxed.bound
        cutoff = min(reach, self._cutoff, rounded.seconds * (1 - TOLERANCE) if rounded else reach)
        if relaxed.bound < cutoff:
            narrowed = ilp.without(relaxed.ruled_out(cutoff))
            if len(narrowed.numbers) > MOST_VARIABLES * max(self._effort, 1):
                self.exhausted = True
                return
            effort = min(self._effort_left, _EFFORT_PER_PROOF * max(self._effort, 1))
            exact = self._charged(solve_exactly(narrowed, effort, cutoff))
            if exact.values:
                self._fit(model, limit, model.outcome(exact.values), relaxed, exact)
            self.exhausted |= exact.effort >= effort
            yield min(exact.bound, cutoff)

    def _rounded(self, model: Model, ilp: LinearProblem, relaxed: Answer) -> Outcome | None:
        """The best plan that keeps to the layouts of a solution with fractions."""
        exact = self._charged(round_off(ilp, relaxed))
        return model.outcome(exact.values) if exact.values else None

    def _fit(
        self,
        model: Model,
        limit: float,
        outcome: Outcome,
        relaxed: Answer,
        exact: Answer | None = None,
    ) -> None:
        """Offers a plan. Then moves the model's limit by what it misjudged, until the simulator's
        peak just fits."""
        too_much, margin = math.inf, _MARGIN * limit
        for _ in range(_CORRECTIONS):
            priced = self._problem.price(outcome.decisions)
            self.offer(priced)
            spare = -priced.excess
            if not priced.fits:
                if priced.seconds >= self._to_beat:
                    return
                too_much, limit = outcome.peak, outcome.peak + min(spare, 0) - margin
            else:
                raised = min(outcome.peak + spare, too_much) - margin
                if raised < limit + 5 * margin or outcome.peak < _ROOMY * limit:
                    return
                limit = raised
            if self._effort_left <= 0 and math.isfinite(self._to_beat):
                return
            ilp = model.ilp(limit)
            if exact and exact.values:
                guide = exact
            else:
                ilp = ilp.without(relaxed.ruled_out(outcome.seconds * _CLEAR_LEAD))
                if relaxed.effort * _CORRECTIONS > self._effort_left:
                    ilp = ilp.without(relaxed.unused(ilp.choices))
                guide = self._charged(relax(ilp))
                if guide.bound >= (
                    min(outcome.seconds * (1 - TOLERANCE / 2), self._cutoff)
                    if priced.fits
                    else self._to_beat
                ):
                    return
            if (corrected := self._rounded(model, ilp, guide)) is None:
                return
            outcome = corrected
        self.offer(self._problem.price(outcome.decisions))

    def _charged(self, answer: Answer) -> Answer:
        self._spent += answer.effort
        return answer

    def _shrink(self, ladder: Ladder) -> None:
        """Offer the smallest plans of the last rungs in which the outer axis still has rows."""
        spaces = [ladder[0]()]
        for rung in ladder[1:]:
            space = rung()
            if (
                space.cost_model.sizes[BATCH] < space.cost_model.mesh[0]
                and len(space.cost_model.mesh) > 1
            ):
                break
            spaces.append(space)
        with_rows = [s for s in spaces if s.cost_model.sizes[BATCH] >= s.cost_model.mesh[0]]
        for space in dict.fromkeys([*with_rows[-1:], spaces[-1]]):
            bounds = Bounds(space, math.inf)
            for slack in _SLACKS_WHEN_SHRINKING:
                model = self._model(bounds, bounds.prune(bounds.seconds * slack))
                ilp = model and model.ilp(None)
                if model and ilp and (outcome := self._rounded(model, ilp, relax(ilp))):
                    self.offer(priced := self._problem.price(outcome.decisions))
                    # The model misses what a needless change of layout allocates for a moment.
                    if priced.peak <= outcome.peak * _CLEAR_LEAD:
                        break


def _least_choices(space: Space) -> int:
    """About as many as remain of a space's pairs of options, once the hopeless are ruled out."""
    uses = ((link, use) for kind in space.kinds for link in kind.links for use in link.uses)
    ends = [(link.source.group, use.needs.group) for link, use in uses]
    return sum(space.options[a] * space.options[b] for a, b in ends if a != b) // _PRUNING
