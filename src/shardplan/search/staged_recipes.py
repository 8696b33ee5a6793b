"""Hand recipes with pipeline stages. A rough estimate picks the few that are worth simulating."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardplan.cost.buckets import bucket_costs
from shardplan.cost.segment import segment_cost
from shardplan.errors import InputError
from shardplan.program.decisions import Decisions
from shardplan.program.lower import lower
from shardplan.program.pipeline import suits, warm_up
from shardplan.search.baselines import Tuned
from shardplan.search.cuts import UncuttableError, balanced, cut_points
from shardplan.search.families import configured, recipes_on
from shardplan.search.policies import block_kinds, policy_fates
from shardplan.search.problem import Evaluated, Problem, divisors
from shardplan.search.recipes import Roles, recipe_decisions
from shardplan.sharding.layout import group_size

_MOST_STAGES = 64
_VIRTUAL_STAGES = (1, 2, 4)
_COUNTS_PER_STAGE = (2, 4, 8, 16, 64, math.inf)
"""Micro-batch counts near these multiples of the stages are tried."""
_SIMULATED = 8


class Staging(NamedTuple):
    roles: Roles
    micro_batches: int
    ranks: int
    legs: int

    @property
    def bubble(self) -> float:
        """The step's time over one stage's work, if the stages are balanced."""
        return 1 + (self.ranks - 1) * self.ranks / self.legs / self.micro_batches


def stage_counts(problem: Problem) -> list[int]:
    """The numbers of pipeline stages that the config allows, 1 among them if it does."""
    config, devices = problem.config, problem.config.cluster.devices
    if config.recipe:
        return [config.recipe.pp]
    if config.search.mesh:
        return [devices // math.prod(config.search.mesh)]
    if config.search.pipeline_stages != "auto":
        return [config.search.pipeline_stages]
    return [count for count in divisors(devices) if count <= _MOST_STAGES]


def stagings(problem: Problem, counts: list[int]) -> list[Staging]:
    """Raises `UncuttableError`, with the reason, where there is none."""
    found, refusal = [], None
    for ranks in reversed(counts):
        try:
            found += _stagings(problem, ranks)
        except UncuttableError as error:
            refusal = error
    if refusal and not found:
        raise refusal
    return found


def _stagings(problem: Problem, ranks: int) -> list[Staging]:
    config, found = problem.config, []
    virtual = [config.recipe.virtual_stages] if config.recipe else _VIRTUAL_STAGES
    for roles in _roles(problem, config.cluster.devices // ranks):
        factored = problem.factorings.on(roles.mesh)
        parts = len(cut_points(factored, ranks * virtual[0])) + 1
        rows = config.batch.global_size / group_size(roles.mesh, roles.data_axes)
        counts = [count for count in problem.micro_batch_counts(roles.mesh) if rows % count == 0]
        for legs in (ranks * each for each in virtual if ranks * each <= parts):
            usable = [count for count in counts if suits(count, ranks, legs)]
            near = (
                max((count for count in usable if count <= most * ranks), default=0)
                for most in _COUNTS_PER_STAGE
            )
            found += [Staging(roles, count, ranks, legs) for count in dict.fromkeys(near) if count]
    if not found:
        amount = "a multiple of" if virtual[0] > 1 else "at least"
        why = "Raise batch.global_size, change batch.micro_batches, or use fewer stages."
        if factored.batching.obstacle is not None and not config.batch.micro_batches:
            where = factored.graph.names[factored.batching.obstacle]
            why = f"The model's samples interact (at {where}), so set batch.micro_batches yourself."
        raise UncuttableError(f"{ranks} pipeline stages need {amount} {ranks} micro-batches. {why}")
    return found


def _roles(problem: Problem, devices: int) -> Iterator[Roles]:
    config = problem.config
    if config.recipe:
        yield configured(problem)
    elif config.search.mesh:
        yield from recipes_on(tuple(config.search.mesh))
    else:
        for tp in (n for n in divisors(devices) if config.cluster.devices_per_node % n == 0):
            for zero_stage in (1, 3) if tp < devices else (1,):
                yield Roles.of_degrees(1, devices // tp, tp, tp > 1, zero_stage)


def tuned_stagings(problem: Problem, options: list[Staging]) -> list[tuple[Staging, Tuned]]:
    """The most promising of `options`, each at its best checkpointing; the best first."""
    screen, found = _Screen(problem), list[tuple[Staging, Tuned]]()
    if len(options) > _SIMULATED:
        options = sorted(options, key=screen.sort_key)[:_SIMULATED]
    for staging in options:
        try:
            fitting = (tuned.priced.seconds for _, tuned in found if tuned.priced.fits)
            found.append((staging, _checkpointed(problem, staging, min(fitting, default=math.inf))))
        except InputError:
            if staging is options[-1] and not found:
                raise
    return sorted(found, key=lambda pair: pair[1].priced.sort_key)


def uncut(problem: Problem, staging: Staging) -> Decisions:
    roles, count = staging.roles, staging.micro_batches
    factored, cost_model = problem.factorings.on(roles.mesh), problem.cost_model(roles.mesh, count)
    return recipe_decisions(factored, roles, count, cost_model)


def _checkpointed(problem: Problem, staging: Staging, to_beat: float) -> Tuned:
    plain, ranks = uncut(problem, staging), staging.ranks
    cost_model = problem.cost_model(plain.mesh, plain.micro_batches)

    def under(policy: str) -> Tuned:
        fates = {
            p: f for block in policy_fates(plain, cost_model, policy) for p, f in block.items()
        }
        decisions = balanced(replace(plain, policies=fates), cost_model, ranks, staging.legs)
        return Tuned(problem.price(decisions), staging.roles, policy)

    if (policy := problem.config.search.recompute) != "auto":
        return under(policy)
    if (none := under("none")).priced.fits or none.priced.seconds > to_beat:
        return none
    if not (full := under("full")).priced.fits:
        return min(none, full, key=lambda tuned: tuned.priced.sort_key)
    program, kinds = full.priced.simulation.program, block_kinds(plain.factored)
    numbers = [k for k, stage in enumerate(program.segments) if stage.kind in kinds]
    blocks = dict(zip(numbers, policy_fates(plain, cost_model, "full"), strict=True))
    own = [
        [blocks[k] for leg in program.virtual_stages_on(rank) for k in leg.segments if k in blocks]
        for rank in range(ranks)
    ]

    def with_first(counts: list[int]) -> Evaluated:
        chosen = (block for each, n in zip(own, counts, strict=True) for block in each[:n])
        fates = {place: fate for block in chosen for place, fate in block.items()}
        return problem.price(replace(program.decisions, policies=fates))

    # Stages do not share memory, so one simulation halves the range of each.
    too_few, enough = [-1] * ranks, list(map(len, own))
    while any(high - low > 1 for low, high in zip(too_few, enough, strict=True)):
        middle = [(low + high + 1) // 2 for low, high in zip(too_few, enough, strict=True)]
        trial = with_first(middle)
        for rank, replay in enumerate(trial.simulation.stages):
            (enough if replay.peak.peak <= trial.limit else too_few)[rank] = middle[rank]
    fewest = Tuned(
        with_first(enough), staging.roles, f"full on {sum(enough)} of {len(blocks)} blocks"
    )
    return min(full, fewest, under("selective"), key=lambda tuned: tuned.priced.sort_key)


class _Totals(NamedTuple):
    """The whole model on one tensor-parallel group, for one micro-batch."""

    forward_s: float
    backward_s: float
    saved: int
    block_inputs: int
    boundary: int
    weights: int
    gradients: int
    state: int
    parts: float
    """Its time over that of a typical segment."""


class _Screen:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._totals: dict[object, _Totals | None] = {}

    def sort_key(self, staging: Staging) -> tuple[bool, float]:
        """As `Priced.merit`, roughly."""
        roles, count, ranks, legs = staging
        if (totals := self._totals_of(staging)) is None:
            return True, math.inf
        cost_model = self._problem.cost_model(roles.mesh, count)
        shards, is_held = group_size(roles.mesh, roles.shard_axes), roles.zero_stage < 3
        state = (totals.state / shards + (totals.weights + totals.gradients) * is_held) / ranks
        state += 2 * totals.boundary * count * legs / ranks * (legs > ranks)
        in_flight = min(warm_up(0, ranks, legs) + 1, count * legs / ranks) / legs
        if (least := state + totals.block_inputs * in_flight) > cost_model.memory_limit:
            return True, least
        excess = max(state + totals.saved * in_flight - cost_model.memory_limit, 0)
        redone = excess / max((totals.saved - totals.block_inputs) * in_flight, 1)
        uneven = math.ceil(totals.parts / legs) * legs / totals.parts if legs > ranks else 1
        uneven = max(math.sqrt(uneven), math.ceil(totals.parts / ranks) * ranks / totals.parts)
        work = (totals.forward_s * (1 + redone) + totals.backward_s) / ranks * uneven
        gather, scatter = (
            cost_model.transfer(kind, roles.data_axes, size // ranks).seconds
            for kind, size in (("all_gather", totals.weights), ("reduce_scatter", totals.gradients))
        )
        if not is_held:
            # Nothing hides the traffic at the two ends of a leg.
            traffic = 2 * gather + scatter
            return False, count * staging.bubble * (
                max(work, traffic) + traffic * legs / totals.parts
            )
        return False, count * staging.bubble * work + max(gather + scatter - work, 0)

    def _totals_of(self, staging: Staging) -> _Totals | None:
        roles, count = staging.roles, staging.micro_batches
        replicas = group_size(roles.mesh, roles.data_axes)
        key = math.prod(roles.mesh) // replicas, roles.sequence_parallel, count * replicas
        if key not in self._totals:
            try:
                self._totals[key] = self._measure(staging)
            except InputError:
                self._totals[key] = None
        return self._totals[key]

    def _measure(self, staging: Staging) -> _Totals:
        roles, program = staging.roles, lower(uncut(self._problem, staging))
        cost_model = self._problem.cost_model(roles.mesh, staging.micro_batches)
        costs = [segment_cost(stage.body, cost_model) for stage in program.segments]
        seconds = [cost.forward.compute_s + cost.backward.compute_s for cost in costs]
        outputs = [sum(block.size for block in set(cost.outputs)) for cost in costs]
        weights = [
            w
            for s in program.segments
            for b in bucket_costs(program, s, cost_model)
            for w in b.members
        ]
        return _Totals(
            sum(cost.forward.serial_s for cost in costs),
            sum(cost.backward.serial_s for cost in costs),
            sum(cost.own["keep"] for cost in costs) + sum(outputs),
            sum(outputs),
            outputs[len(outputs) // 2],
            sum(weight.copy for weight in weights),
            sum(weight.unreduced for weight in weights),
            sum(weight.state for weight in weights) * group_size(roles.mesh, roles.shard_axes),
            sum(seconds) / sorted(seconds)[len(seconds) // 2],
        )
