"""Hand recipes as decisions: ZeRO, and data, tensor, context and expert parallelism.

Megatron's tensor-parallel layout comes from the graph alone. A matmul whose input is split along
one of its weight's factors keeps that split (row-parallel); any other splits its weight's output
(column-parallel). Other ops follow their inputs. Context parallelism splits the sequence of every
op that has one, and expert parallelism sends each token to the rank that holds its expert.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from shardplan.config.model import ContextAttention, Recipe
from shardplan.cost.model import CostModel
from shardplan.ir.sizes import Symbolic
from shardplan.plan.model import Residency
from shardplan.program.decisions import Decisions, Storage, source_layouts, stored_mapping
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Axes, Layout, Mesh, group_size, real_axes, smallest_part
from shardplan.sharding.registry import has_trait
from shardplan.sharding.signature import Signature, Strategy

_RESIDENCY: dict[int, Residency] = {1: "accumulated", 2: "held", 3: "per_use"}


@dataclass(frozen=True)
class Roles:
    """What each axis of a mesh is for. An axis with no other role holds replicas."""

    mesh: Mesh
    shard_axes: Axes = ()
    tensor_axis: int | None = None
    sequence_parallel: bool = False
    zero_stage: int = 3
    context_axes: Axes = ()
    context_attention: ContextAttention = "auto"
    expert_axes: Axes = ()
    """These have one of the other roles too."""

    @staticmethod
    def of(recipe: Recipe) -> "Roles":
        def axes_of(*degrees: str) -> Axes:
            return tuple(a for a, axis in enumerate(recipe.axes) if axis.degree in degrees)

        return Roles(
            tuple(recipe.mesh_shape),
            axes_of("dp_shard", "cp"),
            next(iter(axes_of("tp")), None),
            recipe.sequence_parallel,
            recipe.zero_stage,
            axes_of("cp"),
            recipe.cp_attention,
            tuple(a for a, axis in enumerate(recipe.axes) if axis.splits_experts),
        )

    @staticmethod
    def of_degrees(replicate: int, shard: int, tp: int, sequence: bool, stage: int) -> "Roles":
        degrees = {"dp_replicate": replicate, "dp_shard": shard, "tp": tp, "zero_stage": stage}
        return Roles.of(Recipe.model_validate({**degrees, "sequence_parallel": sequence}))

    @property
    def data_axes(self) -> Axes:
        others = (self.tensor_axis, *self.context_axes)
        return tuple(axis for axis in real_axes(self.mesh) if axis not in others)


def recipe_decisions(
    factored: Factored, roles: Roles, micro_batches: int, cost_model: CostModel
) -> Decisions:
    key = "recipe", replace(roles, shard_axes=(), zero_stage=3)
    if key not in cost_model.memo:
        cost_model.memo[key] = _Cook(factored, roles, cost_model).strategies()
    strategies: list[Strategy] = cost_model.memo[key]  # type: ignore[assignment]
    graph, parameters = factored.graph, {}
    storages: dict[Hashable, Storage] = {}
    for name, value in graph.parameters.items():
        atoms, readers = factored.atoms[value], graph.consumers.get(value)
        splits = strategies[readers[0][0]].inputs[readers[0][1]].splits if readers else None
        layout = atoms.replicated if splits is None else Layout(splits)
        if (id(atoms), layout) not in storages:
            shape = [cost_model.number(size) for size in graph.types[value].shape]
            free = tuple(axis for axis in roles.shard_axes if axis not in layout.axes)
            sharded = stored_mapping(atoms, layout, free, shape, roles.mesh) if free else None
            stored = sharded or stored_mapping(atoms, layout, (), shape, roles.mesh) or ()
            residency = _RESIDENCY[roles.zero_stage] if roles.shard_axes else "accumulated"
            storages[id(atoms), layout] = Storage(layout, stored, residency)
        parameters[name] = storages[id(atoms), layout]
    return Decisions(factored, roles.mesh, roles.data_axes, micro_batches, strategies, parameters)


class _Cook:
    def __init__(self, factored: Factored, roles: Roles, cost_model: CostModel) -> None:
        self.factored, self.roles, self.cost_model = factored, roles, cost_model
        self.graph = factored.graph
        self.routers = _routers(factored)

    def strategies(self) -> list[Strategy]:
        factored, graph = self.factored, self.graph
        layouts = source_layouts(factored, self.roles.data_axes, {})
        chosen: dict[Hashable, Strategy] = {}
        strategies = []
        for index, node in enumerate(graph.nodes):
            given = [layouts.get(value) for value in node.inputs]
            weights = [value in factored.from_weights_alone for value in node.inputs]
            is_weighted = node.outputs[0] in factored.weighted
            key = factored.signatures[index], is_weighted, index in self.routers, *given, *weights
            if key not in chosen:
                chosen[key] = self._choose(index, given, weights)
            strategies.append(chosen[key])
            for value, layout in zip(node.outputs, chosen[key].outputs, strict=True):
                layouts.setdefault(value, layout)
        # A weight that is transposed or scaled before use is split as its reader needs it.
        for index in reversed(range(len(graph.nodes))):
            value, signature = graph.nodes[index].outputs[0], factored.signatures[index]
            if value in factored.from_weights_alone and (readers := graph.consumers.get(value)):
                needed = strategies[readers[0][0]].inputs[readers[0][1]]
                pairs = zip(signature.outputs[0], needed.splits, strict=True)
                tensor = (self.roles.tensor_axis,)
                splits = {f: axes for f, axes in pairs if f is not None and axes == tensor}
                read = {factor for factors in signature.inputs for factor in factors}
                if not signature.rule.heavy and read.issuperset(splits):
                    merged = dict(enumerate(strategies[index].splits)) | splits
                    is_valid = signature.allows(merged, self.roles.mesh)
                    strategies[index] = signature.strategy(merged if is_valid else splits)
        return strategies

    def _choose(self, index: int, given: list[Layout | None], weights: list[bool]) -> Strategy:
        signature, roles = self.factored.signatures[index], self.roles
        arriving = {
            axis: factor
            for factors, layout in reversed(list(zip(signature.inputs, given, strict=True)))
            for factor, axes in zip(factors, layout.splits if layout else (), strict=False)
            for axis in axes
            if factor is not None
        }
        splits: dict[int, Axes] = {}
        rows = signature.batch_factor
        if rows is None and roles.data_axes:
            rows = arriving.get(roles.data_axes[0])
        if rows is not None:
            splits[rows] = roles.data_axes
        if weights and all(weights):
            return signature.strategy(splits)
        tokens = self._context_factor(index, arriving)
        if tokens is not None and not signature.rule.queries:
            splits[tokens] = roles.context_axes
        if roles.tensor_axis is not None:
            factor = self._tensor_factor(index, arriving, given, weights, rows)
            if factor is not None:
                splits[factor] = (*splits.get(factor, ()), roles.tensor_axis)
        for axis in roles.context_axes if signature.rule.queries else ():
            if (factor := self._attention_factor(signature, splits, axis)) is not None:
                splits[factor] = (*splits.get(factor, ()), axis)
        if signature.routed is not None:
            routed = {**splits, signature.routed: roles.expert_axes}
            splits = routed if signature.allows(routed, roles.mesh) else splits
        return signature.strategy(splits)

    def _context_factor(self, index: int, arriving: Mapping[int, int]) -> int | None:
        signature, axes = self.factored.signatures[index], self.roles.context_axes
        if not axes:
            return None
        if self.graph.nodes[index].outputs[0] not in self.factored.weighted:
            # Positions and labels are small, and their readers slice them. Masks are not small.
            return signature.query_factor
        if arriving.get(axes[0]) in signature.length_factors:
            return arriving[axes[0]]
        return next((f for f in signature.length_factors if f not in signature.summed), None)

    def _attention_factor(
        self, signature: Signature, splits: Mapping[int, Axes], axis: int
    ) -> int | None:
        """Heads, which an all-to-all trades the sequence for, or else the queries."""
        style = self.roles.context_attention
        heads = [
            factor
            for factor in signature.numbers(*signature.rule.heads)
            if self.cost_model.number(signature.sizes[factor])
            % group_size(self.roles.mesh, (*splits.get(factor, ()), axis))
            == 0
        ]
        queries = signature.numbers(signature.rule.queries)
        choices = {"auto": heads + queries, "all-to-all": heads, "gather": queries}[style]
        return next(iter(choices), None)

    def _tensor_factor(
        self,
        index: int,
        arriving: Mapping[int, int],
        given: list[Layout | None],
        weights: list[bool],
        rows: int | None,
    ) -> int | None:
        signature, axis = self.factored.signatures[index], self.roles.tensor_axis or 0
        sizes = [self.cost_model.number(size) for size in signature.sizes]
        usable = [
            f
            for f, n in enumerate(sizes)
            if f != rows and smallest_part(n, self.roles.mesh, [axis])
        ]
        if signature.rule.senders:
            if axis not in self.roles.expert_axes:
                return next((f for f in usable if f in signature.summed), None)
            return next(iter(signature.numbers(signature.rule.senders)[-1:]), None)
        if signature.rule.heavy and any(weights) and index not in self.routers:
            slot = max(
                (i for i, w in enumerate(weights) if w), key=lambda i: len(signature.inputs[i])
            )
            own, value = signature.inputs[slot], self.graph.nodes[index].inputs[slot]
            if arriving.get(axis, -1) in own:
                return arriving[axis]
            lookup = has_trait(signature.op, "vocabulary")
            choices = [f for f in usable if f in own and (f in signature.summed) == lookup]
            return min(
                choices if rows is not None else (),
                key=lambda f: (
                    (value, own.index(f)) in self.factored.blocked,
                    sizes[f] % self.roles.mesh[axis] > 0,
                ),
                default=None,
            )
        if any(layout and axis in layout.partial for layout in given) and axis not in arriving:
            tokens = [
                f for f in usable if self.roles.sequence_parallel and f not in signature.summed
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
        found.update(() if index is None else [index])
    return found
