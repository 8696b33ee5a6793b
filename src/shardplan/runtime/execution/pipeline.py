"""Runs a program's legs on their ranks, in the order of torch's pipeline schedules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.compat.torch_private import ScheduledStage, pipeline_schedule
from shardplan.ir.sizes import Sizes, evaluate
from shardplan.program.virtual_stages import VirtualStage
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.execution.executor import Executable, Run, Step
from shardplan.sharding.layout import Layout


@dataclass(frozen=True)
class MicroBatchInputs:
    values: Callable[[], dict[int, Tensor]]
    sizes: Sizes
    seed: int
    weight: float
    """Its share of the step's loss."""


class Post:
    """Sends tensors between pipeline stages. Each lies in memory as its graph type says."""

    def __init__(self, executable: Executable) -> None:
        self._program, self._ranks = executable.program, executable.ranks
        self._graph = executable.program.decisions.factored.graph

    def buffer(self, value: int, sizes: Sizes, layout: Layout | None = None) -> Tensor:
        kind, scope = self._graph.types[value], self._ranks.position.scope(sizes)
        atoms = self._program.decisions.factored.atoms[value]
        shape = [
            evaluate(n, scope) for n in atoms.local_shape(layout or self._program.layouts[value])
        ]
        options = {"dtype": getattr(torch, kind.dtype), "device": self._ranks.device}
        return torch.empty_permuted(shape, kind.order or list(range(len(shape))), **options)

    def flat(self, value: int, tensor: Tensor) -> Tensor:
        order = self._graph.types[value].order
        return (tensor.permute(order) if order else tensor).contiguous().view(-1)

    def sends(self, tensors: Sequence[Tensor], leg: int) -> list[dist.P2POp]:
        return self._with_neighbour(self._ranks.to_stage, tensors, leg)

    def receives(self, buffers: Mapping[int, Tensor], leg: int) -> list[dist.P2POp]:
        tensors = [self.flat(value, buffer) for value, buffer in buffers.items()]
        return self._with_neighbour(self._ranks.from_stage, tensors, leg)

    def _with_neighbour(self, post: Any, tensors: Sequence[Tensor], leg: int) -> list[dist.P2POp]:
        stage, groups = leg % self._ranks.stages, self._ranks.groups
        return [op for each in tensors for op in post(each, stage, groups.with_neighbour(stage))]


