"""Lowers decisions to the program that every rank runs: local ops between collectives."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from shardplan.config import Train
from shardplan.ir.graph import TensorType
from shardplan.ir.segments import Segment
from shardplan.program.actions import VirtualStage, virtual_stages_of
from shardplan.program.decisions import THE_OP, ActivationPolicy, Decisions, Place, source_layouts
from shardplan.program.deferred import Deferred, as_deferred
from shardplan.program.pipeline import Direction, Pass
from shardplan.program.wiring import Wiring, wire_segments
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Atoms, Layout
from shardplan.sharding.registry import has_trait
from shardplan.sharding.reshard import Step, reshard_steps
from shardplan.sharding.signature import Strategy


@dataclass(frozen=True, slots=True, eq=False)
class Compute:
    place: Place
    """With the node counted from the start of its segment."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    policy: ActivationPolicy
    strategy: Strategy
    scaled: bool
    """Whether the result is a sum to scale from this micro-batch's rows up to the step's."""


@dataclass(frozen=True, slots=True, eq=False)
class Reshard:
    place: Place
    inputs: tuple[int]
    outputs: tuple[int]
    policy: ActivationPolicy
    steps: tuple[Step, ...]
    atoms: Atoms
    type: TensorType


Instruction = Compute | Reshard


@dataclass(frozen=True, eq=False)
class Body:
    """A segment's code, shared by its repeats. Tensors are numbered from 0."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]

    @cached_property
    def recomputed(self) -> tuple[Instruction, ...]:
        return tuple(each for each in self.instructions if each.policy == "recompute")

    @cached_property
    def recompute_inputs(self) -> tuple[int, ...]:
        made = {tensor for each in self.recomputed for tensor in each.outputs}
        read = dict.fromkeys(tensor for each in self.recomputed for tensor in each.inputs)
        return tuple(tensor for tensor in read if tensor not in made)

    @cached_property
    def shown_by_outputs(self) -> frozenset[int]:
        """The tensors whose memory an output may share."""
        shown = set(self.outputs)
        for each in reversed(self.instructions):
            op = None if isinstance(each, Reshard) else each.strategy.signature.op
            if (op is None or op.view or op.is_function) and not shown.isdisjoint(each.outputs):
                shown.update(each.inputs)
        return frozenset(shown)

    @cached_property
    def deferrable(self) -> dict[Instruction, Deferred]:
        computes = (each for each in self.instructions if isinstance(each, Compute))
        return {each: how for each in computes if (how := as_deferred(each.strategy, each.inputs))}

    @cached_property
    def read_in_backward(self) -> frozenset[int]:
        """The inputs that backward may read. An embedding's backward never reads its table."""
        return frozenset(
            tensor
            for each in self.instructions
            for slot, tensor in enumerate(each.inputs)
            if each.policy == "recompute" or slot or not _is_embedding(each)
        )


@dataclass(frozen=True, eq=False)
class LoweredSegment(Segment):
    body: Body
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The graph values that the body returns. The last segment returns the program's results."""
    parameters: tuple[str, ...]
    """Those that it is the first in its virtual stage to use."""
    finished: tuple[int, ...]
    """The inputs that no later segment reads. For a parameter, only its virtual stage counts."""
    weight_uses: Hashable
    """See `Wiring`."""
    has_backward: bool


