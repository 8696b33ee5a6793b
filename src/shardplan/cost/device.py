"""Replays one device's passes, action by action, as the runtime runs them.

Parameter traffic and host copies run beside the action that the runtime starts them in, so an
action lasts as long as the busiest of the device, each network link and the host link.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardplan.cost.buckets import BucketCost, bucket_costs
from shardplan.cost.model import CostModel, Transfer
from shardplan.cost.segment import Block, Effort, segment_cost
from shardplan.program.lower import Program
from shardplan.program.virtual_stages import SegmentRun, VirtualStage

Turn = Literal["first", "middle", "last"]
SpanKind = Literal["forward", "backward", "optimizer"]
MEMORY_KINDS = ("parameters", "gradients", "optimizer", "gathered", "activations", "temporary")


@dataclass(slots=True)
class Span:
    """One action, or the optimizer's step. Whatever runs again counts as backward."""

    segment: int
    kind: SpanKind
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


@dataclass(eq=False, slots=True)
class _Carried:
    """A storage that outlives the action that makes it."""

    size: int
    offloaded: bool = False
    kind: str = "activations"
    readers: int = 0
    """The values that show it and are yet to be read."""
    holders: int = 0
    """The segments that need it for their backward."""
    place: Literal["here", "leaving", "staying", "host", "back"] = "here"
    counted: int = 0

    @property
    def resident(self) -> int:
        held = self.holders and self.place != "host"
        if held and self.place == "back":
            return self.size * (1 + bool(self.readers))
        return self.size if held or self.readers else 0


@dataclass(eq=False)
class Flight:
    """One micro-batch in one leg."""

    leg: VirtualStage
    turn: Turn
    repeats: int
    """How many micro-batches it stands for."""
    first: bool
    values: dict[int, _Carried] = field(default_factory=dict)
    held: dict[int, list[_Carried]] = field(default_factory=dict)
    gradients: dict[int, int] = field(default_factory=dict)

    @property
    def last(self) -> bool:
        return self.turn == "last"

    def holdings(self) -> Counter[str]:
        """By kind, what it holds between its two passes. `host` is not on the device."""
        sizes: Counter[str] = Counter()
        for each in {*self.values.values(), *(c for held in self.held.values() for c in held)}:
            is_away = each.place in ("leaving", "host")
            sizes["host"] += each.size * is_away
            sizes[each.kind] += each.size * bool(each.readers or not is_away)
        return sizes


