"""Decisions for the ops of a graph that a plan was not written for, from those that it has."""

from collections.abc import Collection, Mapping

from shardplan.ir.graph import Node
from shardplan.program.decisions import THE_OP, ActivationPolicy, Decisions, Place, followed
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Axes, Layout, Mesh
from shardplan.sharding.registry import has_trait
from shardplan.sharding.signature import Strategy


def derived_strategy(
    factored: Factored,
    index: int,
    split: Mapping[str, Axes],
    layouts: Mapping[int, Layout],
    mesh: Mesh,
) -> Strategy:
    """Keeps what it can of `split`, then the layouts of the op's weights, then its main input's."""
    signature, node = factored.signatures[index], factored.graph.nodes[index]
    wishes: list[tuple[int, Axes]] = []
    for label, axes in split.items():
        # A dim that is now seen as a product is split in its outer factor, and the reverse.
        for spelling in (label, label.replace("]", ".0]"), label.replace(".0]", "]")):
            if spelling in signature.labels:
                wishes.append((signature.labels.index(spelling), axes))
                break
    for slot, value in enumerate(node.inputs):
        if value in factored.from_weights_alone:
            wishes += enumerate(signature.following(slot, layouts[value]).splits)
    wishes += enumerate(followed(factored, index, layouts).splits)

    splits: dict[int, Axes] = {}
    # The experts' factor is allowed only once the factor of the tokens that travel is split.
    for factor, axes in sorted(wishes, key=lambda wish: wish[0] == signature.routed):
        if axes and factor not in splits and signature.allows({**splits, factor: axes}, mesh):
            splits[factor] = axes
    return signature.strategy(splits)


def derived_policies(
    decisions: Decisions,
    modules: Collection[str],
    orphans: Mapping[str, ActivationPolicy],
    is_tight: bool,
) -> dict[Place, ActivationPolicy]:
    """The policies, extended to the ops in `modules` that would undo what they save.

    `orphans` are the schedule's entries that name no op any more. The ops that took their place in
    a module inherit their policy. A cast or a copy shares the policy of the tensor that it is made
    from. A cast to a wider dtype is recomputed for a recomputed op or where memory `is_tight`, so
    that backward keeps the narrow tensor, as it did when the plan was made.
    """
    graph, policies = decisions.factored.graph, dict(decisions.policies)
    of_results = {name.partition(":")[0]: f for name, f in orphans.items() if "<" not in name}
    of_inputs = {name.partition(":")[0]: f for name, f in orphans.items() if "<" in name}
    by_value: dict[int, ActivationPolicy] = {}
    for index, node in enumerate(graph.nodes):
        source = by_value.get(node.inputs[0], "keep") if node.inputs else "keep"
        policy = source if node.op.view else policies.get((index, THE_OP), "keep")
        if node.module in modules and not node.op.view:
            if policy == "keep" and _is_copy(node):
                is_redone = _widens(node) and (is_tight or _feeds_recomputation(decisions, node))
                policy = "recompute" if is_redone else source
            elif policy == "keep":
                policy = of_results.get(node.module, "keep")
            policies[index, THE_OP] = policy
            for slot, value in enumerate(node.inputs):
                if value not in decisions.factored.from_weights_alone:
                    policies.setdefault((index, slot), of_inputs.get(node.module, "keep"))
        by_value.update(dict.fromkeys(node.outputs, policy))
    return {place: policy for place, policy in policies.items() if policy != "keep"}


def _feeds_recomputation(decisions: Decisions, node: Node) -> bool:
    readers = decisions.factored.graph.consumers.get(node.outputs[0], [])
    return any(decisions.policies.get((index, THE_OP)) == "recompute" for index, _ in readers)


def _widens(node: Node) -> bool:
    return node.op.outputs[0].item_size > node.op.inputs[0].item_size


def _is_copy(node: Node) -> bool:
    return len(node.inputs) == 1 and has_trait(node.op, "copy")
