"""Arbitrary valid decisions, for testing a model, a rule or the runtime."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from shardplan.ir.sizes import Sizes, evaluate
from shardplan.plan.model import Residency
from shardplan.program.decisions import (
    ActivationPolicy,
    Decisions,
    Storage,
    followed,
    source_layouts,
    stored_mapping,
)
from shardplan.program.lower import lower
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Axes, Layout, Mesh
from shardplan.sharding.signature import Strategy


def random_decisions(
    factored: Factored,
    mesh: Mesh,
    data_axes: Axes,
    micro_batches: int,
    sizes: Sizes,
    chance: random.Random,
    *,
    policies: Sequence[ActivationPolicy] = get_args(ActivationPolicy),
    required: "Requirements | None" = None,
) -> Decisions:
    graph = factored.graph
    layouts = source_layouts(factored, data_axes, {})
    # Some plans change layout at every op, and some run long stretches without a collective.
    restlessness = chance.choice([0.1, 0.4, 1.0])
    strategies = []
    for index, (node, signature) in enumerate(zip(graph.nodes, factored.signatures, strict=True)):
        strategy = followed(factored, index, layouts)
        allowed = required.get(index) if required else None
        if allowed or signature.rule.heavy or chance.random() < restlessness:
            factors = [evaluate(size, sizes) for size in signature.sizes]
            any_order = chance.random() < 0.2
            strategy = chance.choice(
                allowed or list(signature.strategies(mesh, factors, any_order=any_order))
            )
        strategies.append(strategy)
        for value, layout in zip(node.inputs, strategy.inputs, strict=True):
            layouts.setdefault(value, Layout(layout.splits))
        for value, layout in zip(node.outputs, strategy.outputs, strict=True):
            layouts.setdefault(value, layout)
    parameters = {}
    for name, value in graph.parameters.items():
        atoms = factored.atoms[value]
        layout = layouts.get(value, atoms.replicated)
        shape = [evaluate(size, sizes) for size in graph.types[value].shape]
        extra = tuple(axis for axis in layout.replica_axes(mesh) if chance.random() < 0.6)
        options = (stored_mapping(atoms, layout, axes, shape, mesh) for axes in (extra, ()))
        stored = next(option for option in options if option is not None)
        parameters[name] = Storage(layout, stored, chance.choice(get_args(Residency)))
    decisions = Decisions(factored, mesh, data_axes, micro_batches, strategies, parameters)
    places = [
        (stage.nodes.start + instruction.place[0], instruction.place[1])
        for stage in lower(decisions).segments
        for instruction in stage.body.instructions
    ]
    weights = [chance.random() ** 2 for _ in policies]
    drawn = zip(places, chance.choices(policies, weights, k=len(places)), strict=True)
    chosen = {
        (index, slot): policy
        for (index, slot), policy in drawn
        if policy != "keep" and (slot >= 0 or (slot == -1 and not graph.nodes[index].op.view))
    }
    return replace(decisions, policies=chosen)


Requirements = dict[int, list[Strategy]]
"""For some nodes, the only strategies that they may take."""
