"""Hand recipes as decisions: data parallelism, ZeRO, and Megatron's tensor parallelism.

The tensor-parallel layout comes from the graph alone. A matmul whose input is already split along
one of its weight's factors keeps that split (row-parallel); any other splits its weight's output
(column-parallel). Other ops follow their inputs.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from shardplan.cost.pricer import Pricer
from shardplan.graph.sizes import Symbolic
from shardplan.plan.model import Residency
from shardplan.program.decisions import Decisions, Storage, source_layouts, stored_mapping
from shardplan.spmd.factored import Factored
from shardplan.spmd.layout import Axes, Layout, Mesh, smallest_part
from shardplan.spmd.signature import Strategy

_RESIDENCY: dict[int, Residency] = {1: "accumulated", 2: "held", 3: "per_use"}


@dataclass(frozen=True)
class Roles:
    """What each axis of a mesh is for. An axis with no other role holds replicas."""

    mesh: Mesh
    shard_axes: Axes = ()
    tensor_axis: int | None = None
    sequence_parallel: bool = False
    zero_stage: int = 3

    @staticmethod
    def of_degrees(replicate: int, shard: int, tp: int, sequence: bool, stage: int) -> "Roles":
        mesh = tuple(degree for degree in (replicate, shard, tp) if degree > 1) or (1,)
        shard_axes = (int(replicate > 1),) if shard > 1 else ()
        return Roles(mesh, shard_axes, len(mesh) - 1 if tp > 1 else None, sequence, stage)

    @property
    def data_axes(self) -> Axes:
        return tuple(a for a, size in enumerate(self.mesh) if size > 1 and a != self.tensor_axis)


def recipe_decisions(
    factored: Factored, roles: Roles, micro_batches: int, pricer: Pricer
) -> Decisions:
    key = "recipe", roles.tensor_axis, roles.sequence_parallel
    if key not in pricer.memo:
        pricer.memo[key] = _Cook(factored, roles, pricer).strategies()
    strategies: list[Strategy] = pricer.memo[key]  # type: ignore[assignment]
    graph, parameters = factored.graph, {}
    storages: dict[Hashable, Storage] = {}
    for name, value in graph.parameters.items():
        atoms, readers = factored.atoms[value], graph.consumers.get(value)
        splits = strategies[readers[0][0]].inputs[readers[0][1]].splits if readers else None
        layout = atoms.replicated if splits is None else Layout(splits)
        if (id(atoms), layout) not in storages:
            shape = [pricer.number(size) for size in graph.types[value].shape]
            free = tuple(axis for axis in roles.shard_axes if axis not in layout.axes)
            sharded = stored_mapping(atoms, layout, free, shape, roles.mesh) if free else None
            stored = sharded or stored_mapping(atoms, layout, (), shape, roles.mesh) or ()
            residency = _RESIDENCY[roles.zero_stage] if roles.shard_axes else "accumulated"
            storages[id(atoms), layout] = Storage(layout, stored, residency)
        parameters[name] = storages[id(atoms), layout]
    return Decisions(factored, roles.mesh, roles.data_axes, micro_batches, strategies, parameters)


class _Cook:
    def __init__(self, factored: Factored, roles: Roles, pricer: Pricer) -> None:
        self.factored, self.roles, self.pricer = factored, roles, pricer
        self.graph = factored.graph

    def strategies(self) -> list[Strategy]:
        factored, graph = self.factored, self.graph
        layouts = source_layouts(factored, self.roles.data_axes, {})
        chosen: dict[Hashable, Strategy] = {}
        strategies = []
        for index, node in enumerate(graph.nodes):
            given = [layouts.get(value) for value in node.inputs]
            weights = [value in factored.from_weights_alone for value in node.inputs]
            key = factored.signatures[index], *given, *weights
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
                if not signature.rule.heavy and all(f in signature.inputs[0] for f in splits):
                    strategies[index] = signature.strategy(splits)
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
        if roles.tensor_axis is not None and not all(weights):
            factor = self._tensor_factor(index, arriving, given, weights, rows)
            if factor is not None:
                splits[factor] = (*splits.get(factor, ()), roles.tensor_axis)
        return signature.strategy(splits)

    def _tensor_factor(
        self,
        index: int,
        arriving: Mapping[int, int],
        given: list[Layout | None],
        weights: list[bool],
        rows: int | None,
    ) -> int | None:
        signature, axis = self.factored.signatures[index], self.roles.tensor_axis or 0
        sizes = [self.pricer.number(size) for size in signature.sizes]
        usable = [
            f
            for f, n in enumerate(sizes)
            if f != rows and smallest_part(n, self.roles.mesh, [axis])
        ]
        if signature.rule.heavy and any(weights):
            slot = max(
                (i for i, w in enumerate(weights) if w), key=lambda i: len(signature.inputs[i])
            )
            own, value = signature.inputs[slot], self.graph.nodes[index].inputs[slot]
            if arriving.get(axis, -1) in own:
                return arriving[axis]
            lookup = signature.op.kind == "embedding"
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