@dataclass(frozen=True, eq=False)
class Program:
    decisions: Decisions
    segments: tuple[LoweredSegment, ...]
    virtual_stages: tuple[VirtualStage, ...]
    layouts: Mapping[int, Layout]
    """Of the values that pass between segments."""

    def segments_on(self, stage: int) -> list[int]:
        own = self.decisions.pipeline.virtual_stages_on(stage)
        return [k for number in own for k in self.virtual_stages[number].segments]

    def parameters_on(self, stage: int) -> list[str]:
        return [name for name, homes in self.parameter_stages.items() if stage in homes]

    def travelling(self, source: Pass) -> list[int]:
        """The values that a pass sends on, or whose gradients it sends back."""
        virtual_stage = self.virtual_stages[source.virtual_stage]
        if source.direction == "forward":
            return list(virtual_stage.sent)
        if source.direction == "weights":
            return []
        return [value for value in virtual_stage.received if value in self.reaches_gradient]

    def messages_in(self, virtual_stage: VirtualStage, direction: Direction) -> int:
        """The sends and receives that the host issues for a pass."""
        values = virtual_stage.received + virtual_stage.sent
        if direction == "backward":
            return sum(value in self.reaches_gradient for value in values)
        return len(values) if direction == "forward" else 0

    def deferred_in(self, segment: LoweredSegment) -> Mapping[Instruction, Deferred]:
        """A weight that is sliced or resharded before its matmul gets its gradient at once."""
        if not self.decisions.pipeline.splits_backward:
            return {}
        graph, names = self.decisions.factored.graph, self.decisions.factored.parameter_names
        trained = {
            slot
            for slot, value in enumerate(segment.inputs)
            if value in names and graph.types[value].differentiable
        }
        return {each: how for each, how in segment.body.deferrable.items() if how.slot in trained}

    @cached_property
    def deferred_weights(self) -> frozenset[int]:
        """Their buckets are reduced in the `weights` pass."""
        return frozenset(
            segment.inputs[how.slot]
            for segment in self.segments
            for how in self.deferred_in(segment).values()
        )

    def updates_in(self, virtual_stage: VirtualStage) -> dict[str, int]:
        """The buffers whose new values it computes."""
        is_last = virtual_stage is self.virtual_stages[-1]
        return {
            name: value
            for name, value in self.decisions.factored.graph.updates.items()
            if value not in virtual_stage.received and (is_last or value in virtual_stage.sent)
        }

    @cached_property
    def parameter_stages(self) -> dict[str, list[int]]:
        """The pipeline stages that hold each parameter."""
        count, names = self.decisions.pipeline_stages, self.decisions.factored.graph.parameters
        if count == 1:
            return {name: [0] for name in names}
        users: dict[str, set[int]] = {name: set() for name in names}
        for stage in range(count):
            for k in self.segments_on(stage):
                for name in self.segments[k].parameters:
                    users[name].add(stage)
        used = {name: sorted(found) for name, found in users.items() if found}
        return {name: used.get(name) or [_stage_nearest(name, used)] for name in users}

    @cached_property
    def reaches_gradient(self) -> frozenset[int]:
        """The values that backward gives a gradient, when it starts from the results."""
        graph, found = self.decisions.factored.graph, set(self.segments[-1].outputs)
        for node in reversed(graph.nodes):
            if any(graph.types[v].differentiable and v in found for v in node.outputs):
                found.update(node.inputs)
        return frozenset(value for value in found if graph.types[value].differentiable)


_BODIES: WeakKeyDictionary[Factored, dict[Hashable, Body]] = WeakKeyDictionary()


def lower(decisions: Decisions, *, with_outputs: bool = False) -> Program:
    """The results are the loss or, `with_outputs`, what `forward` returns; then buffer updates."""
    factored, graph = decisions.factored, decisions.factored.graph
    wanted = graph.outputs if with_outputs else () if graph.loss is None else (graph.loss,)
    results = [(value, factored.rows_layout(value, decisions.data_axes)) for value in wanted]
    results += [(value, factored.atoms[value].replicated) for value in graph.updates.values()]
    layouts = source_layouts(factored, decisions.data_axes, decisions.parameters)
    policies: dict[int, tuple[Hashable, ...]] = {}
    for (index, slot), policy in sorted(decisions.policies.items()):
        policies[index] = (*policies.get(index, ()), slot, policy)
    bodies, segments = _BODIES.setdefault(factored, {}), []
    wirings, updates = wire_segments(factored, wanted, decisions.cuts), set(graph.updates.values())
    for each in wirings:
        exports = tuple(results) if each is wirings[-1] else ()
        # Under stages, the one that computes a buffer's new value stores it at once.
        whole = tuple(bool(decisions.cuts) and value in updates for value in each.outputs)
        key = (
            each.shape,
            tuple([layouts[value] for value in each.inputs]),
            tuple([decisions.strategies[index] for index in each.nodes]),
            tuple(map(policies.get, each.nodes)),
            exports,
            whole,
        )
        if (body := bodies.get(key)) is None:
            body = bodies[key] = _lower_body(decisions, each, layouts, exports, whole)
        for value, is_whole in zip(each.outputs, whole, strict=True):
            index = graph.producers[value]
            position = graph.nodes[index].outputs.index(value)
            made = decisions.strategies[index].outputs[position]
            layouts[value] = factored.atoms[value].replicated if is_whole else made
        outputs = each.outputs + tuple(value for value, _ in exports)
        tracked = any(graph.types[value].differentiable for value in outputs)
        wiring = each.inputs, outputs, each.parameters, each.finished, each.weight_uses
        segments.append(
            LoweredSegment(each.segment.nodes, each.segment.kind, body, *wiring, tracked)
        )
    offloads = "offload" in decisions.policies.values()
    virtual_stages = virtual_stages_of(
        tuple(wirings), decisions.cuts, decisions.checkpoints, offloads
    )
    return Program(decisions, tuple(segments), virtual_stages, layouts)


