"""Nested checkpoints, for a plan whose tensors' own policies do not save enough memory."""

from dataclasses import replace
from itertools import accumulate

from shardplan.cost.buckets import bucket_costs
from shardplan.cost.model import CostModel
from shardplan.cost.segment import segment_cost
from shardplan.program.checkpoints import Checkpoint
from shardplan.program.decisions import Decisions
from shardplan.program.lower import LoweredSegment, Program, lower
from shardplan.program.wiring import crossing_values, training_wiring
from shardplan.search import constants
from shardplan.search.checkpointing.chain import Chain, ChainSegment, Mode, joined
from shardplan.search.checkpointing.policies import recomputed_by_block, with_recomputed
from shardplan.search.problem import Evaluated, Problem


def nested(problem: Problem, flat: Evaluated) -> Evaluated:
    """The fastest nesting of `flat` that fits, or else the smallest. It may be `flat` itself."""
    nesting = _Nesting(problem, flat)
    if not (budgets := nesting.budgets()):
        return flat
    # The chains know nothing of the model's state, so the simulator finds the budget that fits.
    tried = [problem.evaluate(nesting.within(budgets[0]))]
    enough, too_much = 0, len(budgets)
    while tried[0].fits and too_much - enough > 1:
        middle = (enough + too_much) // 2
        tried.append(problem.evaluate(nesting.within(budgets[middle])))
        if tried[-1].fits:
            enough = middle
        else:
            too_much = middle
    return min([flat, *tried], key=lambda each: each.sort_key)


class _Nesting:
    """Each virtual stage is a chain of its own, since no checkpoint can span two."""

    def __init__(self, problem: Problem, flat: Evaluated) -> None:
        self._decisions = decisions = flat.decisions
        cost_model = problem.cost_model(decisions.mesh, decisions.micro_batches)
        full = recomputed_by_block(decisions, cost_model, "full")
        self._modes = [
            {},
            {place: each for place, each in decisions.policies.items() if each == "recompute"},
            with_recomputed(decisions, full.values()).policies,
            decisions.policies,
        ]
        programs = [lower(replace(decisions, policies=mode)) for mode in self._modes]
        segments = _chain_segments(programs, cost_model)
        self._width = width = -(-len(segments) // constants.LONGEST_CHAIN)
        self._chains: dict[range, Chain] = {}
        for span in (each.segments for each in programs[0].virtual_stages):
            own = segments[span.start : span.stop]
            as_planned = joined(own).modes[-1]
            most = max(as_planned.forward_peak, as_planned.backward_peak) + as_planned.offloaded
            parts = [joined(own[first : first + width]) for first in range(0, len(own), width)]
            self._chains[span] = Chain(parts, most * 5 // 4, problem.config.cluster.host_bandwidth)

    def budgets(self) -> list[int]:
        """Those at which every chain fits, and some chain gets faster."""
        each = [chain.budgets for chain in self._chains.values()]
        if not all(each):
            return []
        least = max(budgets[0] for budgets in each)
        return sorted({budget for budgets in each for budget in budgets if budget >= least})

    def within(self, budget: int) -> Decisions:
        wirings, width = training_wiring(self._decisions.factored), self._width
        mode_of: dict[int, int] = {}
        checkpoints: list[Checkpoint] = []
        for span, chain in self._chains.items():
            route = chain.route(budget)
            assert route is not None
            for position, k in enumerate(span):
                mode_of |= dict.fromkeys(wirings[k].segment.nodes, route.modes[position // width])
            for start, stop in route.checkpoints:
                first, last = wirings[span[start * width]], wirings[span[stop * width - 1]]
                checkpoints.append((first.number, last.number + 1))
        policies = {
            place: policy
            for number, mode in enumerate(self._modes)
            for place, policy in mode.items()
            if mode_of[place[0]] == number
        }
        return replace(self._decisions, policies=policies, checkpoints=tuple(checkpoints))


def _chain_segments(programs: list[Program], cost_model: CostModel) -> list[ChainSegment]:
    plain = programs[0]
    decisions: Decisions = plain.decisions
    graph, wirings = decisions.factored.graph, training_wiring(decisions.factored)

    def size(value: int) -> int:
        return cost_model.local_bytes(
            graph.types[value], decisions.factored.atoms[value], plain.layouts[value]
        )

    buckets = [bucket_costs(plain, segment, cost_model) for segment in plain.segments]
    # With one micro-batch, the weights' gradients appear as backward goes.
    grown = [0] * len(buckets)
    if decisions.micro_batches == 1:
        grown = [sum(bucket.gradient for bucket in each) for each in buckets]
    later = [*accumulate(reversed(grown), initial=0)][-2::-1]
    crossing = [crossing_values(wirings, k) for k in range(len(wirings) + 1)]
    chain = []
    for k, segment in enumerate(plain.segments):
        cost, weights = (
            segment_cost(segment.body, cost_model),
            sum(b.copy for b in buckets[k] if b.bucket.regathered),
        )
        fetched = [each for each in buckets[k] if each.bucket.residency == "per_use"]
        gather_s = sum(transfer.seconds for each in fetched for transfer in each.gather)
        seconds = max(cost.forward.serial_s, gather_s) + sum(each.fetch_s for each in fetched)
        gradients = {v: size(v) for v in crossing[k + 1] if v in plain.reaches_gradient}
        given = tuple(gradients.get(value, int(k == len(wirings) - 1)) for value in segment.outputs)
        waiting = later[k] + sum(gradients.values())
        modes = [
            _mode(p.segments[k], cost_model, given, weights, waiting - sum(given)) for p in programs
        ]
        chain.append(
            ChainSegment(
                seconds,
                sum(map(size, crossing[k])),
                cost.checkpointed_peak + weights,
                waiting,
                modes,
            )
        )
    return chain


def _mode(
    segment: LoweredSegment,
    cost_model: CostModel,
    given: tuple[int, ...],
    weights: int,
    others: int,
) -> Mode:
    cost = segment_cost(segment.body, cost_model)
    outputs = {block for block in cost.outputs if block.slot is None}
    away = sum(block.size for block in outputs if block.policy == "offload")
    return Mode(
        cost.recompute.serial_s + cost.backward.serial_s,
        cost.own["keep"] + sum(block.size for block in outputs) - away,
        cost.forward_peak + weights,
        cost.backward_peak(given) + sum(b.size for b in cost.held_outputs) + weights + others,
        cost.own["offload"] + away,
    )
