"""Branch and bound over spaces: each is a mesh and a micro-batch count, and takes one solve."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from shardplan.ir.sizes import BATCH
from shardplan.program.decisions import Decisions
from shardplan.search import constants
from shardplan.search.bounds.host import least_issue_s
from shardplan.search.bounds.memory import least_memory
from shardplan.search.bounds.step_time import Bounds, Pruned
from shardplan.search.correction import Corrector, Effort
from shardplan.search.ilp.model import Model
from shardplan.search.ilp.solvers import relax
from shardplan.search.meshes import mirror_serves
from shardplan.search.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.search.problem import Best, Problem, Progress
from shardplan.search.solving import Solving
from shardplan.search.space import Space
from shardplan.search.stages import StagedSpace
from shardplan.sharding.layout import Mesh

Spaces = Sequence[Callable[[], Space]]
"""One mesh's, by rising micro-batch count. Each is built only when its turn comes."""
Work = Iterator[float]
"""The work on one space. It yields ever better bounds, at ever more cost."""


def evenly_shared_s(problem: Problem, micro_batches: int = 1) -> float:
    """The time of a step in which every op is shared out perfectly, and nothing else is done."""
    factored, cost_model = problem.factorings.on((1,)), problem.cost_model((1,), micro_batches)
    whole = [factored.signatures[i].strategy({}) for i in sorted(factored.training_nodes)]
    seconds = sum(cost_model.op(strategy).seconds for strategy in whole)
    return micro_batches * seconds / problem.config.cluster.devices


