"""Degrees of parallelism: laid on a mesh's axes, and read back from any decisions.

A recipe gives degrees, and `lay_out` says which axes carry each. A searched plan decides op by
op, and `degrees_of` says whether its repeated blocks amount to such degrees all the same.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardplan.config.model import Degrees
from shardplan.program.decisions import Decisions
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Axes, Mesh, group_size, real_axes
from shardplan.sharding.signature import Strategy

_CLEAR_MAJORITY = 0.9
"""The share of a block's weights that must use an axis alike. The rest leaves room for routers,
and for key and value projections with too few heads to split."""


class DegreeAxes(NamedTuple):
    """The mesh axes that carry each degree."""

    data: Axes
    shard: Axes
    """Those that parameters are sharded over: as in torchtitan, `dp_shard` and `cp`."""
    context: Axes
    tensor: int | None
    expert: Axes
    """Each of these is one of the others too."""


def lay_out(degrees: Degrees, mesh: Mesh) -> DegreeAxes:
    """From the innermost axis outwards: `tp`, `cp`, `dp_shard`, `dp_replicate`.

    `mesh` is the degrees' own, or one that cuts a data or context degree into more axes.
    """
    unused = list(real_axes(mesh))

    def take(degree: int) -> Axes:
        axes: Axes = ()
        while group_size(mesh, axes) < degree:
            axes = (unused.pop(), *axes)
        return axes

    tensor, context, shard = take(degrees.tp), take(degrees.cp), take(degrees.dp_shard)
    return DegreeAxes(
        data=(*unused, *shard),
        shard=shard + context,
        context=context,
        tensor=tensor[0] if tensor else None,
        expert=tuple(n for n, axis in enumerate(degrees.axes) if axis.splits_experts),
    )


def block_kinds(factored: Factored) -> set[int]:
    """The kinds of segment that are the model's blocks: the repeated ones, or all if none is."""
    counts = Counter(segment.kind for segment in factored.segments)
    return {kind for kind, count in counts.items() if count > 1} or set(counts)


def degrees_of(decisions: Decisions) -> Degrees | None:
    """None if the blocks use some axis in several ways, or in a way that no degree names."""
    layers = list(_block_layers(decisions))
    exchanges = {layer.strategy.exchange_axes for layer in layers if layer.has_experts}
    if len(exchanges) > 1:
        return None
    degrees = {"pp": decisions.pipeline_stages}
    if exchanges:
        degrees["ep"] = group_size(decisions.mesh, exchanges.pop())
    for axis in real_axes(decisions.mesh):
        name = _degree_on(axis, layers, decisions)
        if name is None:
            return None
        degrees[name] = degrees.get(name, 1) * decisions.mesh[axis]
    return Degrees(**degrees)


class _Layer(NamedTuple):
    """A matmul, convolution, lookup or layer of experts that reads weights."""

    strategy: Strategy
    weight_factors: set[int | None]
    elements: int

    @property
    def has_experts(self) -> bool:
        return bool(self.strategy.signature.rule.senders)

    def use_of(self, axis: int) -> str | None:
        signature = self.strategy.signature
        split = {factor for factor, axes in enumerate(self.strategy.splits) if axis in axes}
        if signature.batch_factor in split:
            return "dp"
        if split.intersection(signature.length_factors):
            return "cp"
        return "tp" if split & self.weight_factors else None


def _block_nodes(factored: Factored) -> Iterator[int]:
    kinds = block_kinds(factored)
    for segment in factored.segments:
        if segment.kind in kinds:
            yield from (index for index in segment.nodes if index in factored.training_nodes)


def _block_layers(decisions: Decisions) -> Iterator[_Layer]:
    factored = decisions.factored
    for index in _block_nodes(factored):
        signature, inputs = factored.signatures[index], factored.graph.nodes[index].inputs
        weights = [slot for slot, v in enumerate(inputs) if v in factored.from_weights_alone]
        if signature.rule.heavy and 0 < len(weights) < len(inputs):
            factors = {factor for slot in weights for factor in signature.inputs[slot]}
            shapes = (signature.op.inputs[slot].shape for slot in weights)
            elements = sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)
            yield _Layer(decisions.strategies[index], factors, elements)


def _degree_on(axis: int, layers: list[_Layer], decisions: Decisions) -> str | None:
    votes: Counter[str | None] = Counter()
    for layer in layers:
        # `ep` borrows its axes from the other degrees, so experts do not say which those are.
        if axis not in layer.strategy.exchange_axes:
            votes[layer.use_of(axis)] += layer.elements
    use = max(votes, key=votes.__getitem__, default=None)
    if votes[use] < _CLEAR_MAJORITY * votes.total():
        return None
    if (use == "dp") != (axis in decisions.data_axes):
        return None
    if use == "dp":
        return "dp_shard" if _shards_most_weights(axis, decisions) else "dp_replicate"
    return use


def _shards_most_weights(axis: int, decisions: Decisions) -> bool:
    factored, graph = decisions.factored, decisions.factored.graph
    read = {value for index in _block_nodes(factored) for value in graph.nodes[index].inputs}
    elements: Counter[bool] = Counter()
    for name, (layout, stored, _) in decisions.parameters.items():
        value = graph.parameters[name]
        if value in read and axis not in layout.axes:
            is_sharded = any(axis in axes for axes in stored)
            elements[is_sharded] += math.prod(graph.types[value].shape)  # type: ignore[arg-type]
    return elements[True] > elements[False]


def context_axes(decisions: Decisions) -> list[int]:
    """Those over which attention splits its queries, or most heavy ops split the sequence."""
    heavy = Counter(s for s in decisions.strategies if s.signature.rule.heavy)
    votes: Counter[int] = Counter()
    for strategy, count in heavy.items():
        signature = strategy.signature
        axes = {a for factor in signature.length_factors for a in strategy.splits[factor]}
        votes.update(dict.fromkeys(axes, heavy.total() if signature.rule.queries else count))
    return sorted(axis for axis, count in votes.items() if 2 * count > heavy.total())


def expert_axes(decisions: Decisions) -> list[int]:
    """Those over which tokens travel to their experts."""
    routing: set[Strategy] = {s for s in decisions.strategies if s.signature.rule.senders}
    return sorted({axis for strategy in routing for axis in strategy.exchange_axes})
