"""Branch and bound over spaces: each is a mesh and a micro-batch count, and takes one solve."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from shardplan.ir.sizes import BATCH
from shardplan.program.decisions import Decisions
from shardplan.search import constants
from shardplan.search.bounds.memory import least_memory
from shardplan.search.bounds.step_time import Bounds, Pruned
from shardplan.search.correction import Corrector, Effort, StageGroup
from shardplan.search.cuts import balanced
from shardplan.search.ilp.model import Model
from shardplan.search.ilp.solvers import MOST_VARIABLES, relax, solve_exactly
from shardplan.search.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.search.problem import Best, Evaluated, Problem, Progress
from shardplan.search.space import Space
from shardplan.sharding.layout import Mesh

Spaces = Sequence[Callable[[], Space]]
"""One mesh's, by rising micro-batch count. Each is built only when its turn comes."""


def evenly_shared_s(problem: Problem) -> float:
    """The time of a step in which every op is shared out perfectly, and nothing else is done."""
    factored, cost_model = problem.factorings.on((1,)), problem.cost_model((1,), 1)
    whole = [factored.signatures[i].strategy({}) for i in sorted(factored.training_nodes)]
    seconds = sum(cost_model.op(strategy).seconds for strategy in whole)
    return seconds / problem.config.cluster.devices


