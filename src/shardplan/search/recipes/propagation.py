"""Hand recipes as decisions: ZeRO, and data, tensor, context and expert parallelism.

Megatron's tensor-parallel layout comes from the graph alone. A matmul whose input is split along
one of its weight's factors keeps that split (row-parallel); any other splits its weight's output
(column-parallel). Other ops follow their inputs. Context parallelism splits the sequence of every
op that has one, and expert parallelism sends each token to the rank that holds its expert.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from shardplan.config.model import Recipe
from shardplan.cost.model import Cache, CostModel
from shardplan.ir.sizes import Symbolic
from shardplan.plan.model import Residency
from shardplan.program.decisions import Decisions, Storage, source_layouts, stored_mapping
from shardplan.program.degrees import DegreeAxes, lay_out
from shardplan.program.weight_formats import frozen_formats
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Axes, Layout, group_size, smallest_part
from shardplan.sharding.registry import has_trait
from shardplan.sharding.signature import Signature, Strategy

_RESIDENCY: dict[int, Residency] = {1: "accumulated", 2: "held", 3: "per_use"}

_STRATEGIES = Cache[list[Strategy]]()


def recipe_decisions(
    factored: Factored, recipe: Recipe, micro_batches: int, cost_model: CostModel
) -> Decisions:
    mesh, axes = cost_model.mesh, lay_out(recipe, cost_model.mesh)
    known = cost_model.entries(_STRATEGIES)
    key = axes._replace(shard=()), recipe.sequence_parallel, recipe.cp_attention
    if key not in known:
        known[key] = _Propagation(factored, recipe, axes, cost_model).strategies()
    strategies = known[key]
    graph, parameters = factored.graph, {}
    storages: dict[Hashable, Storage] = {}
    frozen = frozen_formats(cost_model.config.train, factored)
    for name, value in graph.parameters.items():
        atoms, readers = factored.atoms[value], graph.consumers.get(value)
        splits = strategies[readers[0][0]].inputs[readers[0][1]].splits if readers else None
        layout = atoms.replicated if splits is None else Layout(splits)
        if (id(atoms), layout) not in storages:
            shape = [cost_model.number(size) for size in graph.types[value].shape]
            free = tuple(axis for axis in axes.shard if axis not in layout.axes)
            sharded = stored_mapping(atoms, layout, free, shape, mesh) if free else None
            stored = sharded or stored_mapping(atoms, layout, (), shape, mesh) or ()
            residency = _RESIDENCY[recipe.zero_stage] if axes.shard else "accumulated"
            storages[id(atoms), layout] = Storage(layout, stored, residency)
        parameters[name] = storages[id(atoms), layout]
        if name in frozen and frozen[name].is_nf4:
            # Held for a whole step, the dequantised weights would undo the saving.
            parameters[name] = parameters[name]._replace(residency="per_use")
    return Decisions(factored, mesh, axes.data, micro_batches, strategies, parameters)


class _Role(NamedTuple):
    """With the layouts of its inputs, this decides how a recipe splits an op."""

    signature: Signature
    weights: tuple[bool, ...]
    """For each input, whether it is made from parameters alone."""
    is_weighted: bool
    is_router: bool


_ROLES: WeakKeyDictionary[Factored, list[_Role]] = WeakKeyDictionary()


def _roles(factored: Factored) -> list[_Role]:
    routers = _routers(factored)
    return [
        _Role(
            factored.signatures[index],
            tuple(value in factored.from_weights_alone for value in node.inputs),
            node.outputs[0] in factored.weighted,
            index in routers,
        )
        for index, node in enumerate(factored.graph.nodes)
    ]


class _Propagation:
    def __init__(
        self, factored: Factored, recipe: Recipe, axes: DegreeAxes, cost_model: CostModel
    ) -> None:
        self.factored, self.recipe, self.axes, self.cost_model = factored, recipe, axes, cost_model
        self.graph, self.mesh = factored.graph, cost_model.mesh
        if factored not in _ROLES:
            _ROLES[factored] = _roles(factored)
        self.roles = _ROLES[factored]

    def strategies(self) -> list[Strategy]:
        factored, graph = self.factored, self.graph
        layouts = source_layouts(factored, self.axes.data, {})
        chosen: dict[Hashable, Strategy] = {}
        strategies = []
        for index, (node, role) in enumerate(zip(graph.nodes, self.roles, strict=True)):
            given = tuple(map(layouts.get, node.inputs))
            if (strategy := chosen.get((role, given))) is None:
                strategy = chosen[role, given] = self._choose(index, given)
            strategies.append(strategy)
            for position, value in enumerate(node.outputs):
                layouts.setdefault(value, strategy.outputs[position])
        # A weight that is transposed or scaled before use is split as its reader needs it.
        made = factored.from_weights_alone - factored.parameter_names.keys()
        for index in sorted({graph.producers[value] for value in made}, reverse=True):
            value, signature = graph.nodes[index].outputs[0], factored.signatures[index]
            if value in made and (readers := graph.consumers.get(value)):
                needed = strategies[readers[0][0]].inputs[readers[0][1]]
                pairs = zip(signature.outputs[0], needed.splits, strict=True)
                tensor = (self.axes.tensor,)
                splits = {f: axes for f, axes in pairs if f is not None and axes == tensor}
                read = {factor for factors in signature.inputs for factor in factors}
                if not signature.rule.heavy and read.issuperset(splits):
                    merged = dict(enumerate(strategies[index].splits)) | splits
                    is_valid = signature.allows(merged, self.mesh)
                    strategies[index] = signature.strategy(merged if is_valid else splits)
        return strategies

    def _choose(self, index: int, given: Sequence[Layout | None]) -> Strategy:
        signature, weights, axes = self.roles[index].signature, self.roles[index].weights, self.axes
        arriving = {
            axis: factor
            for factors, layout in reversed(list(zip(signature.inputs, given, strict=True)))
            if layout
            for factor, split in zip(factors, layout.splits, strict=False)
            for axis in split
            if factor is not None
        }
        splits: dict[int, Axes] = {}
        samples = signature.batch_factor
        if samples is None and axes.data:
            samples = arriving.get(axes.data[0])
        if samples is not None:
            splits[samples] = axes.data
        if weights and all(weights):
            return signature.strategy(splits)
        tokens = self._context_factor(index, arriving)
        if tokens is not None and not signature.rule.queries:
            splits[tokens] = axes.context
        if axes.tensor is not None:
            factor = self._tensor_factor(index, arriving, given, samples)
            if factor is not None:
                splits[factor] = (*splits.get(factor, ()), axes.tensor)
        if signature.rule.queries or has_trait(signature.op, "scan"):
            for axis in axes.context:
                if (factor := self._attention_factor(signature, splits, axis)) is not None:
                    splits[factor] = (*splits.get(factor, ()), axis)
        if signature.routed is not None:
            routed = {**splits, signature.routed: axes.expert}
            splits = routed if signature.allows(routed, self.mesh) else splits
        return signature.strategy(splits)

    def _context_factor(self, index: int, arriving: Mapping[int, int]) -> int | None:
        signature, axes = self.factored.signatures[index], self.axes.context
        if not axes:
            return None
        if not self.roles[index].is_weighted:
            # Positions and labels are small, and their readers slice them. Masks are not small.
            return signature.query_factor
        if arriving.get(axes[0]) in signature.length_factors:
            return arriving[axes[0]]
        return next((f for f in signature.length_factors if f not in signature.summed), None)

    def _attention_factor(
        self, signature: Signature, splits: Mapping[int, Axes], axis: int
    ) -> int | None:
        """Heads, which an all-to-all trades the sequence for, or else the queries."""
        style = self.recipe.cp_attention
        heads = [
            factor
            for factor in signature.numbers(*signature.rule.heads)
            if self.cost_model.number(signature.sizes[factor])
            % group_size(self.mesh, (*splits.get(factor, ()), axis))
            == 0
        ]
        if not signature.rule.queries:
            return next(iter(heads), None)  # A scan needs the whole sequence.
        queries = signature.numbers(signature.rule.queries)
        choices = {"auto": heads + queries, "all-to-all": heads, "gather": queries}[style]
        return next(iter(choices), None)

    def _tensor_factor(
        self,
        index: int,
        arriving: Mapping[int, int],
        given: Sequence[Layout | None],
        samples: int | None,
    ) -> int | None:
        role, axis = self.roles[index], self.axes.tensor or 0
        signature, weights = role.signature, role.weights
        sizes = [self.cost_model.number(size) for size in signature.sizes]
        usable = [
            f for f, n in enumerate(sizes) if f != samples and smallest_part(n, self.mesh, [axis])
        ]
        if signature.rule.senders:
            if axis not in self.axes.expert:
                return next((f for f in usable if f in signature.summed), None)
            return next(iter(signature.numbers(signature.rule.senders)[-1:]), None)
        is_projection = signature.rule.heavy and not has_trait(signature.op, "attention")
        if is_projection and any(weights) and not role.is_router:
            slot = max(
                (i for i, w in enumerate(weights) if w), key=lambda i: len(signature.inputs[i])
            )
            own, value = signature.inputs[slot], self.graph.nodes[index].inputs[slot]
            if arriving.get(axis, -1) in own:
                return arriving[axis]
            lookup = has_trait(signature.op, "vocabulary")
            choices = [f for f in usable if f in own and (f in signature.summed) == lookup]
            if samples is None:
                return None
            return min(
                choices,
                key=lambda f: (
                    (value, own.index(f)) in self.factored.blocked,
                    sizes[f] % self.mesh[axis] > 0,
                ),
                default=None,
            )
        if any(layout and axis in layout.partial for layout in given) and axis not in arriving:
            tokens = [
                f for f in usable if self.recipe.sequence_parallel and f not in signature.summed
            ]
            varying = [f for f in tokens if isinstance(signature.sizes[f], Symbolic)]
            return next(iter(varying or tokens[:-1]), None)
        return arriving.get(axis)


def _routers(factored: Factored) -> set[int]:
    """The matmuls that choose tokens' experts. They are too narrow to split by columns."""
    graph, found = factored.graph, set[int]()
    for node, signature in zip(graph.nodes, factored.signatures, strict=True):
        index = graph.producers.get(node.inputs[1]) if signature.rule.senders else None
        while index is not None and not factored.signatures[index].rule.heavy:
            slot = factored.main_input(index)
            index = None if slot is None else graph.producers.get(graph.nodes[index].inputs[slot])
        if index is not None:
            found.add(index)
    return found
