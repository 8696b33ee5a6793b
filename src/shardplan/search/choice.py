"""Runs each search that a config allows, and keeps the best plan of all."""

import math

from shardplan.cost.segment import segment_cost
from shardplan.errors import InputError
from shardplan.program.chunking import useful_chunks
from shardplan.search.baselines import Tuned, baselines, best_of
from shardplan.search.bounds import Bounds
from shardplan.search.cuts import UncuttableError
from shardplan.search.families import configured, recipes_on
from shardplan.search.nesting import nested
from shardplan.search.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.search.problem import Evaluated, Problem
from shardplan.search.recipes import recipe_decisions
from shardplan.search.search import TOLERANCE, Progress, Search, meshes, refinements
from shardplan.search.space import Space
from shardplan.search.staged_recipes import Staging, stage_counts, stagings, tuned_stagings
from shardplan.search.staged_search import solve_stages
from shardplan.sharding.layout import group_size

_WORTH_A_SEARCH = 0.02
"""The share of a step that must go to waiting or recomputing before more is tried against it."""
_LARGE_LOSS = 0.05
"""The share of memory that the loss must take before chunking it is tried."""
_RECIPES_NESTED = 2
_STAGINGS_SOLVED = 2
_STAGINGS_KEPT = 3
_NEAR_ENOUGH = 1.25
"""A pipelined recipe that is slower than the best plan by more than this is not refined."""


class Choice:
    def __init__(self, problem: Problem, pins: Pins, progress: Progress) -> None:
        self._plain, self._pins, self._progress = problem, pins, progress
        self.best: Evaluated | None = None
        self.bound = math.inf
        self.exhausted = False
        """Whether the effort limit cut some search short."""
        self.notes: list[str] = []
        self.tuned: dict[str, Tuned] = {}
        """The baselines."""
        self._stagings_that_fit: list[Staging] = []
        """The best with a plain loss, which are the ones to try with a chunked loss."""

    def offer(self, priced: Evaluated | None) -> None:
        if priced and (self.best is None or priced.sort_key < self.best.sort_key):
            self.best = priced

    def compare_with_recipes(self) -> None:
        self._progress("Pricing hand recipes")
        self.tuned = baselines(self._plain)

    def search(self) -> None:
        plain, counts = self._plain, stage_counts(self._plain)
        first, optional = loss_settings(plain)
        for problem in (first, optional):
            if problem is None or (problem is optional and not self._lacks_memory()):
                continue
            if 1 in counts:
                self._unstaged(problem)
            try:
                self._staged(problem, [count for count in counts if count > 1])
            except UncuttableError as refusal:
                if 1 not in counts:
                    raise
                self.notes = [f"Pipelines were not searched. {refusal}"]

    def _lacks_memory(self) -> bool:
        if self.best is None or not self.best.fits:
            return True
        limit = self._plain.config.cluster.memory_limit
        is_full = (
            self.best.peak > 0.75 * limit
            and _loss_bytes(self._plain, self.best) > _LARGE_LOSS * limit
        )
        return is_full and _share(self.best, "compute_s") < 1 - _WORTH_A_SEARCH

    def _unstaged(self, problem: Problem) -> None:
        config, search = problem.config, Search(problem, self._pins, self._progress)
        seeds = self._seeds(problem)
        if self.best and self.best.fits:
            search.offer(self.best)
        if config.recipe:
            _search_recipe(problem, search)
        else:
            for seed in seeds:
                search.offer(seed)
            search.over_meshes(meshes(config))
            best, node = search.best, config.cluster.devices_per_node
            is_free = not config.search.mesh and not self._pins and search.can_afford_three_axes
            if best and is_free and not best.decisions.cuts and _waits_for_network(best):
                search.over_meshes(refinements(best.decisions.mesh, node))
        self.bound = min(self.bound, search.bound)
        self.exhausted |= search.exhausted
        if search.best and search.best is not self.best:
            self.offer(search.best)
            self._nest(problem, search.best)
            # A flat plan may have bought its memory with slow layouts, which nesting can spare.
            rivals = sorted(filter(self._lacks_only_activations, seeds), key=lambda s: s.seconds)
            for seed in rivals[:_RECIPES_NESTED]:
                if self.best and self.best.fits and _least_nested(seed) < self.best.seconds:
                    self._nest(problem, seed)

    def _seeds(self, problem: Problem) -> list[Evaluated]:
        """The hand recipes that obey the config."""
        search = problem.config.search
        if problem.config.recipe or self._pins:
            return []
        is_forced = problem is not self._plain and search.loss_chunks not in (None, "auto")
        tuned = [] if is_forced else [each.priced for each in self.tuned.values()]
        seeds = [each for each in tuned if not each.decisions.cuts]
        if not search.mesh:
            return seeds
        mesh = tuple(search.mesh)
        best = best_of(problem, recipes_on(mesh))
        return [*([best.priced] if best else []), *(s for s in seeds if s.decisions.mesh == mesh)]

    def _lacks_only_activations(self, priced: Evaluated) -> bool:
        rest = priced.peak - priced.simulation.peak.memory["activations"]
        return not priced.fits and rest < priced.limit

    def _nest(self, problem: Problem, flat: Evaluated) -> None:
        pays = _share(flat, "recompute_s") + _share(flat, "host_wait_s") > _WORTH_A_SEARCH
        if problem.config.search.recompute != "auto" or (flat.fits and not pays):
            return
        self._progress("Nesting checkpoints")
        found = nested(problem, flat)
        if flat.fits and found.seconds > flat.seconds * (1 - TOLERANCE):
            return
        self.offer(found)
        if found.fits and found.seconds < self.bound:
            # The flat search's bound does not hold for nested plans. One without memory does.
            decisions = flat.decisions
            cost_model = problem.cost_model(decisions.mesh, decisions.micro_batches)
            required = required_strategies(decisions.factored, self._pins, cost_model)
            space = Space(decisions.factored, cost_model, decisions.micro_batches, required)
            self.bound = Bounds(space, math.inf).seconds

    def _staged(self, problem: Problem, counts: list[int]) -> None:
        if not counts:
            return
        self._progress("Searching pipelines")
        ranked = tuned_stagings(problem, self._stagings_that_fit or stagings(problem, counts))
        self._stagings_that_fit = [s for s, tuned in ranked[:_STAGINGS_KEPT] if tuned.priced.fits]
        if problem is self._plain:
            self.tuned["Pipeline"] = ranked[0][1]
        if not self._pins:
            self.offer(ranked[0][1].priced)
        distinct = {(s.roles.mesh, *s[1:]): (s, tuned) for s, tuned in reversed(ranked)}
        ordered = sorted(distinct.values(), key=lambda pair: pair[1].priced.sort_key)
        refusal, solved, is_first = None, 0, problem is self._plain
        for staging, (recipe, *_) in ordered:
            best = self.best
            is_far = (
                best and best.fits and recipe.fits and recipe.seconds > best.seconds * _NEAR_ENOUGH
            )
            if solved == (_STAGINGS_SOLVED if is_first else 1) or is_far:
                break
            try:
                found, bound = solve_stages(problem, self._pins, staging, recipe.decisions)
            except ImpossiblePinError as error:
                refusal = error
                continue
            self.offer(found)
            self.bound, solved = min(self.bound, bound), solved + 1
        if refusal and self.best is None:
            raise refusal