class Search:
    def __init__(self, problem: Problem, pins: Pins, progress: Progress) -> None:
        self._problem, self._pins, self._progress = problem, pins, progress
        self._effort = Effort(problem.config.search.effort)
        self.best = Best()
        self.bound = math.inf
        """No plan that was not ruled out is faster than this."""
        self.exhausted = False
        self._largest = 0
        """The most choices that any space's model had."""

    def over_meshes(self, meshes: Sequence[Mesh]) -> None:
        by_mesh, refusals = [], []
        for mesh in meshes:
            counts, factored = (
                self._problem.micro_batch_counts(mesh),
                self._problem.factorings.on(mesh),
            )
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

    def over_stages(self, cut: Decisions) -> None:
        """Search the space of a pipelined recipe. Its later stages hold fewer micro-batches, so
        they are solved anew with the room that they have."""
        is_fixed = self._problem.config.recipe is not None
        space = self.space(cut.mesh, cut.micro_batches, cut if is_fixed else None)
        bounds, pipeline, found = Bounds(space, math.inf), cut.pipeline, None
        bubble = pipeline.bubble_factor(cut.micro_batches)
        self.bound = min(self.bound, bounds.seconds / pipeline.stages * bubble)
        for slack in constants.SLACKS_FOR_PIPELINES:
            model = self._model(bounds, bounds.prune(bounds.seconds * slack), pipeline.stages)
            if model and (found := self._group_by_group(model, cut)):
                break
        self.best.offer(found)
        if found and found.fits:
            # Recomputation has changed what each segment takes.
            moved = balanced(found.decisions, space.cost_model, pipeline)
            if moved.cuts != cut.cuts:
                self.best.offer(self._problem.evaluate(moved))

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

    def _best_first(self, by_mesh: Sequence[Spaces]) -> None:
        """Always work on the space whose bound is least, until none can win. The work on a space
        is a generator, which yields ever better bounds at ever more cost."""
        waiting: list[tuple[float, int, Iterator[float]]] = []
        order = itertools.count()

        def work_on(spaces: Spaces) -> Iterator[float]:
            space, later = spaces[0](), spaces[1:]
            mesh, count = list(space.cost_model.mesh), space.micro_batches
            self._progress(f"Searching: mesh {mesh}, {count} micro-batches")
            if not self._can_afford(_least_choices(space)):
                yield self._evenly_shared_s
                return
            strategies = sum(map(len, space.strategies.values()))
            self._effort.spent += constants.EFFORT_PER_STRATEGY * strategies
            if least_memory(space) > space.cost_model.memory_limit:
                yield from work_on(later) if later else [math.inf]
                return
            room = space.cost_model.memory_limit - space.cost_model.config.cluster.shared_bytes
            bounds = Bounds(space, self.best.to_beat, room)
            self._effort.spent += bounds.effort
            if later:
                heapq.heappush(waiting, (bounds.seconds, next(order), work_on(later)))
            yield bounds.seconds
            yield from self._examine(bounds)

        first, *others = map(work_on, by_mesh)
        waiting += [(0, next(order), each) for each in others]
        # The first mesh is the simplest. Its plan comes quickly, and narrows the others.
        head_start = 2 if self._effort_left > 0 else 0
        least = max(itertools.islice(first, head_start), default=0)
        heapq.heappush(waiting, (least, next(order), first))
        while waiting and waiting[0][0] < self.best.cutoff and self._effort_left > 0:
            least, _, work = heapq.heappop(waiting)
            if (bound := next(work, None)) is None:
                self.bound = min(self.bound, least)
            else:
                heapq.heappush(waiting, (max(least, bound), next(order), work))
        if waiting:
            self.exhausted |= waiting[0][0] < self.best.cutoff
            self.bound = min(self.bound, waiting[0][0] or self._evenly_shared_s)

    @cached_property
    def _evenly_shared_s(self) -> float:
        """A bound for meshes that were never looked at."""
        return evenly_shared_s(self._problem)

    def _examine(self, bounds: Bounds) -> Iterator[float]:
        if bounds.seconds >= self.best.cutoff:
            return
        # Looking near the bound first gives a smaller model, and usually the answer.
        for slack in self._slacks(bounds.space):
            reach = min(bounds.seconds * slack, self.best.to_beat)
            pruned = bounds.prune(reach)
            self._largest = max(self._largest, pruned.size)
            if not self._can_afford(pruned.size):
                return
            if model := self._model(bounds, pruned):
                for bound in self._solve(model, reach):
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

    def _model(self, bounds: Bounds, pruned: Pruned, stages: int = 1) -> Model | None:
        if not all(pruned.options):
            return None
        return Model(bounds.space, pruned, bounds.seconds, self._problem.host_limit * stages)

    def _solve(self, model: Model, reach: float) -> Iterator[float]:
        """First the linear relaxation, then its rounding, and last CP-SAT on what remains."""
        best, effort = self.best, self._effort
        corrector = Corrector(self._problem, model, effort, best)
        ilp = corrector.ilp(corrector.limit)
        relaxed = effort.pay_for(relax(ilp))
        # A plan that is likely to win is made at once, since it narrows all that follows.
        if relaxed.bound * constants.CLEAR_LEAD > min(reach, best.cutoff):
            yield relaxed.bound
        if rounded := corrector.rounded(ilp, relaxed):
            corrector.fit(rounded, relaxed)
        yield relaxed.bound
        cutoff = min(reach, best.cutoff)
        if rounded:
            cutoff = min(cutoff, rounded.seconds * (1 - constants.TOLERANCE))
        if relaxed.bound >= cutoff:
            return
        narrowed = ilp.without(relaxed.ruled_out(cutoff))
        if len(narrowed.numbers) > MOST_VARIABLES * max(effort.scale, 1):
            self.exhausted = True
            return
        allowed = min(self._effort_left, constants.EFFORT_PER_PROOF * max(effort.scale, 1))
        exact = effort.pay_for(solve_exactly(narrowed, allowed, cutoff))
        if exact.values:
            corrector.fit(corrector.outcome(exact.values), relaxed, exact)
        self.exhausted |= exact.effort >= allowed
        yield min(exact.bound, cutoff)

    def _group_by_group(self, model: Model, cut: Decisions) -> Evaluated | None:
        stages, best = range(cut.pipeline_stages), None
        width = math.ceil(len(stages) / constants.STAGE_GROUPS)
        for first in stages[::width]:
            if best and best.fits and not _pays_for_memory(best, first):
                break
            group = StageGroup(stages[first : first + width], cut, best.decisions if best else None)
            for_group = Best()
            if best:
                for_group.offer(best.on_stages(group.stages))
            corrector = Corrector(self._problem, model, self._effort, for_group, group)
            ilp = corrector.ilp(corrector.limit)
            relaxed = self._effort.pay_for(relax(ilp))
            if rounded := corrector.rounded(ilp, relaxed):
                corrector.fit(rounded, relaxed)
            if for_group.plan is None:
                break
            found = for_group.plan.on_stages(stages)
            if best is None or not best.fits or found.fits:
                best = found
        return best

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


def _fills_outer_axis(space: Space) -> bool:
    return space.cost_model.sizes[BATCH] >= space.cost_model.mesh[0]


def _least_choices(space: Space) -> int:
    """About as many as remain of a space's pairs of options, once the hopeless are ruled out."""
    flows = (flow for block in space.block_types for flow in block.flows)
    ends = [(flow.source.group, use.needs.group) for flow in flows for use in flow.uses]
    pairs = sum(space.options[a] * space.options[b] for a, b in ends if a != b)
    return pairs // constants.PAIRS_PER_SURVIVOR


def _pays_for_memory(evaluated: Evaluated, stage: int) -> bool:
    """Whether a pipeline stage spends time to save memory."""
    decisions, program = evaluated.decisions, evaluated.simulation.program
    if decisions.policies or decisions.offloaded_state:
        return True
    names = (name for k in program.segments_on(stage) for name in program.segments[k].parameters)
    return any(decisions.parameters[name].residency == "per_use" for name in names)
