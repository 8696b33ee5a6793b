"""Replays a whole step: each pipeline stage's device by itself, and then how they wait in turn."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from shardplan.cost.bubbles import VirtualStageTimes, finishing_times, send_transfer
from shardplan.cost.device import Device, Flight, Span, Turn
from shardplan.cost.model import CostModel, Transfer
from shardplan.cost.weights import WeightCost, optimizer_temporaries, weight_cost
from shardplan.program.decisions import source_layouts
from shardplan.program.lower import Program
from shardplan.program.pipeline import passes, warm_up

_SCALAR_BYTES = 8
"""Of each loss, and of each of the optimizer's step counters."""


@dataclass
class SimulatedStage:
    """One device's step."""

    spans: list[Span]
    transfers: Counter[Transfer]
    recomputed_flops: float
    offloaded_bytes: int
    host_bytes: int
    """The most that it holds on the host."""
    closing_s: float
    """What it does after its last backward."""

    @cached_property
    def busy_s(self) -> float:
        return sum(span.time_s * span.repeats for span in self.spans)

    @cached_property
    def peak(self) -> Span:
        return max(self.spans, key=lambda span: span.peak)


@dataclass
class Simulation:
    program: Program
    stages: list[SimulatedStage]
    """One for each pipeline stage."""
    step_time_s: float

    @cached_property
    def busiest(self) -> SimulatedStage:
        return max(self.stages, key=lambda replay: replay.busy_s)

    @property
    def spans(self) -> list[Span]:
        return self.busiest.spans

    @cached_property
    def peak(self) -> Span:
        return max((replay.peak for replay in self.stages), key=lambda span: span.peak)

    @property
    def host_bytes(self) -> int:
        return max(replay.host_bytes for replay in self.stages)


def simulate(program: Program, cost_model: CostModel) -> Simulation:
    ranks, times = program.decisions.pipeline_stages, dict[int, VirtualStageTimes]()
    replays = [_Replayer(program, cost_model, rank, times).run() for rank in range(ranks)]
    if ranks == 1:
        return Simulation(program, replays, replays[0].busy_s)
    legs = [times[number] for number in range(len(program.virtual_stages))]
    ends = finishing_times(legs, ranks, program.decisions.micro_batches)
    seconds = max(end + replay.closing_s for end, replay in zip(ends, replays, strict=True))
    return Simulation(program, replays, seconds)


