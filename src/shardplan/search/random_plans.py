"""`--random`: an arbitrary valid plan that obeys the config, whatever it costs."""

import random
from dataclasses import replace
from itertools import pairwise

from shardplan.errors import InputError
from shardplan.program.decisions import ActivationPolicy, Decisions
from shardplan.program.random_decisions import random_decisions
from shardplan.program.wiring import training_wiring
from shardplan.search.choice import loss_settings
from shardplan.search.cuts import UncuttableError, cut_points
from shardplan.search.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.search.policies import policy_fates
from shardplan.search.problem import Evaluated, Problem
from shardplan.search.search import meshes
from shardplan.search.space import data_axis_options
from shardplan.search.staged_recipes import stage_counts, stagings
from shardplan.sharding.layout import Mesh

Shape = tuple[Mesh, int, int, int]
"""A mesh, and the numbers of micro-batches, pipeline stages and legs."""


def draw(problem: Problem, pins: Pins, seed: int) -> Evaluated:
    config, chance = problem.config, random.Random(seed)
    if config.recipe:
        raise InputError(
            "--random draws its own layouts, so it cannot follow a [recipe]. Drop one."
        )
    problem, chunked = loss_settings(problem)
    problem = chunked if chunked and chance.random() < 0.3 else problem
    shapes = _shapes(problem, chance)
    for mesh, count, ranks, legs in shapes:
        factored, cost_model = problem.factorings.on(mesh), problem.cost_model(mesh, count)
        try:
            required = required_strategies(factored, pins, cost_model)
            break
        except ImpossiblePinError:
            if (mesh, count, ranks, legs) == shapes[-1]:
                raise
    policy = config.search.recompute
    fates: list[ActivationPolicy] = ["keep"]
    fates += ["recompute"] if policy == "auto" else []
    fates += ["offload"] if config.search.offload else []
    data_axes = chance.choice(data_axis_options(cost_model))
    drawn = random_decisions(
        factored,
        mesh,
        data_axes,
        count,
        cost_model.sizes,
        chance,
        policies=fates,
        required=required,
    )
    blocks = policy_fates(drawn, cost_model, policy) if policy != "auto" else []
    forced = {place: fate for block in blocks for place, fate in block.items()}
    drawn = replace(drawn, policies={**drawn.policies, **forced})
    if ranks > 1:
        wirings, points = training_wiring(factored), cut_points(factored, legs)
        cuts = sorted(wirings[k].number for k in chance.sample(points, legs - 1))
        drawn = replace(drawn, pipeline_stages=ranks, cuts=tuple(cuts))
    if policy == "auto" and chance.random() < 0.5:
        drawn = _with_checkpoints(drawn, chance)
    if config.search.offload_optimizer:
        names = frozenset(name for name in drawn.parameters if chance.random() < 0.5)
        drawn = replace(drawn, offloaded_state=names)
    return problem.price(drawn)


def _shapes(problem: Problem, chance: random.Random) -> list[Shape]:
    counts, shapes = stage_counts(problem), list[Shape]()
    for mesh in meshes(problem.config) if 1 in counts else ():
        shapes.append((mesh, chance.choice(problem.micro_batch_counts(mesh)[:3]), 1, 1))
    try:
        staged = stagings(problem, [count for count in counts if count > 1])
        shapes += dict.fromkeys((each.roles.mesh, *each[1:]) for each in staged)
    except UncuttableError:
        if not shapes:
            raise
    chance.shuffle(shapes)
    return shapes


def _with_checkpoints(drawn: Decisions, chance: random.Random) -> Decisions:
    ends = [0, *drawn.cuts, len(drawn.factored.segments) - 1]
    waiting, runs = list(pairwise(ends)), set()
    while waiting:
        start, stop = waiting.pop()
        if start < stop and chance.random() < 0.6:
            runs.add((start, stop))
        if stop - start > 1:
            middle = chance.randrange(start + 1, stop)
            waiting += [part for part in ((start, middle), (middle, stop)) if chance.random() < 0.7]
    return replace(drawn, checkpoints=tuple(sorted(runs)))