def _exchange(ops: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(ops) if ops else ():
        work.wait()


class _Stage(ScheduledStage):
    """One leg, as a schedule drives it. It idles in the micro-batches that a short batch lacks."""

    def __init__(self, executable: Executable, number: int) -> None:
        program, ranks = executable.program, executable.ranks
        super().__init__(
            number, len(program.virtual_stages), ranks.stage, ranks.pipeline_degree, ranks.device
        )
        self._leg: VirtualStage = program.virtual_stages[number]
        self._post = Post(executable)
        self._reaches_gradient = program.reaches_gradient
        self._is_interleaved = len(program.virtual_stages) > ranks.pipeline_degree

    def begin(self, step: Step, inputs: Sequence[MicroBatchInputs]) -> None:
        self._step, self._inputs = step, inputs
        self.losses: list[Tensor] = []
        self._runs: dict[int, Run] = {}
        self._arrived: dict[tuple[int, bool], dict[int, Tensor]] = {}
        self._outgoing: dict[tuple[int, bool], list[Tensor]] = {}
        self._in_transit: dict[object, list[Tensor]] = {}

    def end(self) -> None:
        del self._step, self._inputs, self._in_transit

    def forward(self, index: int) -> None:
        if index >= len(self._inputs):
            return
        given, last = self._inputs[index], index == len(self._inputs) - 1
        values = given.values() | self._arrived.pop((index, True), {})
        run = self._runs[index] = Run(self._step, self._leg, values, given.sizes, given.seed, last)
        outputs = run.forward()
        if self.is_last:
            self.losses.append(outputs[0])
        else:
            self._outgoing[index, True] = list(map(self._post.flat, self._leg.sent, outputs))

    def backward(self, index: int) -> None:
        if index >= len(self._inputs):
            return
        inputs, leg, post = self._inputs[index], self._leg, self._post
        given = list(map(self._arrived.pop((index, False), {}).get, leg.sent))
        if self.is_last:
            given = [torch.full_like(self.losses[index], inputs.weight)]
        found = zip(leg.received, self._runs.pop(index).backward(given), strict=True)
        self._outgoing[index, False] = [
            post.flat(value, post.buffer(value, inputs.sizes).zero_() if grad is None else grad)
            for value, grad in found
            if value in self._reaches_gradient
        ]

    def sends(self, index: int, is_forward: bool) -> list[dist.P2POp]:
        tensors = self._outgoing.pop((index, is_forward), [])
        self._in_transit[is_forward, index * self._is_interleaved] = tensors
        target = self.stage_index + (1 if is_forward else -1)
        return self._post.sends(tensors, target)

    def receives(self, index: int, is_forward: bool) -> list[dist.P2POp]:
        if index >= len(self._inputs):
            return []
        post, leg, sizes = self._post, self._leg, self._inputs[index].sizes
        values = (
            leg.received if is_forward else [v for v in leg.sent if v in self._reaches_gradient]
        )
        buffers = self._arrived[index, is_forward] = {v: post.buffer(v, sizes) for v in values}
        source = self.stage_index - (1 if is_forward else -1)
        return post.receives(buffers, source)


class Pipeline:
    def __init__(self, executable: Executable) -> None:
        self._executable, self._ranks, program = executable, executable.ranks, executable.program
        numbers = range(self._ranks.stage, len(program.virtual_stages), self._ranks.stages)
        self._stages = [_Stage(executable, number) for number in numbers]
        self._run_schedule = pipeline_schedule(self._stages, program.decisions.micro_batches)
        # NCCL needs all of a group in its first call, and a send has only two.
        dist.all_reduce(torch.zeros(1, device=self._ranks.device), group=self._ranks.stage_group)

    def train(self, parameters: Mapping[str, Any], inputs: Sequence[MicroBatchInputs]) -> Tensor:
        """Add the step's gradients to the parameters' own, and return its loss on every stage."""
        step = Step(self._executable, parameters)
        for stage in self._stages:
            stage.begin(step, inputs)
        with self._summing_tied(parameters):
            self._run_schedule()
            step.deliver()
            for stage in self._stages:
                stage.end()
        total = torch.zeros((), device=self._ranks.device)
        for loss, given in zip(self._stages[-1].losses, inputs, strict=False):
            total += loss.float().reshape(()) * given.weight
        return _from_last_stage(self._ranks, total)

    @contextmanager
    def _summing_tied(self, parameters: Mapping[str, Any]) -> Iterator[None]:
        """Stages that share a weight add up its gradient in one order, so that it stays equal."""
        program, ranks, own = self._executable.program, self._ranks, self._ranks.stage
        values = program.decisions.factored.graph.parameters
        shared = {
            name: homes
            for name, homes in program.parameter_stages.items()
            if own in homes and len(homes) > 1 and values[name] in program.reaches_gradient
        }
        earlier = {name: parameters[name].grad for name in shared}
        for name in shared:
            parameters[name].grad = None
        yield
        for name, homes in shared.items():
            parameter = parameters[name]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            shard = parameter.grad.to_local().view(-1)
            parts = {home: shard if home == own else torch.empty_like(shard) for home in homes}
            ops = []
            for home in homes:
                if home != own:
                    ops += ranks.to_stage(shard, home, ranks.stage_group)
                    ops += ranks.from_stage(parts[home], home, ranks.stage_group)
            _exchange(ops)
            total, *addends = parts.values()
            for addend in addends:
                total += addend
            shard.copy_(total)
            if earlier[name] is not None:
                parameter.grad = earlier[name].add_(parameter.grad)


def evaluate_in_turn(
    executable: Executable, parameters: Mapping[str, Any], given: MicroBatchInputs
) -> list[Tensor]:
    """One forward pass without gradients. Every stage gets the results."""
    program, ranks, post = executable.program, executable.ranks, Post(executable)
    step, outputs = Step(executable, parameters), []
    dist.all_reduce(torch.zeros(1, device=ranks.device), group=ranks.stage_group)
    for number in range(ranks.stage, len(program.virtual_stages), ranks.pipeline_degree):
        leg = program.virtual_stages[number]
        received = {value: post.buffer(value, given.sizes) for value in leg.received}
        _exchange(post.receives(received, number - 1))
        outputs = Run(step, leg, given.values() | received, given.sizes, given.seed, True).forward()
        _exchange(post.sends(list(map(post.flat, leg.sent, outputs)), number + 1))
    decisions, results = program.decisions, []
    for position, value in enumerate(program.segments[-1].outputs):
        layout = decisions.factored.rows_layout(value, decisions.data_axes)
        results.append(post.buffer(value, given.sizes, layout))
        if ranks.stage == ranks.pipeline_degree - 1:
            results[-1].copy_(outputs[position])
        _from_last_stage(ranks, post.flat(value, results[-1]))
    return results


def _from_last_stage(ranks: Ranks, tensor: Tensor) -> Tensor:
    if tensor.numel():
        data = tensor.view(-1).view(torch.uint8)
        dist.broadcast(data, group=ranks.stage_group, group_src=ranks.pipeline_degree - 1)
    return tensor
