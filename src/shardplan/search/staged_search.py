"""Solves layouts, storage and fates for a pipeline, anew wherever its stages have more room."""

import math
from dataclasses import replace

from shardplan.program.decisions import Decisions
from shardplan.program.lower import lower
from shardplan.search.bounds import Bounds
from shardplan.search.cuts import balanced
from shardplan.search.model import Model, Stages
from shardplan.search.pins import Pins, required_strategies
from shardplan.search.portions import portions_of
from shardplan.search.problem import Evaluated, Problem
from shardplan.search.solvers import relax, round_off
from shardplan.search.space import Space
from shardplan.search.staged_recipes import Staging, uncut

_GROUPS = 4
"""Neighbouring stages share a solve, so that there are at most this many."""
_CORRECTIONS = 3
_MARGIN = 0.003
_SLACKS = (1.08, 2)


def solve_stages(
    problem: Problem, pins: Pins, staging: Staging, cut: Decisions
) -> tuple[Evaluated | None, float]:
    """The best plan found with the cuts of `cut`, and a bound for this mesh and schedule."""
    factored, count, ranks = cut.factored, cut.micro_batches, staging.ranks
    cost_model = problem.cost_model(cut.mesh, count)
    fixed = uncut(problem, staging) if problem.config.recipe else None
    space = Space(
        factored, cost_model, count, required_strategies(factored, pins, cost_model), fixed
    )
    bounds, best = Bounds(space, math.inf), None
    for slack in _SLACKS:
        pruned = bounds.prune(bounds.seconds * slack)
        if all(pruned.options):
            model = Model(space, pruned, bounds.seconds, problem.host_limit * ranks)
            best = _stage_by_stage(problem, model, cut)
        if best and best.fits:
            # Recomputation has changed what each segment takes.
            moved = balanced(best.decisions, cost_model, ranks, staging.legs)
            if moved.cuts != cut.cuts:
                best = min(best, problem.price(moved), key=lambda priced: priced.sort_key)
        if best:
            break
    return best, bounds.seconds / ranks * staging.bubble


def _stage_by_stage(problem: Problem, model: Model, cut: Decisions) -> Evaluated | None:
    ranks = cut.pipeline_stages
    width = -(-ranks // _GROUPS)
    best: Evaluated | None = None
    for first in range(0, ranks, width):
        group = range(first, min(first + width, ranks))
        if best and best.fits and not _pays_for_memory(best, first):
            break
        if found := _solve_group(problem, model, cut, group, best):
            fitted = [_fits(each, group) for each in (best, found) if each]
            if best is None or fitted == [False, True] or found.sort_key < best.sort_key:
                best = found
        elif best is None:
            break
    return best


def _solve_group(
    problem: Problem, model: Model, cut: Decisions, group: range, earlier: Evaluated | None
) -> Evaluated | None:
    """Stages from this group on take its solution."""
    portions = portions_of(lower(cut))
    allowed = problem.cost_model(cut.mesh, cut.micro_batches).memory_limit
    stages = Stages(portions, [portions[rank] for rank in sorted({group[0], group[-1]})])
    limit, found = float(allowed - _held_sends(problem, cut, group)), None
    for attempt in range(1, _CORRECTIONS + 1):
        ilp = model.ilp(limit, stages)
        if (solution := round_off(ilp, relax(ilp)).values) is None:
            break
        outcome = model.outcome(solution, stages)
        decisions = replace(outcome.decisions, pipeline_stages=cut.pipeline_stages, cuts=cut.cuts)
        found = problem.price(
            _spliced(earlier.decisions, decisions, group[0]) if earlier else decisions
        )
        if (excess := _peak(found, group) - found.limit) <= 0:
            break
        limit = min(limit, outcome.peak) - attempt * (excess + _MARGIN * allowed)
    return found


def _held_sends(problem: Problem, cut: Decisions, group: range) -> int:
    """What an interleaved schedule holds until the step ends, of which the model knows nothing."""
    if len(cut.cuts) < cut.pipeline_stages:
        return 0
    replays = problem.price(cut).simulation.stages
    sent = (
        (t.nbytes * n for t, n in replays[rank].transfers.items() if t.kind == "send")
        for rank in group
    )
    return max(map(sum, sent))


def _peak(priced: Evaluated, group: range) -> int:
    return max(priced.simulation.stages[rank].peak.peak for rank in group)


def _fits(priced: Evaluated, group: range) -> bool:
    return _peak(priced, group) <= priced.limit


def _pays_for_memory(priced: Evaluated, first: int) -> bool:
    decisions, program = priced.decisions, priced.simulation.program
    stages = [program.segments[k] for leg in program.virtual_stages_on(first) for k in leg.segments]
    stored = (decisions.parameters[name] for stage in stages for name in stage.parameters)
    return bool(decisions.policies or decisions.offloaded_state) or any(
        each.residency == "per_use" for each in stored
    )


def _spliced(early: Decisions, late: Decisions, first: int) -> Decisions:
    """`late` on the stages from `first` on, and `early` before."""
    program = lower(early)
    legs = [
        leg
        for rank in range(first, early.pipeline_stages)
        for leg in program.virtual_stages_on(rank)
    ]
    nodes = {i for leg in legs for k in leg.segments for i in program.segments[k].nodes}
    names = {name for name, homes in program.parameter_stages.items() if homes[0] >= first}
    pairs = enumerate(zip(early.strategies, late.strategies, strict=True))
    fates = {place: fate for place, fate in early.policies.items() if place[0] not in nodes}
    return replace(
        early,
        strategies=[pair[index in nodes] for index, pair in pairs],
        parameters={n: (late if n in names else early).parameters[n] for n in early.parameters},
        policies=fates
        | {place: fate for place, fate in late.policies.items() if place[0] in nodes},
        offloaded_state=(early.offloaded_state - names) | (late.offloaded_state & names),
    )
