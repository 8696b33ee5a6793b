"""`--random`: an arbitrary valid plan that obeys the config, whatever it costs."""

import random
from dataclasses import replace
from itertools import pairwise

from shardplan.errors import InputError
from shardplan.program.decisions import Decisions, Fate
from shardplan.program.draw import draw_decisions
from shardplan.program.outline import training_outline
from shardplan.solve.choice import loss_settings
from shardplan.solve.cuts import UncuttableError, cut_points
from shardplan.solve.pins import ImpossiblePinError, Pins, required_strategies
from shardplan.solve.policies import policy_fates
from shardplan.solve.search import meshes
from shardplan.solve.setting import Priced, Setting
from shardplan.solve.space import data_axis_options
from shardplan.solve.staged_recipes import stage_counts, stagings
from shardplan.spmd.layout import Mesh

Shape = tuple[Mesh, int, int, int]
"""A mesh, and the numbers of micro-batches, pipeline stages and legs."""


def draw(setting: Setting, pins: Pins, seed: int) -> Priced:
    config, chance = setting.config, random.Random(seed)
    if config.recipe:
        raise InputError(
            "--random draws its own layouts, so it cannot follow a [recipe]. Drop one."
        )
    setting, chunked = loss_settings(setting)
    setting = chunked if chunked and chance.random() < 0.3 else setting
    shapes = _shapes(setting, chance)
    for mesh, count, ranks, legs in shapes:
        factored, pricer = setting.factorings.on(mesh), setting.pricer(mesh, count)
        try:
            required = required_strategies(factored, pins, pricer)
            break
        except ImpossiblePinError:
            if (mesh, count, ranks, legs) == shapes[-1]:
                raise
    policy = config.search.recompute
    fates: list[Fate] = ["keep"]
    fates += ["recompute"] if policy == "auto" else []
    fates += ["offload"] if config.search.offload else []
    data_axes = chance.choice(data_axis_options(pricer))
    drawn = draw_decisions(
        factored, mesh, data_axes, count, pricer.sizes, chance, fates=fates, required=required
    )
    blocks = policy_fates(drawn, pricer, policy) if policy != "auto" else []
    forced = {place: fate for block in blocks for place, fate in block.items()}
    drawn = replace(drawn, fates={**drawn.fates, **forced})
    if ranks > 1:
        outlines, points = training_outline(factored), cut_points(factored, legs)
        cuts = sorted(outlines[k].number for k in chance.sample(points, legs - 1))
        drawn = replace(drawn, pipeline_stages=ranks, cuts=tuple(cuts))
    if policy == "auto" and chance.random() < 0.5:
        drawn = _with_checkpoints(drawn, chance)
    if config.search.offload_optimizer:
        names = frozenset(name for name in drawn.parameters if chance.random() < 0.5)
        drawn = replace(drawn, offloaded_state=names)
    return setting.price(drawn)


def _shapes(setting: Setting, chance: random.Random) -> list[Shape]:
    counts, shapes = stage_counts(setting), list[Shape]()
    for mesh in meshes(setting.config) if 1 in counts else ():
        shapes.append((mesh, chance.choice(setting.micro_batch_counts(mesh)[:3]), 1, 1))
    try:
        staged = stagings(setting, [count for count in counts if count > 1])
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
