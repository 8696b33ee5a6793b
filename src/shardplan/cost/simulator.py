"""Replays a whole step, stage by stage, as the runtime runs it.

Parameter traffic and host copies run beside the stage that the runtime starts them in, so a
stage lasts as long as the busiest of the device, each network link and the host link.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from shardplan.cost.pricer import Pricer, Transfer
from shardplan.cost.stage import Block, Effort, stage_cost
from shardplan.cost.weights import WeightCost, optimizer_temporaries, weight_cost
from shardplan.program.buckets import Bucket, buckets_of
from shardplan.program.decisions import source_layouts
from shardplan.program.lower import Program, Stage

Turn = Literal["first", "middle", "last"]
MEMORY_KINDS = ("parameters", "gradients", "optimizer", "gathered", "activations", "temporary")


@dataclass
class Span:
    """One stage's forward or backward, or the optimizer's step."""

    stage: int
    kind: Literal["forward", "backward", "optimizer"]
    turn: Turn
    repeats: int
    time_s: float = 0
    compute_s: float = 0
    recompute_s: float = 0
    network_s: float = 0
    host_s: float = 0
    host_wait_s: float = 0
    peak: int = -1
    memory: dict[str, int] = field(default_factory=dict)


@dataclass
class Simulation:
    program: Program
    spans: list[Span]
    transfers: Counter[Transfer]
    recomputed_flops: float
    offloaded_bytes: int
    """Of one micro-batch."""

    @cached_property
    def step_time_s(self) -> float:
        return sum(span.time_s * span.repeats for span in self.spans)

    @cached_property
    def peak(self) -> Span:
        return max(self.spans, key=lambda span: span.peak)


class BucketCost:
    def __init__(self, bucket: Bucket, members: Sequence[WeightCost], pricer: Pricer) -> None:
        def total(name: str) -> int:
            return sum(getattr(member, name) for member in members)

        self.bucket, self.members = bucket, members
        self.copy, self.gathered, self.gradient = (
            total("copy"),
            total("gathered"),
            total("gradient"),
        )
        self.in_flight, self.unreduced = total("gathered") + total("sent"), total("unreduced")
        self.fetch_s, self.collect_s = total("fetch_s"), total("collect_s")
        self.fetches = [transfer for each in members for transfer in each.fetch_transfers]
        self.collects = [transfer for each in members for transfer in each.collect_transfers]
        self.gather, self.scatter, self.sum = (
            [pricer.transfer(kind, axes, size)] if axes and size else []
            for kind, axes, size in (
                ("all_gather", bucket.axes, self.gathered),
                ("reduce_scatter", bucket.axes, self.unreduced),
                ("all_reduce", bucket.replica_axes, self.gradient),
            )
        )


def bucket_costs(program: Program, stage: Stage, pricer: Pricer) -> list[BucketCost]:
    decisions, graph = program.decisions, program.decisions.factored.graph
    shared = tuple(graph.parameters[name] in stage.finished for name in stage.parameters)
    key = stage.body, shared, *(decisions.parameters[name] for name in stage.parameters)
    if key not in pricer.memo:
        costs = pricer.memo[key] = []
        for bucket in buckets_of(program, stage):
            kinds = [graph.types[stage.inputs[member.slot]] for member in bucket.members]
            pairs = zip(kinds, bucket.members, strict=True)
            members = [weight_cost(pricer, kind, m.atoms, m.storage) for kind, m in pairs]
            costs.append(BucketCost(bucket, members, pricer))
    return pricer.memo[key]  # type: ignore[return-value]


@dataclass(eq=False)
class _Carried:
    """A storage that passes between stages."""

    size: int
    offloaded: bool
    readers: int = 0
    """The values that show it and are yet to be read in forward."""
    holders: list[int] = field(default_factory=list)
    resident: bool = True
    kind: str = "activations"


def simulate(program: Program, pricer: Pricer) -> Simulation:
    return _Simulator(program, pricer).run()


class _Simulator:
    def __init__(self, program: Program, pricer: Pricer) -> None:
        self.program, self.pricer, self.stages = program, pricer, program.stages
        self.costs = [stage_cost(stage.body, pricer) for stage in self.stages]
        self.buckets = [bucket_costs(program, stage, pricer) for stage in self.stages]
        self.memory = dict.fromkeys(MEMORY_KINDS, 0)
        self.spans: list[Span] = []
        self.transfers: Counter[Transfer] = Counter()
        self.backlog = [0.0, 0.0]
        """Per link, all-reduces that nothing waits for until backward ends."""
        self.offloaded = 0

    def run(self) -> Simulation:
        decisions, graph = self.program.decisions, self.program.decisions.factored.graph
        count, atoms = decisions.micro_batches, decisions.factored.atoms
        weights = [
            weight_cost(self.pricer, graph.types[value], atoms[value], decisions.parameters[name])
            for name, value in graph.parameters.items()
        ]
        layouts = source_layouts(decisions.factored, decisions.data_axes, {})

        def size(values: Iterable[int]) -> int:
            return sum(
                self.pricer.local_bytes(graph.types[v], atoms[v], layouts[v]) for v in values
            )

        fixed = size([*graph.buffers.values(), *graph.constants.values()])
        self.memory["parameters"] = sum(weight.shard for weight in weights) + fixed
        self.memory["optimizer"] = sum(weight.optimizer_state for weight in weights)
        self.memory["activations"] = count * size(graph.inputs.values())
        turns: dict[Turn, int] = {"first": min(count - 1, 1), "middle": count - 2, "last": 1}
        for self.turn, self.repeats in turns.items():
            if self.repeats > 0:
                self.first, self.last = not self.spans, self.turn == "last"
                self._backward(self._forward())
        span = self._open(len(self.stages) - 1, "optimizer")
        span.time_s = span.compute_s = sum(weight.optimizer_s for weight in weights)
        gradients = [weight.gradient for weight in weights if weight.gradient]
        self._reach(temporary=optimizer_temporaries(self.pricer, gradients))
        recomputed = count * sum(cost.recompute.flops for cost in self.costs)
        return Simulation(self.program, self.spans, self.transfers, recomputed, self.offloaded)

    def _forward(self) -> list[list[_Carried]]:
        """Returns, per stage, the storages from outside it that its backward needs."""
        carried: dict[int, _Carried] = {}
        held: list[list[_Carried]] = []
        leaving: list[_Carried] = []
        self.offloaded = 0
        for k, (stage, cost) in enumerate(zip(self.stages, self.costs, strict=True)):
            span = self._open(k, "forward")
            fetched = self._due(k)
            if not k:
                span.time_s = span.network_s = _seconds(self._start(fetched))
            self._receive(span, fetched)
            for bucket in self.buckets[k]:
                for member, weight in zip(bucket.bucket.members, bucket.members, strict=True):
                    if not bucket.bucket.regathered and (
                        self.last or bucket.bucket.residency == "per_use"
                    ):
                        carried[stage.inputs[member.slot]] = _Carried(
                            weight.copy, False, 1, kind="gathered"
                        )
            beside = self._start(self._due(k + 1))
            self._reach(activations=cost.forward_peak)
            own = _Carried(cost.own["offload"], True, holders=[k])
            self.memory["activations"] += cost.own["keep"] + own.size
            self.memory["gathered"] -= sum(b.copy for b in self.buckets[k] if b.bucket.regathered)
            inputs = [carried.get(value) for value in stage.inputs]
            made = self._carry_outputs(k, inputs, carried)
            held.append([own, *{inputs[slot] or own for slot in cost.held_inputs} - {own}])
            held[k] += [made[block] for block in cost.held_outputs if block in made]
            for each in held[k][1:]:
                each.holders.append(k)
            for value in stage.finished:
                if value in carried:
                    carried[value].readers -= 1
                    self._evict_if_idle(carried[value])
            host_bytes = sum(each.size for each in leaving if each.holders[0] == k - 1)
            for each in leaving:
                self._evict_if_idle(each, sent=True)
            leaving = [each for each in held[k] if each.offloaded]
            self.offloaded += sum(each.size for each in leaving if each.holders[0] == k)
            self._spend(span, [cost.forward], beside, host_bytes)
        return held

    def _carry_outputs(
        self, k: int, inputs: list[_Carried | None], carried: dict[int, _Carried]
    ) -> dict[Block, _Carried]:
        made: dict[Block, _Carried] = {}
        for value, block in zip(self.stages[k].outputs, self.costs[k].outputs, strict=True):
            if block.slot is None and block not in made:
                made[block] = _Carried(block.size, block.fate == "offload")
                self.memory["activations"] += block.size
            if shown := made[block] if block.slot is None else inputs[block.slot]:
                carried[value] = shown
                shown.readers += k < len(self.stages) - 1
        if k == len(self.stages) - 1:
            for block, result in made.items():
                if block not in self.costs[k].held_outputs:
                    self._evict_if_idle(result)
        return made

    def _evict_if_idle(self, carried: _Carried, sent: bool = False) -> None:
        if carried.resident and not carried.readers and (sent or not carried.holders):
            carried.resident = False
            self.memory[carried.kind] -= carried.size

    def _backward(self, held: list[list[_Carried]]) -> None:
        final = self.stages[-1]
        gradients = {final.outputs[0]: 1} if final.outputs else {}
        scattering: list[BucketCost] = []
        beside: list[Transfer] = []
        for k in reversed(range(len(self.stages))):
            stage, cost, span = self.stages[k], self.costs[k], self._open(k, "backward")
            if stage is final:
                span.time_s = span.network_s = _seconds(self._start(self._regathered(k)))
            self._receive(span, self._regathered(k))
            beside += self._start(self._regathered(k - 1))
            returning = [each for each in held[k] + held[max(k - 1, 0)] if not each.resident]
            for each in dict.fromkeys(returning):
                each.resident = True
                self.memory[each.kind] += each.size
            given = tuple(gradients.pop(value, 0) for value in stage.outputs)
            saved = cost.own["keep"] + cost.own["offload"]
            working = cost.backward_peak(given) - saved
            self._reach(temporary=working + sum(gradients.values()))
            for slot, size in cost.input_gradients.items():
                gradients[stage.inputs[slot]] = size
            self.memory["activations"] -= cost.own["keep"]
            for each in held[k]:
                each.holders.remove(k)
                self._evict_if_idle(each)
            self.memory["gathered"] -= sum(bucket.copy for bucket in self._regathered(k))
            self._spend(
                span, [cost.recompute, cost.backward], beside, sum(e.size for e in set(returning))
            )
            self._settle(scattering, sum(gradients.values()))
            scattering = self._collect(span, self.buckets[k], sum(gradients.values()))
            beside = self._count(t for bucket in scattering for t in bucket.scatter)
            for bucket in self.buckets[k]:
                for member in bucket.bucket.members:
                    gradients.pop(stage.inputs[member.slot], None)
        self._settle(scattering, 0)
        for transfer in beside:
            self.backlog[transfer.link] += transfer.seconds
        span.time_s += sum(self.backlog)
        span.network_s += _seconds(beside)
        self.backlog = [0.0, 0.0]

    def _due(self, k: int) -> list[BucketCost]:
        buckets = self.buckets[k] if k < len(self.stages) else []
        return [each for each in buckets if self.first or each.bucket.residency == "per_use"]

    def _regathered(self, k: int) -> list[BucketCost]:
        return [each for each in self.buckets[k] if each.bucket.regathered] if k >= 0 else []

    def _start(self, buckets: list[BucketCost]) -> list[Transfer]:
        for bucket in buckets:
            self.memory["gathered"] += bucket.in_flight
            self._reach(temporary=bucket.gathered * self.pricer.on_gloo)
        return self._count(transfer for bucket in buckets for transfer in bucket.gather)

    def _receive(self, span: Span, buckets: list[BucketCost]) -> None:
        for bucket in buckets:
            self.memory["gathered"] += bucket.copy + bucket.gathered - bucket.in_flight
            self._reach(temporary=2 * max((each.nbytes for each in bucket.fetches), default=0))
            self.memory["gathered"] -= bucket.gathered
            self._block(span, bucket.fetch_s, bucket.fetches)

    def _collect(self, span: Span, buckets: list[BucketCost], live: int) -> list[BucketCost]:
        """Copy a stage's gradients into their buckets. Returns those that are now reduced."""
        scattering = []
        for each in buckets:
            bucket = each.bucket
            if self.first or bucket.reduces_every_time:
                self.memory["gradients"] += each.unreduced
            self._reach(temporary=live + 2 * max((t.nbytes for t in each.collects), default=0))
            self._block(span, each.collect_s, each.collects)
            if each.scatter and (self.last or bucket.reduces_every_time):
                scattering.append(each)
                self.memory["temporary"] += each.unreduced if self.pricer.on_gloo else each.gradient
                self._reach(temporary=live)
            elif self.last:
                self._sum_replicas(each)
        return scattering

    def _settle(self, scattering: list[BucketCost], live: int) -> None:
        for each in scattering:
            self._reach(temporary=live + each.gradient * self.pricer.on_gloo)
            self.memory["temporary"] -= each.unreduced if self.pricer.on_gloo else each.gradient
            new = self.first or not each.bucket.reduces_every_time
            self.memory["gradients"] += each.gradient * new - each.unreduced
            if self.last:
                self._sum_replicas(each)

    def _sum_replicas(self, bucket: BucketCost) -> None:
        for transfer in self._count(bucket.sum):
            self.backlog[transfer.link] += transfer.seconds
            self.spans[-1].network_s += transfer.seconds

    def _open(self, k: int, kind: Literal["forward", "backward", "optimizer"]) -> Span:
        self.spans.append(Span(k, kind, self.turn, self.repeats))
        return self.spans[-1]

    def _reach(self, activations: int = 0, temporary: int = 0) -> None:
        span, total = self.spans[-1], sum(self.memory.values()) + activations + temporary
        if total > span.peak:
            span.peak, span.memory = total, dict(self.memory)
            span.memory["activations"] += activations + min(temporary, 0)
            span.memory["temporary"] += max(temporary, 0)

    def _count(self, transfers: Iterable[Transfer]) -> list[Transfer]:
        transfers = list(transfers)
        for transfer in transfers:
            self.transfers[transfer] += self.repeats
        return transfers

    def _block(self, span: Span, seconds: float, transfers: list[Transfer]) -> None:
        """Work on a bucket that nothing overlaps."""
        waiting = _seconds(self._count(transfers))
        span.time_s += seconds
        span.network_s += waiting
        span.compute_s += seconds - waiting

    def _spend(self, span: Span, efforts: list[Effort], beside: list[Transfer], host: int) -> None:
        links = [sum(effort.link_s[link] for effort in efforts) for link in (0, 1)]
        serial = sum(effort.compute_s for effort in efforts) + sum(links)
        for transfer in beside:
            links[transfer.link] += transfer.seconds
        span.compute_s += efforts[-1].compute_s
        span.recompute_s = sum(effort.compute_s for effort in efforts[:-1])
        span.network_s += sum(links)
        span.host_s = host / self.pricer.config.cluster.host_bandwidth
        for effort in efforts:
            self._count(effort.transfers)
        if self.pricer.on_gloo:
            # The cores that would communicate are the ones that compute.
            span.host_wait_s = span.host_s
            span.time_s += serial + _seconds(beside) + span.host_s
            return
        busy = max(serial, *links, span.host_s)
        span.host_wait_s = busy - max(serial, *links)
        span.time_s += busy
        self.backlog = [
            max(0, queued - busy + used) for queued, used in zip(self.backlog, links, strict=True)
        ]


def _seconds(transfers: Iterable[Transfer]) -> float:
    return sum(transfer.seconds for transfer in transfers)