class _Replayer:
    def __init__(
        self,
        program: Program,
        cost_model: CostModel,
        rank: int,
        times: dict[int, VirtualStageTimes],
    ) -> None:
        self._program, self._cost_model, self._rank, self._times = program, cost_model, rank, times
        self._decisions = decisions = program.decisions
        self._device = Device(program, cost_model, program.virtual_stages_on(rank))
        graph, atoms = decisions.factored.graph, decisions.factored.atoms
        values = {name: graph.parameters[name] for name in program.parameters_on(rank)}
        self._weights = {
            name: weight_cost(
                cost_model, graph.types[value], atoms[value], decisions.parameters[name]
            )
            for name, value in values.items()
        }
        self._parked = [w for name, w in self._weights.items() if name in decisions.offloaded_state]
        self._flights: dict[tuple[int, Turn], Flight] = {}
        self._middles: dict[tuple[int, bool], tuple[list[Span], dict[str, int]]] = {}
        """Per leg and direction, the middle pass, and the memory that it started from."""
        self._between_passes: dict[int, Counter[str]] = {}
        self._sends: dict[tuple[int, bool], int] = {}
        self._has_sent: set[tuple[int, bool]] = set()

    def run(self) -> SimulatedStage:
        device, parked = self._device, sum(weight.optimizer_state for weight in self._parked)
        self._allocate_state(parked)
        self._run_passes()
        closing = device.drain() + self._sum_tied()
        device.spans[-1].time_s += closing
        device.memory["temporary"] = 0
        closing += self._run_optimizer(parked)
        offloaded = int(device.offloaded_bytes) + parked
        host = device.host_peak + parked
        return SimulatedStage(
            device.spans, device.transfers, device.recomputed_flops, offloaded, host, closing
        )

    def _allocate_state(self, parked: int) -> None:
        decisions, memory = self._decisions, self._device.memory
        graph, atoms = decisions.factored.graph, decisions.factored.atoms
        layouts = source_layouts(decisions.factored, decisions.data_axes, {})
        fixed, inputs = (
            sum(self._cost_model.local_bytes(graph.types[v], atoms[v], layouts[v]) for v in values)
            for values in (
                [*graph.buffers.values(), *graph.constants.values()],
                graph.inputs.values(),
            )
        )
        memory["parameters"] = sum(weight.shard for weight in self._weights.values()) + fixed
        memory["optimizer"] = sum(w.optimizer_state for w in self._weights.values()) - parked
        memory["activations"] = decisions.micro_batches * inputs
        memory["activations"] += _SCALAR_BYTES * (len(self._weights) + decisions.micro_batches + 8)

    def _run_passes(self) -> None:
        """Enough micro-batches pass to reach the steady state. Of those in the middle, the first
        is replayed and stands for all."""
        legs, ranks = self._program.virtual_stages, self._decisions.pipeline_stages
        count, ahead = self._decisions.micro_batches, warm_up(self._rank, ranks, len(legs))
        passing = min(count, ahead + 3 if len(legs) == ranks else 4 * ranks)
        for number, micro_batch, is_forward in passes(self._rank, ranks, len(legs), passing):
            if micro_batch == passing - 1:
                self._replay(number, is_forward, "last", 1, not micro_batch)
            elif micro_batch < 2:
                repeats = count - 2 if micro_batch else 1
                self._replay(
                    number,
                    is_forward,
                    "middle" if micro_batch else "first",
                    repeats,
                    not micro_batch,
                )
            else:
                self._repeat(number, is_forward)
            if ranks > 1:
                self._hold_sent(number, is_forward, 1 + (count - passing) * (micro_batch == 1))

    def _replay(self, number: int, is_forward: bool, turn: Turn, repeats: int, first: bool) -> None:
        device, leg = self._device, self._program.virtual_stages[number]
        flight = self._flights.setdefault((number, turn), Flight(leg, turn, repeats, first))
        before = dict(device.memory)
        spans = device.forward(flight) if is_forward else device.backward(flight)
        times = self._times.setdefault(number, VirtualStageTimes())
        times.passes[turn, is_forward] = sum(span.time_s for span in spans)
        if self._decisions.pipeline_stages == 1:
            return
        values = leg.sent if is_forward else leg.received
        sent = (v for v in values if is_forward or v in self._program.reaches_gradient)
        transfers = device.count(send_transfer(self._cost_model, device.bytes_of(v)) for v in sent)
        times.sends[is_forward] = sum(transfer.seconds for transfer in transfers)
        self._sends[number, is_forward] = sum(transfer.nbytes for transfer in transfers)
        if turn == "middle":
            self._middles[number, is_forward] = spans, before
            self._between_passes.setdefault(number, flight.holdings())

    def _repeat(self, number: int, is_forward: bool) -> None:
        """A pass like the middle one, but on top of what the device holds now."""
        memory, (spans, before) = self._device.memory, self._middles[number, is_forward]
        if (rise := sum(memory.values()) - sum(before.values())) > 0:
            for span in spans:
                span.peak += rise
                span.memory = {k: size + memory[k] - before[k] for k, size in span.memory.items()}
            before.update(memory)
        self._device.hold(self._between_passes[number], 1 if is_forward else -1)

    def _hold_sent(self, number: int, is_forward: bool, stands_for: int) -> None:
        """torch's 1F1B schedule holds what it last sent each way; its interleaved schedule holds
        all that it sends until the step ends."""
        is_interleaved = len(self._program.virtual_stages) > self._decisions.pipeline_stages
        if is_interleaved or (number, is_forward) not in self._has_sent:
            times = stands_for if is_interleaved else 1
            self._device.memory["temporary"] += self._sends[number, is_forward] * times
            self._has_sent.add((number, is_forward))

    def _sum_tied(self) -> float:
        """Pipeline stages that share a weight send each other its gradient."""
        seconds, device = 0.0, self._device
        for name, weight in self._weights.items():
            if (others := len(self._program.parameter_stages[name]) - 1) and weight.gradient:
                transfer = send_transfer(self._cost_model, weight.gradient)
                device.transfers[transfer] += others
                device.reach(temporary=others * weight.gradient)
                seconds += others * transfer.seconds
        return seconds

    def _run_optimizer(self, parked: int) -> float:
        """Parameters whose state is on the host are updated first, one at a time."""
        device, cost_model = self._device, self._cost_model
        span = device.open(
            self._program.virtual_stages_on(self._rank)[-1].segments[-1], "optimizer", "last", 1
        )
        span.compute_s = sum(weight.optimizer_s for weight in self._weights.values())
        span.host_s = span.host_wait_s = 2 * parked / cost_model.config.cluster.host_bandwidth
        span.time_s = span.compute_s + span.host_s
        for weight in set(self._parked):
            device.reach(temporary=weight.optimizer_state + _temporaries(cost_model, [weight]))
        offloaded = self._decisions.offloaded_state
        resident = [weight for name, weight in self._weights.items() if name not in offloaded]
        device.reach(temporary=_temporaries(cost_model, resident))
        return span.time_s


def _temporaries(cost_model: CostModel, weights: list[WeightCost]) -> int:
    return optimizer_temporaries(
        cost_model, [weight.gradient for weight in weights if weight.gradient]
    )
