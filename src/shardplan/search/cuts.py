"""Where a model can be cut into pipeline legs, and the cuts that balance them."""

from dataclasses import replace

import numpy as np

from shardplan.cost.bubbles import send_transfer
from shardplan.cost.model import CostModel
from shardplan.cost.segment import segment_cost
from shardplan.errors import InputError
from shardplan.ir.sizes import mentions
from shardplan.program.decisions import Decisions
from shardplan.program.lower import lower
from shardplan.program.wiring import crossing_values, training_wiring
from shardplan.sharding.factored import Factored

_POWER = 8
"""The least sum of this power of the legs' times comes close to the least maximum, and unlike
that, it also evens out the other legs."""


class UncuttableError(InputError):
    """The model cannot run as the pipeline that was asked for."""


def cut_points(factored: Factored, legs: int) -> list[int]:
    """The stages that can start a leg. There are enough of them, or this raises."""
    graph, wirings = factored.graph, training_wiring(factored)
    if graph.updates:
        raise UncuttableError(
            f"The model cannot be cut into pipeline stages: its forward updates the buffer "
            f"{next(iter(graph.updates))}, which micro-batches in flight would read out of date. "
            "Plan without stages."
        )

    def has_known_sizes(k: int) -> bool:
        shapes = (graph.types[v].shape for v in crossing_values(wirings, k))
        return not any(
            mentions(n, name) for shape in shapes for n in shape for name in graph.bounds
        )

    points = [k for k, each in enumerate(wirings) if k and each.parameters]
    points = list(filter(has_known_sizes, points)) if graph.bounds else points
    if len(points) < legs - 1:
        raise UncuttableError(
            f"The model cannot be cut into {legs} pipeline stages, virtual ones included: it has "
            f"room for only {len(points) + 1}, as each needs weights of its own. Use fewer."
        )
    return points


def balanced(decisions: Decisions, cost_model: CostModel, ranks: int, legs: int) -> Decisions:
    """Cut so that the legs take equal times, with their recomputation and what they send."""
    factored, program = decisions.factored, lower(replace(decisions, pipeline_stages=1, cuts=()))
    graph, wirings = factored.graph, training_wiring(factored)
    ends = np.array([0, *cut_points(factored, legs), len(wirings)])
    costs = [segment_cost(stage.body, cost_model) for stage in program.segments]
    efforts = [(cost.forward, cost.recompute, cost.backward) for cost in costs]
    before = np.cumsum([0, *(sum(e.serial_s for e in each) for each in efforts)])
    last_read = {value: k for k, each in enumerate(wirings) for value in each.inputs}
    crossing = np.zeros(len(wirings) + 1)
    for k, each in enumerate(wirings):
        for value in each.outputs:
            size = cost_model.local_bytes(
                graph.types[value], factored.atoms[value], program.layouts[value]
            )
            crossing[k + 1 : last_read[value] + 1] += send_transfer(cost_model, size).seconds
    times = before[ends] - before[ends, None] + crossing[ends] + crossing[ends, None]
    penalties = np.where(ends > ends[:, None], (times * legs / before[-1]) ** _POWER, np.inf)
    least, choices = penalties[0], []
    for _ in range(legs - 1):
        totals = least[:, None] + penalties
        # Of equal cuts take the earliest: early stages hold the most micro-batches.
        choices.append((totals <= totals.min(0) * (1 + 1e-9)).argmax(0))
        least = totals.min(0)
    at, cuts = len(ends) - 1, []
    for choice in reversed(choices):
        at = int(choice[at])
        cuts.append(wirings[ends[at]].number)
    return replace(decisions, pipeline_stages=ranks, cuts=tuple(cuts[::-1]))
