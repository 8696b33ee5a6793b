"""The next best ways to split each heavy op, for `explain --why`."""

from shardplan.config.values import MAX_MESH_AXES
from shardplan.cost.model import CostModel
from shardplan.plan.model import Alternative
from shardplan.plan.names import compress, family
from shardplan.program.decisions import Decisions, source_layouts
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Layout
from shardplan.sharding.registry import has_trait
from shardplan.sharding.signature import Signature, Strategy

_LISTED = 2


def alternatives(decisions: Decisions, cost_model: CostModel) -> dict[str, list[Alternative]]:
    """Each is priced with the reshards around it, for all repeats of the op."""
    factored, graph = decisions.factored, decisions.factored.graph
    layouts = source_layouts(factored, decisions.data_axes, decisions.parameters)
    for node, strategy in zip(graph.nodes, decisions.strategies, strict=True):
        layouts.update(zip(node.outputs, strategy.outputs, strict=True))
    repeats: dict[object, list[int]] = {}
    for index in sorted(factored.training_nodes):
        if factored.signatures[index].rule.heavy:
            strategy = decisions.strategies[index]
            repeats.setdefault(
                (family(graph.names[index]), strategy.splits, strategy.signature.sizes), []
            ).append(index)

    def cost(index: int, strategy: Strategy) -> tuple[float, int]:
        node, own = graph.nodes[index], cost_model.op(strategy)
        moves: list[tuple[int, Layout, Layout]] = [
            (value, layouts[value], needed)
            for value, needed in zip(node.inputs, strategy.inputs, strict=True)
            if value not in factored.parameter_names
        ]
        for value, made in zip(node.outputs, strategy.outputs, strict=True):
            needs = (
                decisions.strategies[i].inputs[slot] for i, slot in graph.consumers.get(value, ())
            )
            moves += [(value, made, needed) for needed in dict.fromkeys(needs)]
        seconds = own.seconds + sum(
            cost_model.conversion(graph.types[value], factored.atoms[value], source, target).seconds
            for value, source, target in moves
            if source != target
        )
        saved = (
            cost_model.local_bytes(
                graph.types[node.inputs[slot]],
                factored.atoms[node.inputs[slot]],
                strategy.inputs[slot],
            )
            for slot in own.saved_inputs
        )
        return seconds * decisions.micro_batches, own.saved_extra + sum(saved)

    found = {}
    for indices in repeats.values():
        index, chosen = indices[-1], decisions.strategies[indices[-1]]
        sizes = [cost_model.number(size) for size in chosen.signature.sizes]
        others = [s for s in chosen.signature.candidates(decisions.mesh, sizes) if s is not chosen]
        if len(decisions.mesh) > MAX_MESH_AXES:
            # A recipe's mesh may have more axes than are searched, and then thousands of splits.
            others = [other for other in others if len(_axes_moved(chosen, other)) == 1]
        costs = {strategy: cost(index, strategy) for strategy in [chosen, *others]}
        listed = [
            Alternative(
                split=other.labelled(),
                extra_time_s=len(indices) * (costs[other][0] - costs[chosen][0]),
                extra_memory_bytes=len(indices) * (costs[other][1] - costs[chosen][1]),
            )
            for other in sorted(others, key=costs.__getitem__)[:_LISTED]
        ]
        found.update({graph.names[i]: listed or None for i in indices})
    return compress(found)


def _axes_moved(one: Strategy, other: Strategy) -> set[int]:
    pairs = zip(one.splits, other.splits, strict=True)
    return {axis for before, after in pairs for axis in set(before) ^ set(after)}


def dim_meanings(factored: Factored) -> dict[str, dict[str, str]]:
    """Per heavy op and label of a dim, the field's name for splitting that dim."""
    graph, found = factored.graph, {}
    for index in sorted(factored.training_nodes):
        signature, inputs = factored.signatures[index], graph.nodes[index].inputs
        if signature.rule.heavy:
            weights = [slot for slot, v in enumerate(inputs) if v in factored.from_weights_alone]
            of_weights = {factor for slot in weights for factor in signature.inputs[slot]}
            labels = enumerate(signature.labels)
            meanings = {label: _meaning(signature, f, f in of_weights) for f, label in labels}
            found[graph.names[index]] = {label: words for label, words in meanings.items() if words}
    return compress(found)


def _meaning(signature: Signature, factor: int, is_of_weight: bool) -> str | None:
    if factor == signature.batch_factor:
        return "data-parallel"
    if factor in signature.length_factors:
        return "context-parallel"
    if factor == signature.routed:
        return "expert-parallel"
    if factor in signature.numbers(*signature.rule.heads):
        return "head-parallel"
    if not is_of_weight:
        return None
    if factor not in signature.summed:
        return "column-parallel"
    return "vocabulary-parallel" if has_trait(signature.op, "vocabulary") else "row-parallel"
