"""Binds a plan to a graph that was traced after the model had changed."""

import copy
from bisect import bisect_right
from dataclasses import replace

from shardplan.ir.graph import Graph
from shardplan.ir.segments import Segment
from shardplan.plan import Plan
from shardplan.program.binding import bind
from shardplan.program.decisions import Decisions
from shardplan.program.wiring import training_wiring
from shardplan.sharding.factored import Factored, factorings


def rebind(plan: Plan, planned: Decisions, graph: Graph, batched: list[str]) -> Decisions:
    """Entries that do not suit `graph` are passed over. Each pipeline stage keeps its weights."""
    factored = factorings(graph, tuple(batched)).on(planned.mesh)
    if plan.pipeline is None:
        return bind(plan, factored, strict=False)
    starts = _first_weights(planned, factored)
    if len(starts) == len(planned.cuts):
        pipeline = plan.pipeline.model_copy(update={"cuts": list(starts)})
        plan = plan.model_copy(update={"pipeline": pipeline})
        for node, cut in zip(starts.values(), planned.cuts, strict=True):
            first = planned.factored.graph.names[planned.factored.segments[cut].nodes.start]
            factored = _with_segment_from(factored, node, first)
    return bind(plan, factored, strict=False)


def _first_weights(planned: Decisions, factored: Factored) -> dict[str, int]:
    """For each virtual stage but the first, its first weight in use, and the node that reads it."""
    stage_of = {
        name: bisect_right(planned.cuts, each.number)
        for each in training_wiring(planned.factored)
        for name in each.parameters
    }
    graph, starts = factored.graph, dict[str, int]()
    for index in graph.ancestors(graph.outputs if graph.loss is None else [graph.loss]):
        for name in map(factored.parameter_names.get, graph.nodes[index].inputs):
            if name and stage_of.get(name) == len(starts) + 1:
                starts[name] = index
    return starts


def _with_segment_from(factored: Factored, node: int, preferred: str) -> Factored:
    """Make the weights that `node` reads the first of their segment. Segments are found from
    repeats, so they shift when one block stops being like the others."""
    graph, segment = factored.graph, factored.segment_of(node)
    before = range(segment.nodes.start, node)
    readers = [i for i in before if factored.parameter_names.keys() & graph.nodes[i].inputs]
    if not readers:
        return factored
    start = next((i for i in range(readers[-1] + 1, node) if graph.names[i] == preferred), node)
    kind, at = max(each.kind for each in factored.segments) + 1, factored.segments.index(segment)
    halves = [
        replace(segment, nodes=range(segment.nodes.start, start), kind=kind),
        Segment(range(start, segment.nodes.stop), kind + 1),
    ]
    relative = copy.copy(factored)
    vars(relative).update(segments=[*factored.segments[:at], *halves, *factored.segments[at + 1 :]])
    return relative