class Device:
    def __init__(
        self, program: Program, cost_model: CostModel, legs: Sequence[VirtualStage]
    ) -> None:
        self._program, self._cost_model, self._segments = program, cost_model, program.segments
        own = [k for leg in legs for k in leg.segments]
        self._costs = {k: segment_cost(self._segments[k].body, cost_model) for k in own}
        self._buckets = {k: bucket_costs(program, self._segments[k], cost_model) for k in own}
        self._regathered = {k: [b for b in self._buckets[k] if b.bucket.regathered] for k in own}
        self.memory = dict.fromkeys(MEMORY_KINDS, 0)
        self.spans: list[Span] = []
        self.transfers: Counter[Transfer] = Counter()
        self.recomputed_flops = self.offloaded_bytes = 0.0
        self.host_peak = self._on_host = 0
        self._backlog = [0.0, 0.0]
        """Per link, all-reduces that nothing waits for until the last backward ends."""
        self._fetched: set[int] = set()
        """The segments whose held weights are gathered."""
        self._leaving: list[_Carried] = []
        self._scattering: list[BucketCost] = []
        self._beside: list[Transfer] = []

    def bytes_of(self, value: int) -> int:
        factored, layout = self._program.decisions.factored, self._program.layouts[value]
        return self._cost_model.local_bytes(
            factored.graph.types[value], factored.atoms[value], layout
        )

    def forward(self, flight: Flight) -> list[Span]:
        for value in flight.leg.received:
            self._define(flight, value, _Carried(self.bytes_of(value)))
        spans = self._perform(flight, flight.leg.forward, "forward")
        self._drop(flight, flight.leg.released)
        return spans

    def backward(self, flight: Flight) -> list[Span]:
        if flight.leg is self._program.virtual_stages[-1]:
            flight.gradients = dict.fromkeys(self._segments[-1].outputs[:1], 1)
        else:
            sent = (value for value in flight.leg.sent if value in self._program.reaches_gradient)
            flight.gradients = {value: self.bytes_of(value) for value in sent}
        spans = self._perform(flight, flight.leg.backward, "backward")
        self._settle(flight, sum(flight.gradients.values()))
        spans[-1].time_s += _seconds(self._beside)
        spans[-1].network_s += _seconds(self._beside)
        self._beside = []
        return spans

    def hold(self, holdings: Counter[str], times: int) -> None:
        for kind in holdings.keys() - {"host"}:
            self.memory[kind] += holdings[kind] * times
        self._on_host += holdings["host"] * times
        self.host_peak = max(self.host_peak, self._on_host)

    def drain(self) -> float:
        """Wait for the all-reduces that are still under way."""
        seconds, self._backlog = sum(self._backlog), [0.0, 0.0]
        return seconds

    def open(self, k: int, kind: SpanKind, turn: Turn, repeats: int) -> Span:
        self.spans.append(Span(k, kind, turn, repeats))
        return self.spans[-1]

    def reach(self, activations: int = 0, temporary: int = 0) -> None:
        span, total = self.spans[-1], sum(self.memory.values()) + activations + temporary
        if total > span.peak:
            span.peak, span.memory = total, dict(self.memory)
            span.memory["activations"] += activations + min(temporary, 0)
            span.memory["temporary"] += max(temporary, 0)

    def count(self, transfers: Iterable[Transfer]) -> list[Transfer]:
        transfers, repeats = list(transfers), self.spans[-1].repeats
        for transfer in transfers:
            self.transfers[transfer] += repeats
        return transfers

    def _perform(self, flight: Flight, actions: Sequence[SegmentRun], kind: SpanKind) -> list[Span]:
        start, due = len(self.spans), self._due(actions[0])
        for action, following in zip(actions, [*actions[1:], None], strict=True):
            span = self.open(action.segment, kind, flight.turn, flight.repeats)
            # Gradients wait while weights are gathered, and while a checkpoint runs again.
            waiting = sum(flight.gradients.values())
            self.memory["temporary"] += waiting
            if action is actions[0]:
                span.time_s = span.network_s = _seconds(self._start(due))
            if action.kind == "backward":
                span.host_s = span.host_wait_s = self._prefetch(flight, action.segment)
                span.time_s += span.host_s
            self._receive(span, due)
            due = self._due(following) if following else []
            beside, self._beside = self._beside + self._start(due), []
            host_s = self._host_s(sum(c.size for c in self._leaving if c.place == "leaving"))
            if following and following.kind == "backward" and not following.back_to_back:
                # One stream carries the copies in both directions.
                host_s += self._prefetch(flight, following.segment)
            if action.kind != "backward":
                self._forward(flight, action, beside, host_s)
            self.memory["temporary"] -= waiting
            if action.kind == "backward":
                self._backward(flight, action.segment, beside, host_s)
        return self.spans[start:]

    def _forward(
        self, flight: Flight, action: SegmentRun, beside: list[Transfer], host: float
    ) -> None:
        k, saves = action.segment, action.kind == "forward"
        segment, cost, span = self._segments[k], self._costs[k], self.spans[-1]
        self._carry_weights(flight, k, flight.last and saves)
        self.reach(activations=cost.forward_peak if saves else cost.checkpointed_peak)
        inputs = [flight.values.get(value) for value in segment.inputs]
        made: dict[Block, _Carried] = {}
        for value, block in zip(segment.outputs, cost.outputs, strict=True):
            if block.slot is None and block not in made:
                made[block] = _Carried(block.size, saves and block.policy == "offload")
            shown = made[block] if block.slot is None else inputs[block.slot]
            if shown and segment is not self._segments[-1]:
                self._define(flight, value, shown)
        leaving = []
        if saves:
            held = [_Carried(cost.own["keep"]), _Carried(cost.own["offload"], True)]
            held += dict.fromkeys(filter(None, (inputs[slot] for slot in cost.held_inputs)))
            held += [made[block] for block in made if block in cost.held_outputs]
            flight.held[k] = held
            for each in held:
                if each.offloaded and each.size and not each.holders:
                    each.place = "leaving"
                    leaving.append(each)
                    self._on_host += each.size
                    self.offloaded_bytes += each.size * span.repeats
                each.holders += 1
                self._recount(each)
            self.host_peak = max(self.host_peak, self._on_host)
        self._drop(flight, action.dropped)
        if not action.back_to_back:
            self.memory["gathered"] -= sum(bucket.copy for bucket in self._regathered[k])
        self._end_action(leaving)
        first_time, again = ([cost.forward], []) if span.kind == "forward" else ([], [cost.forward])
        self._spend(span, first_time, again, beside, host)

    def _carry_weights(self, flight: Flight, k: int, for_the_last_time: bool) -> None:
        """Weights that are not gathered again last as long as something reads or saves them."""
        for each in self._buckets[k]:
            bucket = each.bucket
            if not bucket.regathered and (for_the_last_time or bucket.residency == "per_use"):
                self.memory["gathered"] -= each.copy
                for member, weight in zip(bucket.members, each.members, strict=True):
                    value = self._segments[k].inputs[member.slot]
                    self._define(flight, value, _Carried(weight.copy, kind="gathered"))

    def _backward(self, flight: Flight, k: int, beside: list[Transfer], host: float) -> None:
        segment, cost, span = self._segments[k], self._costs[k], self.spans[-1]
        gradients = flight.gradients
        given = tuple(gradients.pop(value, 0) for value in segment.outputs)
        if any(given):
            weights = tuple(
                (member.slot, weight.copy)
                for each in self._regathered[k]
                for member, weight in zip(each.bucket.members, each.members, strict=True)
            )
            counted = sum(cost.own.values()) + sum(size for _, size in weights)
            working = cost.backward_peak(given, weights) - counted
            self.reach(temporary=working + sum(gradients.values()))
            for slot, size in cost.input_gradients.items():
                gradients[segment.inputs[slot]] = size
        self.reach()
        for each in flight.held.pop(k):
            each.holders -= 1
            if not each.holders and each.place != "here":
                each.place = "here"
                self._on_host -= each.size
            self._recount(each)
        self.memory["gathered"] -= sum(bucket.copy for bucket in self._regathered[k])
        self._end_action([])
        runs = any(given)
        self._spend(span, [cost.backward] * runs, [cost.recompute] * runs, beside, host)
        self._settle(flight, sum(gradients.values()))
        self._collect(flight, k)
        self._beside = self.count(t for bucket in self._scattering for t in bucket.scatter)

    def _define(self, flight: Flight, value: int, carried: _Carried) -> None:
        flight.values[value] = carried
        carried.readers += 1
        self._recount(carried)

    def _drop(self, flight: Flight, values: Iterable[int]) -> None:
        for value in values:
            if carried := flight.values.pop(value, None):
                carried.readers -= 1
                self._recount(carried)

    def _recount(self, carried: _Carried) -> None:
        resident = carried.resident
        self.memory[carried.kind] += resident - carried.counted
        carried.counted = resident

    def _end_action(self, leaving: list[_Carried]) -> None:
        for each in self._leaving:
            if each.place == "leaving":
                each.place = "host"
                self._recount(each)
        self._leaving = leaving

    def _prefetch(self, flight: Flight, k: int) -> float:
        returning = 0
        for each in flight.held[k]:
            if each.place == "leaving":
                each.place = "staying"
            elif each.place == "host":
                each.place = "back"
                returning += each.size
                self._recount(each)
        return self._host_s(returning)

    def _host_s(self, size: int) -> float:
        return size / self._cost_model.config.cluster.host_bandwidth

    def _due(self, action: SegmentRun) -> list[BucketCost]:
        k = action.segment
        if action.kind == "backward":
            return [] if action.back_to_back else self._regathered[k]
        if k in self._fetched:
            return [each for each in self._buckets[k] if each.bucket.residency == "per_use"]
        self._fetched.add(k)
        return self._buckets[k]

    def _start(self, buckets: list[BucketCost]) -> list[Transfer]:
        for bucket in buckets:
            self.memory["gathered"] += bucket.gathered
        self.reach()
        return self.count(transfer for bucket in buckets for transfer in bucket.gather)

    def _receive(self, span: Span, buckets: list[BucketCost]) -> None:
        for bucket in buckets:
            self.memory["gathered"] += bucket.copy
            self.reach(temporary=2 * max((each.nbytes for each in bucket.fetches), default=0))
            self.memory["gathered"] -= bucket.gathered
            self._block(span, bucket.fetch_s, bucket.fetches)

    def _collect(self, flight: Flight, k: int) -> None:
        """Copy a segment's gradients into their buckets, and start to reduce those that are due."""
        live = sum(flight.gradients.values())
        for each in self._buckets[k]:
            bucket = each.bucket
            if flight.first or bucket.reduces_every_time:
                self.memory["gradients"] += each.unreduced
            raw = sum(
                flight.gradients.pop(self._segments[k].inputs[m.slot], 0) for m in bucket.members
            )
            # In place, the raw gradients are themselves what is kept, unless they are cast.
            kept = raw if bucket.in_place and flight.first and raw == each.unreduced else 0
            self.reach(
                temporary=live - kept + 2 * max((t.nbytes for t in each.collects), default=0)
            )
            live -= raw
            self._block(self.spans[-1], each.collect_s, each.collects)
            if each.scatter and (flight.last or bucket.reduces_every_time):
                self._scattering.append(each)
                self.memory["temporary"] += each.arriving
                self.reach(temporary=live)
            elif flight.last:
                self._sum_replicas(each)

    def _settle(self, flight: Flight, live: int) -> None:
        for each in self._scattering:
            # Several addends are summed into a new tensor.
            self.reach(temporary=live + each.gradient * (each.arriving > each.gradient))
            self.memory["temporary"] -= each.arriving
            new = flight.first or not each.bucket.reduces_every_time
            self.memory["gradients"] += each.gradient * new - each.unreduced
            if flight.last:
                self._sum_replicas(each)
        self._scattering = []

    def _sum_replicas(self, bucket: BucketCost) -> None:
        for transfer in self.count(bucket.sum):
            self._backlog[transfer.link] += transfer.seconds
            self.spans[-1].network_s += transfer.seconds

    def _block(self, span: Span, seconds: float, transfers: list[Transfer]) -> None:
        """Work on a bucket that nothing overlaps."""
        waiting = _seconds(self.count(transfers)) if transfers else 0
        span.time_s += seconds
        span.network_s += waiting
        span.compute_s += seconds - waiting

    def _spend(
        self,
        span: Span,
        first_time: list[Effort],
        again: list[Effort],
        beside: list[Transfer],
        host_s: float,
    ) -> None:
        links, serial = [0.0, 0.0], 0.0
        for effort in first_time + again:
            links = [links[0] + effort.link_s[0], links[1] + effort.link_s[1]]
            serial += effort.serial_s
            self.count(effort.transfers)
        for effort in first_time:
            span.compute_s += effort.compute_s
        for effort in again:
            span.recompute_s += effort.compute_s
            self.recomputed_flops += effort.flops * span.repeats
        for transfer in beside:
            links[transfer.link] += transfer.seconds
        span.network_s += sum(links)
        span.host_s += host_s
        if not self._cost_model.backend.overlaps:
            span.host_wait_s += host_s
            span.time_s += serial + _seconds(beside) + host_s
            return
        busy = max(serial, *links, host_s)
        span.host_wait_s += busy - max(serial, *links)
        span.time_s += busy
        queues = zip(self._backlog, links, strict=True)
        self._backlog = [max(0, queued - busy + used) for queued, used in queues]


def _seconds(transfers: Iterable[Transfer]) -> float:
    return sum(transfer.seconds for transfer in transfers)
