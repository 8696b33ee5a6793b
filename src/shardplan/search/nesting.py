"""Nested checkpoints for a plan whose layouts are chosen, where per-tensor fates are not enough."""

from dataclasses import replace
from itertools import accumulate

from shardplan.cost.buckets import bucket_costs
from shardplan.cost.model import CostModel
from shardplan.cost.segment import segment_cost
from shardplan.program.decisions import ActivationPolicy, Decisions, Place
from shardplan.program.lower import LoweredSegment, Program, lower
from shardplan.program.wiring import crossing_values, training_wiring
from shardplan.search.chain import Chain, Link, Mode, joined
from shardplan.search.policies import policy_fates
from shardplan.search.problem import Evaluated, Problem

_MOST_LINKS = 128
"""Longer chains are taken a few segments at a time."""


def nested(problem: Problem, flat: Evaluated) -> Evaluated:
    """The fastest nesting of `flat` that fits, or else the smallest; it may be `flat` itself."""
    decisions = flat.decisions
    cost_model = problem.cost_model(decisions.mesh, decisions.micro_batches)
    everything = {
        p: f for block in policy_fates(decisions, cost_model, "full") for p, f in block.items()
    }
    recomputed: dict[Place, ActivationPolicy] = {
        p: f for p, f in decisions.policies.items() if f == "recompute"
    }
    modes: list[dict[Place, ActivationPolicy]] = [
        {},
        recomputed,
        everything,
        dict(decisions.policies),
    ]
    links = _links([lower(replace(decisions, policies=fates)) for fates in modes], cost_model)
    width = -(-len(links) // _MOST_LINKS)
    groups = [joined(links[first : first + width]) for first in range(0, len(links), width)]
    own = joined(links).modes[-1]
    most = max(own.forward_peak, own.backward_peak) + own.offloaded
    chain = Chain(groups, most * 5 // 4, problem.config.cluster.host_bandwidth)
    wirings = training_wiring(decisions.factored)
    group_of = {index: k // width for k, each in enumerate(wirings) for index in each.segment.nodes}

    def priced(budget: int) -> Evaluated:
        route = chain.route(budget)
        assert route is not None
        fates = {
            place: fate
            for number, mode in enumerate(modes)
            for place, fate in mode.items()
            if route.modes[group_of[place[0]]] == number
        }
        runs = tuple(
            (wirings[start * width].number, wirings[stop * width - 1].number + 1)
            for start, stop in route.checkpoints
        )
        return problem.price(replace(decisions, policies=fates, checkpoints=runs))

    # The chain knows nothing of the model's state, so the simulator finds the budget that fits.
    budgets = chain.budgets
    tried = [priced(budget) for budget in budgets[:1]]
    enough, too_much = 0, len(budgets) if tried and tried[0].fits else 0
    while too_much - enough > 1:
        middle = (enough + too_much) // 2
        tried.append(priced(budgets[middle]))
        enough, too_much = (middle, too_much) if tried[-1].fits else (enough, middle)
    return min([flat, *tried], key=lambda each: each.sort_key)


def _links(programs: list[Program], cost_model: CostModel) -> list[Link]:
    plain = programs[0]
    decisions: Decisions = plain.decisions
    graph, wirings = decisions.factored.graph, training_wiring(decisions.factored)

    def size(value: int) -> int:
        return cost_model.local_bytes(
            graph.types[value], decisions.factored.atoms[value], plain.layouts[value]
        )

    buckets = [bucket_costs(plain, stage, cost_model) for stage in plain.segments]
    # With one micro-batch, the weights' gradients appear as backward goes.
    grown = [sum(b.gradient for b in each) * (decisions.micro_batches == 1) for each in buckets]
    later = [*accumulate(reversed(grown), initial=0)][-2::-1]
    crossing = [crossing_values(wirings, k) for k in range(len(wirings) + 1)]
    links = []
    for k, stage in enumerate(plain.segments):
        cost, weights = (
            segment_cost(stage.body, cost_model),
            sum(b.copy for b in buckets[k] if b.bucket.regathered),
        )
        fetched = [each for each in buckets[k] if each.bucket.residency == "per_use"]
        gather_s = sum(transfer.seconds for each in fetched for transfer in each.gather)
        seconds = max(cost.forward.serial_s, gather_s) + sum(each.fetch_s for each in fetched)
        gradients = {v: size(v) for v in crossing[k + 1] if v in plain.reaches_gradient}
        given = tuple(gradients.get(value, int(k == len(wirings) - 1)) for value in stage.outputs)
        waiting = later[k] + sum(gradients.values())
        modes = [
            _mode(p.segments[k], cost_model, given, weights, waiting - sum(given)) for p in programs
        ]
        links.append(
            Link(
                seconds,
                sum(map(size, crossing[k])),
                cost.checkpointed_peak + weights,
                waiting,
                modes,
            )
        )
    return links


def _mode(
    stage: LoweredSegment, cost_model: CostModel, given: tuple[int, ...], weights: int, others: int
) -> Mode:
    cost = segment_cost(stage.body, cost_model)
    outputs = {block for block in cost.outputs if block.slot is None}
    away = sum(block.size for block in outputs if block.policy == "offload")
    return Mode(
        cost.recompute.serial_s + cost.backward.serial_s,
        cost.own["keep"] + sum(block.size for block in outputs) - away,
        cost.forward_peak + weights,
        cost.backward_peak(given) + sum(b.size for b in cost.held_outputs) + weights + others,
        cost.own["offload"] + away,
    )