def planned_program(train: Train, decisions: Decisions) -> Program:
    """The one that a plan's estimate is for. Where the loss is chunked, it has no other outputs."""
    if not train.forward_only:
        return lower(decisions)
    without_backward = replace(decisions, pipeline_schedule="forward-only")
    return lower(without_backward, with_outputs=bool(decisions.factored.graph.outputs))


def _lower_body(
    decisions: Decisions,
    each: Wiring,
    layouts: Mapping[int, Layout],
    exports: Sequence[tuple[int, Layout]],
    whole: Sequence[bool],
) -> Body:
    """`whole` says of each output whether it must be replicated."""
    factored, graph = decisions.factored, decisions.factored.graph
    start = each.segment.nodes.start
    home = {value: layouts[value] for value in each.inputs}
    tensors = {(value, home[value]): number for number, value in enumerate(each.inputs)}
    policy_of: dict[int, ActivationPolicy] = {}
    instructions: list[Instruction] = []

    def tensor_in(value: int, layout: Layout, index: int, slot: int) -> int:
        if (value, layout) not in tensors:
            source, result = tensors[value, home[value]], len(tensors)
            tensors[value, layout] = result
            policy = policy_of[result] = decisions.policies.get((index, slot), "keep")
            steps = reshard_steps(home[value], layout)
            atoms, kind = factored.atoms[value], graph.types[value]
            place = index - start, slot
            instructions.append(Reshard(place, (source,), (result,), policy, steps, atoms, kind))
        return tensors[value, layout]

    for index in each.nodes:
        node, strategy = graph.nodes[index], decisions.strategies[index]
        needs = enumerate(zip(node.inputs, strategy.inputs, strict=True))
        inputs = tuple(tensor_in(value, layout, index, slot) for slot, (value, layout) in needs)
        home.update(zip(node.outputs, strategy.outputs, strict=True))
        outputs = tuple(tensors.setdefault((v, home[v]), len(tensors)) for v in node.outputs)
        policy = decisions.policies.get((index, THE_OP), "keep")
        policy = policy_of.get(inputs[0], "keep") if node.op.view else policy
        policy_of.update(dict.fromkeys(outputs, policy))
        scaled = node.outputs[0] in factored.batching.scaled
        instructions.append(
            Compute((index - start, THE_OP), inputs, outputs, policy, strategy, scaled)
        )
    last = each.segment.nodes.stop - 1
    returned = [
        tensor_in(
            value, factored.atoms[value].replicated if is_whole else home[value], last, THE_OP - 1
        )
        for value, is_whole in zip(each.outputs, whole, strict=True)
    ]
    returned += [tensor_in(value, layout, last, THE_OP - 1) for value, layout in exports]
    return Body(tuple(range(len(each.inputs))), tuple(returned), tuple(instructions))


def _stage_nearest(unused: str, homes: Mapping[str, list[int]]) -> int:
    """A parameter that no op reads, such as an inactive adapter's, is stored with the closest
    module that does run. It is then in place if the script starts to use it."""
    module = unused
    while module:
        module = module.rpartition(".")[0]
        for name, found in homes.items():
            if name.startswith(f"{module}."):
                return found[0]
    return 0


def _is_embedding(instruction: Instruction) -> bool:
    return isinstance(instruction, Compute) and has_trait(
        instruction.strategy.signature.op, "lookup"
    )