def loss_settings(problem: Problem) -> tuple[Problem, Problem | None]:
    """The setting to search, and one with a chunked loss to try if memory is short."""
    config, asked = problem.config, problem.config.search.loss_chunks
    if asked == 1 or (asked is None and (config.recipe or config.search.recompute == "none")):
        return problem, None
    if not isinstance(asked, int):
        chunks = useful_chunks(problem.graph)
        return problem, problem.with_chunks(chunks) if chunks > 1 else None
    if (chunked := problem.with_chunks(asked)) is None:
        raise InputError(
            f"search.loss_chunks = {asked}: the loss is not a plain cross-entropy of a linear "
            "head's logits, or something else reads them too, such as label smoothing. Remove it."
        )
    return chunked, None


def _loss_bytes(problem: Problem, priced: Evaluated) -> int:
    """What the last segment would allocate in forward, were the step one micro-batch."""
    decisions = priced.decisions
    cost_model = problem.cost_model(decisions.mesh, decisions.micro_batches)
    last = segment_cost(priced.simulation.program.segments[-1].body, cost_model)
    return last.forward_peak * decisions.micro_batches


def _share(priced: Evaluated, part: str) -> float:
    spans = priced.simulation.spans
    return float(sum(getattr(span, part) * span.repeats for span in spans)) / priced.seconds


def _least_nested(priced: Evaluated) -> float:
    """Roughly: nesting runs the forward pass once more, which is a third of the computation."""
    return priced.seconds * (1 - _share(priced, "recompute_s") + _share(priced, "compute_s") / 3)


def _waits_for_network(priced: Evaluated) -> bool:
    busy = _share(priced, "compute_s") + _share(priced, "recompute_s")
    return priced.fits and busy < 1 - _WORTH_A_SEARCH


def _search_recipe(problem: Problem, search: Search) -> None:
    roles = configured(problem)
    rows = problem.config.batch.global_size // group_size(roles.mesh, roles.data_axes)
    factored = problem.factorings.on(roles.mesh)
    layouts = [
        recipe_decisions(factored, roles, count, problem.cost_model(roles.mesh, count))
        for count in problem.micro_batch_counts(roles.mesh)
        if rows % count == 0
    ]
    if roles.tensor_axis is not None and not any(
        p.layout.axes for p in layouts[0].parameters.values()
    ):
        raise InputError(
            f"recipe.tp = {roles.mesh[-1]} splits no weight of this model: none has a dim that "
            "its op can share among that many ranks. Use a smaller tp."
        )
    if tuned := best_of(problem, [roles]):
        search.offer(tuned.priced)
    search.over_schedules(layouts)