class Search:
    def __init__(self, problem: Problem, pins: Pins, progress: Progress) -> None:
        self._problem, self._pins, self._progress = problem, pins, progress
        self._effort = Effort(problem.config.search.effort)
        self.best = Best()
        self.bound = math.inf
        """No plan that was not ruled out is faster than this."""
        self.nested_bound = math.inf
        """Nor is any with nested checkpoints, in the spaces that the solver was meant for."""
        self.exhausted = False
        self._waiting: list[tuple[float, int, Work]] = []
        self._order = itertools.count()
        self._largest = 0
        """The most choices that any space's model had."""

    def over_meshes(self, meshes: Sequence[Mesh]) -> None:
        by_mesh, refusals = [], []
        for mesh in meshes:
            counts = self._problem.micro_batch_counts(mesh)
            if mesh[::-1] in meshes and not self._pins:
                counts = [n for n in counts if not mirror_serves(self._problem, mesh, n)]
            if not counts:
                continue
            factored = self._problem.factorings.on(mesh)
            try:
                required_strategies(factored, self._pins, self._problem.cost_model(mesh, counts[0]))
            except ImpossiblePinError as refusal:
                refusals.append(refusal)
            else:
                by_mesh.append([partial(self.space, mesh, count) for count in counts])
        if refusals and not by_mesh:
            raise refusals[-1]
        self._run(by_mesh)

    def over_policies(self, layouts: Sequence[Decisions]) -> None:
        """Search only what to recompute and offload, for each of a recipe's micro-batch counts."""
        self._run([[partial(self.space, each.mesh, each.micro_batches, each) for each in layouts]])

    def over_stages(self, recipes: Sequence[Decisions], most_solves: int) -> None:
        """Search the spaces of pipelined recipes. All are bounded, and the best few are solved."""
        is_fixed, solves = self._problem.config.recipe is not None, itertools.count()

        def work_on(space: Space, cut: Decisions) -> Work:
            staged = StagedSpace(self._problem, space, cut, self._effort)
            for each in staged.spaces[1:]:
                self._enqueue(0, examine(staged, each))
            yield from examine(staged, staged.spaces[0])

        def examine(staged: StagedSpace, space: Space) -> Work:
            for bound in staged.lower_bounds(space):
                self.nested_bound = min(self.nested_bound, staged.nested_bound)
                yield bound
            if next(solves) < most_solves or not self.best.fits:
                staged.solve(space, self.best)

        refusals = []
        for cut in recipes:
            try:
                space = self.space(cut.mesh, cut.micro_batches, cut if is_fixed else None)
            except ImpossiblePinError as refusal:
                refusals.append(refusal)
            else:
                self._enqueue(0, work_on(space, cut))
        if refusals and len(refusals) == len(recipes) and self.best.plan is None:
            raise refusals[-1]
        self._work_off()

    def space(self, mesh: Mesh, count: int, fixed: Decisions | None = None) -> Space:
        factored = self._problem.factorings.on(mesh)
        cost_model = self._problem.cost_model(mesh, count)
        required = required_strategies(factored, self._pins, cost_model)
        return Space(factored, cost_model, count, required, fixed)

    @property
    def can_afford_three_axes(self) -> bool:
        """A third axis makes a model about nine times as large."""
        needed = 9 * self._largest * constants.EFFORT_PER_CHOICE
        return needed <= constants.EFFORT * self._effort.scale / 2

    @property
    def _effort_left(self) -> float:
        return self._effort.left(self.best)

    def _run(self, by_mesh: Sequence[Spaces]) -> None:
        if by_mesh:
            self._best_first(by_mesh)
        if not self.best.fits:
            self._progress("Looking for the plan that needs least memory")
            for spaces in by_mesh:
                self._offer_smallest(spaces)

    def _enqueue(self, bound: float, work: Work) -> None:
        heapq.heappush(self._waiting, (bound, next(self._order), work))

    def _work_off(self) -> None:
        """Always work on the space whose bound is least, until none can win."""
        waiting = self._waiting
        while waiting and waiting[0][0] < self.best.cutoff and self._effort_left > 0:
            least, _, work = heapq.heappop(waiting)
            if (bound := next(work, None)) is None:
                self.bound = min(self.bound, least)
            else:
                self._enqueue(max(least, bound), work)
        if waiting:
            self.exhausted |= waiting[0][0] < self.best.cutoff
            self.bound = min(self.bound, waiting[0][0] or self._evenly_shared_s)
        waiting.clear()

    def _best_first(self, by_mesh: Sequence[Spaces]) -> None:
        def work_on(spaces: Spaces) -> Work:
            space, later = spaces[0](), spaces[1:]
            mesh, count = list(space.cost_model.mesh), space.micro_batches
            self._progress(f"Searching: mesh {mesh}, {count} micro-batches")
            if not self._can_afford(_least_choices(space)):
                yield self._evenly_shared_s
                return
            strategies = sum(map(len, space.strategies.values()))
            self._effort.spent += constants.EFFORT_PER_STRATEGY * strategies
            if (issuing := least_issue_s(space)) >= self.best.cutoff:
                yield issuing
                return
            if not _may_fit(space):
                yield from work_on(later) if later else [math.inf]
                return
            room = space.cost_model.memory_limit - space.cost_model.config.cluster.shared_bytes
            bounds = Bounds(space, self.best.to_beat, room)
            self._effort.spent += bounds.effort
            if later:
                self._enqueue(bounds.seconds, work_on(later))
            if space.offloads:
                self._enqueue(bounds.seconds * space.handicap, self._examine(bounds, space))
            yield bounds.seconds
            yield from self._examine(bounds, space.without_offload())

        first, *others = map(work_on, by_mesh)
        for each in others:
            self._enqueue(0, each)
        # The first mesh is the simplest. Its plan comes quickly, and narrows the others.
        head_start = 3 if self._effort_left > 0 else 0
        least = max(itertools.islice(first, head_start), default=0)
        self._enqueue(least, first)
        self._work_off()

    @cached_property
    def _evenly_shared_s(self) -> float:
        """A bound for meshes that were never looked at."""
        return evenly_shared_s(self._problem)

    def _examine(self, bounds: Bounds, space: Space) -> Work:
        """`space` is that of `bounds`, with or without offload."""
        handicap = space.handicap
        if bounds.seconds * handicap >= self.best.cutoff:
            return
        if space.offloads_state != bounds.space.offloads_state and not _may_fit(space):
            yield math.inf
            return
        bounds = bounds.with_activations(space, self.best.to_beat / handicap)
        least = bounds.seconds * handicap
        self.nested_bound = min(self.nested_bound, least)
        yield least
        # Looking near the bound first gives a smaller model, and usually the answer.
        for slack in self._slacks(space):
            if least >= self.best.cutoff:
                return
            reach = min(least * slack, self.best.to_beat)
            pruned = bounds.prune(reach / handicap)
            self._largest = max(self._largest, pruned.size)
            if not self._can_afford(pruned.size):
                return
            if model := self._model(bounds, pruned):
                solving = Solving(self._problem, model, self._effort, self.best, reach)
                for bound in solving.bounds():
                    self.exhausted |= solving.was_cut_short
                    yield min(bound, reach)
            else:
                yield reach
            if reach >= self.best.to_beat:
                return

    def _slacks(self, space: Space) -> Iterator[float]:
        """Among very many groups, no one choice moves the step much, so few are ruled out."""
        if len(space.options) > constants.MANY_GROUPS * max(self._effort.scale, 1):
            yield 1 + constants.GROUPS_WASTED / len(space.options)
            if self.best.fits:
                self.exhausted = True
                return
        yield from constants.SLACKS

    def _can_afford(self, choices: int) -> bool:
        """Whether a model of this size may be built. Any may, until some plan fits."""
        is_too_large = self.best.fits and choices * constants.EFFORT_PER_CHOICE > self._effort_left
        self.exhausted |= is_too_large
        return not is_too_large

    def _model(self, bounds: Bounds, pruned: Pruned) -> Model | None:
        if not all(pruned.options):
            return None
        return Model(bounds.space, pruned, bounds.seconds, self._problem.host_limit)

    def _offer_smallest(self, spaces: Spaces) -> None:
        """Tries the most micro-batches with which the outer axis still has samples to share."""
        built = [spaces[0]()]
        for build in spaces[1:]:
            space = build()
            if len(space.cost_model.mesh) > 1 and not _fills_outer_axis(space):
                break
            built.append(space)
        filled = list(filter(_fills_outer_axis, built))
        for space in dict.fromkeys([*filled[-1:], built[-1]]):
            bounds = Bounds(space, math.inf)
            for slack in constants.SLACKS_FOR_LEAST_MEMORY:
                if not (model := self._model(bounds, bounds.prune(bounds.seconds * slack))):
                    continue
                corrector = Corrector(self._problem, model, self._effort, self.best)
                ilp = corrector.ilp(None)
                outcome = corrector.rounded(ilp, relax(ilp))
                # The model misses what a needless reshard allocates for a moment.
                if outcome and corrector.offer(outcome).peak <= outcome.peak * constants.CLEAR_LEAD:
                    break


def _may_fit(space: Space) -> bool:
    return least_memory(space) <= space.cost_model.memory_limit


def _fills_outer_axis(space: Space) -> bool:
    return space.cost_model.sizes[BATCH] >= space.cost_model.mesh[0]


def _least_choices(space: Space) -> int:
    """About as many as remain of a space's pairs of options, once the hopeless are ruled out."""
    flows = (flow for block in space.block_types for flow in block.flows)
    ends = [(flow.source.group, use.needs.group) for flow in flows for use in flow.uses]
    pairs = sum(space.options[a] * space.options[b] for a, b in ends if a != b)
    return pairs // constants.PAIRS_PER_SURVIVOR
