"""Rough estimates of pipelined recipes, of which there are too many to simulate."""

import math
from typing import NamedTuple

from shardplan.cost.buckets import bucket_costs
from shardplan.cost.segment import segment_cost
from shardplan.errors import InputError
from shardplan.program.degrees import lay_out
from shardplan.program.lower import lower
from shardplan.program.pipeline import most_in_flight
from shardplan.search.problem import Problem
from shardplan.search.recipes.candidates import Candidate


class _Totals(NamedTuple):
    """The whole model on one data rank's device, for one micro-batch."""

    forward_s: float
    backward_s: float
    saved: int
    block_inputs: int
    weights: int
    gradients: int
    state: int
    """Before ZeRO shards it."""
    segments: float
    """Its time over that of a typical segment."""


class RoughEstimates:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._totals: dict[object, _Totals | None] = {}

    def sort_key(self, candidate: Candidate) -> tuple[bool, float]:
        """As `Evaluated.sort_key`, roughly."""
        recipe, mesh, count = candidate
        pipeline, cost_model = candidate.pipeline, self._problem.cost_model(mesh, count)
        stages, virtual_stages, limit = recipe.pp, pipeline.virtual_stages, cost_model.memory_limit
        if (totals := self._totals_of(candidate)) is None:
            return True, math.inf
        state = totals.state / (recipe.dp_shard * recipe.cp) / stages
        if recipe.zero_stage < 3:
            state += (totals.weights + totals.gradients) / stages
        state += cost_model.config.cluster.shared_bytes
        in_flight = most_in_flight(pipeline, 0, min(count, 4 * stages)) / virtual_stages
        if (least := state + totals.block_inputs * in_flight) > limit:
            return True, least
        excess = max(state + totals.saved * in_flight - limit, 0)
        recomputed = excess / max((totals.saved - totals.block_inputs) * in_flight, 1)
        imbalance = _imbalance(totals.segments, stages)
        if virtual_stages > stages:
            imbalance = max(imbalance, math.sqrt(_imbalance(totals.segments, virtual_stages)))
        work = (totals.forward_s * (1 + recomputed) + totals.backward_s) / stages * imbalance
        axes = lay_out(recipe, mesh)
        replicas = axes.data + axes.context
        gather = cost_model.transfer("all_gather", replicas, totals.weights // stages).seconds
        scatter = cost_model.transfer(
            "reduce_scatter", replicas, totals.gradients // stages
        ).seconds
        slots = count * pipeline.bubble_factor(count)
        if recipe.zero_stage < 3:
            return False, slots * work + max(gather + scatter - work, 0)
        # Nothing hides the traffic at the two ends of a virtual stage.
        traffic = 2 * gather + scatter
        return False, slots * (max(work, traffic) + traffic * virtual_stages / totals.segments)

    def _totals_of(self, candidate: Candidate) -> _Totals | None:
        recipe, micro_batches_in_all = candidate.recipe, candidate.micro_batches
        micro_batches_in_all *= recipe.data_ranks
        key = recipe.tp, recipe.cp, recipe.ep, recipe.sequence_parallel, micro_batches_in_all
        if key not in self._totals:
            try:
                self._totals[key] = self._measure(candidate)
            except InputError:
                self._totals[key] = None
        return self._totals[key]

    def _measure(self, candidate: Candidate) -> _Totals:
        recipe, program = candidate.recipe, lower(candidate.decisions(self._problem))
        cost_model = self._problem.cost_model(candidate.mesh, candidate.micro_batches)
        costs = [segment_cost(segment.body, cost_model) for segment in program.segments]
        seconds = [cost.forward.compute_s + cost.backward.compute_s for cost in costs]
        outputs = sum(block.size for cost in costs for block in set(cost.outputs))
        weights = [
            weight
            for segment in program.segments
            for bucket in bucket_costs(program, segment, cost_model)
            for weight in bucket.members
        ]
        return _Totals(
            forward_s=sum(cost.forward.serial_s for cost in costs),
            backward_s=sum(cost.backward.serial_s for cost in costs),
            saved=sum(cost.own["keep"] for cost in costs) + outputs,
            block_inputs=outputs,
            weights=sum(weight.copy for weight in weights),
            gradients=sum(weight.unreduced for weight in weights),
            state=sum(weight.state for weight in weights) * recipe.dp_shard * recipe.cp,
            segments=sum(seconds) / sorted(seconds)[len(seconds) // 2],
        )


def _imbalance(segments: float, parts: int) -> float:
    """The longest part over the mean, as segments cannot be cut."""
    return math.ceil(segments / parts) * parts / segments
