"""Memory that no plan of a space can do without, whatever it recomputes or offloads."""

from shardplan.ir.sizes import product
from shardplan.search.charges import resident_state
from shardplan.search.space import Kind, Space
from shardplan.sharding.layout import group_size, real_axes


def least_memory(space: Space) -> float:
    """The weights' state, and the largest segment's backward, each split as finely as can be."""
    state = 0
    for weight in (weight for kind in space.kinds for weight in kind.weights):
        ways = (way for at in set(weight.layout.layouts) for way in space.storages(weight, at))
        state += len(weight.names) * min(
            resident_state(space, cost) - cost.gradient * (space.micro_batches == 1)
            for _, cost in ways
        )
    return state + max(_least_working(space, kind) for kind in space.kinds)


def _least_working(space: Space, kind: Kind) -> float:
    """All that the ops before an op saved is present during its backward."""
    graph, cost_model = space.graph, space.cost_model
    devices = group_size(cost_model.mesh, real_axes(cost_model.mesh))
    unsaved: dict[int, float] = {}
    """A device's share of each storage of the segment that has not been counted yet."""
    roots: dict[int, int] = {}
    saved = most = 0.0
    for index in kind.nodes:
        node, costs = graph.nodes[index], list(map(cost_model.op, space.strategies[index]))
        for value in node.outputs:
            tensor = graph.types[value]
            size = cost_model.number(product(tensor.shape)) * tensor.item_size / devices
            root = roots[value] = roots.get(node.inputs[0], -1) if node.op.view else value
            unsaved[root] = min(size, unsaved.get(root, 0)) if node.op.view else size
        read = frozenset.intersection(*(cost.saved_inputs for cost in costs))
        made = frozenset.intersection(*(cost.saved_outputs for cost in costs))
        for value in [*(node.inputs[i] for i in sorted(read)), *(node.outputs[i] for i in made)]:
            saved += unsaved.pop(roots.get(value, -1), 0)
        saved += min(cost.saved_extra for cost in costs)
        tracked = any(output.differentiable for output in node.op.outputs)
        scratch = min(cost.backward.peak + cost.output_bytes * tracked for cost in costs)
        most = max(most, saved + scratch)
    return most
