"""Runs a program's stages in order, with each stage's traffic started a stage ahead."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.sizes import Sizes
from shardplan.kernels.calls import Objects
from shardplan.program.buckets import buckets_of
from shardplan.program.lower import Convert, Program, Stage
from shardplan.runtime.codegen import Code, generate
from shardplan.runtime.collectives import Change, converter, shared_gradient, whole_gradient
from shardplan.runtime.host import HostMemory
from shardplan.runtime.parameters import Gradients, Packing, Weights
from shardplan.runtime.ranks import Ranks
from shardplan.runtime.saved import Marks, SavedTensors
from shardplan.spmd.layout import Axes, real_axes


class Executable:
    """A program made ready for one rank."""

    def __init__(
        self, program: Program, objects: Objects, ranks: Ranks, host: Callable[[], HostMemory]
    ) -> None:
        self.program, self.ranks, self.host = program, ranks, host
        firsts = {stage.body: stage for stage in reversed(program.stages)}
        self.code = {body: generate(program, stage, objects) for body, stage in firsts.items()}
        packing = cache(partial(Packing, ranks=ranks))
        self.packings = [list(map(packing, buckets_of(program, s))) for s in program.stages]
        self.offloads = "offload" in program.decisions.fates.values()


class Step:
    """One or more micro-batches whose gradients are delivered together."""

    def __init__(self, executable: Executable, parameters: Mapping[str, Any]) -> None:
        self.executable = executable
        names = executable.program.decisions.factored.parameter_names
        self._parameters = {
            (k, packing): [parameters[names[stage.inputs[m.slot]]] for m in packing.bucket.members]
            for k, stage in enumerate(executable.program.stages)
            for packing in executable.packings[k]
        }
        self._held: dict[tuple[int, Packing], Weights] = {}
        self.gradients = {
            key: Gradients(key[1], members, executable.ranks)
            for key, members in self._parameters.items()
            if key[1].bucket.trainable
        }
        self.in_flight: list[Gradients] = []

    def weights(self, k: int, packing: Packing, last: bool) -> Weights:
        key = k, packing
        found = self._held.pop(key, None)
        found = found or Weights(packing, self._parameters[key], self.executable.ranks)
        if packing.bucket.residency != "per_use" and not last:
            self._held[key] = found
        return found

    def settle(self, last: bool) -> None:
        while self.in_flight:
            self.in_flight.pop(0).settle(last)

    def forward(
        self, values: dict[int, Tensor], sizes: Sizes, seed: int, last: bool
    ) -> list[Tensor]:
        """Run one micro-batch from its inputs, buffers and counts, and return the results."""
        executable = self.executable
        shared = _MicroBatch(self, sizes, seed, last)
        stages = executable.program.stages
        anchor = _Root.apply(torch.empty(0, device=shared.device, requires_grad=True), self, last)
        previous, frame = None, Frame(shared, 0, None)
        with shared.own_randomness():
            for k, stage in enumerate(stages):
                frame.enter(values, anchor)
                following = Frame(shared, k + 1, frame) if k + 1 < len(stages) else frame
                following.start_gathers()
                outputs = frame.run(values)
                if previous:
                    previous.saved.leave()
                values.update(zip(stage.outputs, outputs, strict=True))
                previous, frame = frame, following
        axes = real_axes(executable.ranks.mesh)
        return [shared_gradient(executable.ranks, axes, output) for output in outputs]


class _MicroBatch:
    """What the frames of one micro-batch share."""

    def __init__(self, step: Step, sizes: Sizes, seed: int, last: bool) -> None:
        self.step, self.seed, self.last = step, seed, last
        self.ranks = step.executable.ranks
        self.device = self.ranks.device
        self.sizes = dict(sizes)
        self.scope = self.ranks.position.scope({})
        self.marks = Marks()
        self.converters: dict[Convert, Change] = {}
        self.regathered: list[Weights] = []
        on_gpu = self.device.type == "cuda"
        self.generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Random ops are seeded one by one. The script's generator must not notice, and the
        script's autocast must not reach ops whose casts are already written out."""
        state = self.generator.get_state()
        try:
            with torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            self.generator.set_state(state)

    def free_regathered(self) -> None:
        while self.regathered:
            self.regathered.pop().free()


class Frame:
    """One stage of one micro-batch. Generated code calls its methods."""

    def __init__(self, shared: _MicroBatch, k: int, previous: "Frame | None") -> None:
        executable = shared.step.executable
        self._shared, self._k, self._previous = shared, k, previous
        self._stage: Stage = executable.program.stages[k]
        self._code: Code = executable.code[self._stage.body]
        self._weights = {p: shared.step.weights(k, p, shared.last) for p in executable.packings[k]}
        self.has_backward = False
        self.saved = SavedTensors(self._stage.body, shared.marks, executable.host)
        self.sizes, self.device, self.ranks = shared.sizes, shared.device, shared.ranks
        self.length, self.start = shared.scope["length"], shared.scope["start"]
        self.hold, self.track = self.saved.hold, self.saved.track
        self.shared_gradient = partial(shared_gradient, shared.ranks)
        self.whole_gradient = partial(whole_gradient, shared.ranks)

    def converter(self, convert: Convert) -> Change:
        converters = self._shared.converters
        if convert not in converters:
            converters[convert] = converter(convert, self._shared.ranks, self.sizes)
        return converters[convert]

    def seed(self, node: int, axes: Axes) -> None:
        """Replicas draw the same numbers, shards draw different ones, and so does a replay."""
        shard = self._shared.ranks.position.index(axes)
        key = self._shared.seed, self._stage.segment.nodes.start + node, shard
        self._shared.generator.manual_seed(hash(key) % 2**63)

    def start_gathers(self) -> None:
        for weights in self._weights.values():
            weights.start()

    def enter(self, values: dict[int, Tensor], anchor: Tensor) -> None:
        """Add the stage's own parameters to `values`."""
        self.start_gathers()
        trainable: dict[int, Tensor] = {}
        for packing, weights in self._weights.items():
            slots = (self._stage.inputs[member.slot] for member in packing.bucket.members)
            target = trainable if packing.bucket.trainable else values
            target.update(zip(slots, weights.get(), strict=True))
        if trainable:
            tensors = _Enter.apply(anchor, self, list(trainable.values()))
            values.update(zip(trainable, tensors, strict=True))

    def run(self, values: dict[int, Tensor]) -> Sequence[Tensor]:
        stage, training = self._stage, torch.is_grad_enabled()
        hooked = training and (stage.body.replayed or self._shared.step.executable.offloads)
        inputs = [values[value] for value in stage.inputs]
        for value in stage.finished:
            del values[value]
        with self.saved.hooks() if hooked else nullcontext():
            outputs = list(self._code.forward(self, *inputs))
        if training:
            self.saved.finish()
        else:
            self.saved = SavedTensors(stage.body, Marks(), self._shared.step.executable.host)
            self.hold, self.track = self.saved.hold, self.saved.track
        self._weights = {p: w for p, w in self._weights.items() if p.bucket.regathered}
        for weights in self._weights.values():
            weights.free()
        tracked = [i for i, output in enumerate(outputs) if output.requires_grad]
        for i, output in zip(
            tracked, _Leave.apply(self, *(outputs[i] for i in tracked)), strict=True
        ):
            outputs[i] = output
        self.has_backward = bool(tracked)
        return outputs

    def resume(self) -> None:
        """Bring back what this stage's backward needs, and send for what the next one's does."""
        self._shared.free_regathered()
        self.saved.prefetch()
        self.start_gathers()
        for weights in self._weights.values():
            weights.get()
            self._shared.regathered.append(weights)
        if self._previous and self._previous.has_backward:
            self._previous.saved.prefetch()
            self._previous.start_gathers()
        with self._shared.own_randomness():
            self.saved.restore(partial(self._code.replay, self))

    def reduce(self, grads: Sequence[Tensor | None]) -> None:
        step, last = self._shared.step, self._shared.last
        self._shared.free_regathered()
        step.settle(last)
        for packing in step.executable.packings[self._k]:
            if packing.bucket.trainable:
                count = len(packing.bucket.members)
                step.gradients[self._k, packing].add(grads[:count], last)
                step.in_flight.append(step.gradients[self._k, packing])
                grads = grads[count:]


class _Root(torch.autograd.Function):
    """Comes before every stage, so its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, step: Step, last: bool) -> Tensor:
        ctx.step, ctx.last = step, last
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None, None]:
        ctx.step.settle(ctx.last)
        for gradients in ctx.step.gradients.values() if ctx.last else ():
            gradients.deliver()
        return None, None, None


class _Enter(torch.autograd.Function):
    """Hands a stage its trainable weights, and so receives all of their gradients at once."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, frame: Frame, weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.frame = frame
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        ctx.frame.reduce(grads)
        return None, None, None


class _Leave(torch.autograd.Function):
    """Passes a stage's outputs on, and so learns when its backward begins."""

    @staticmethod
    def forward(ctx: Any, frame: Frame, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.frame = frame
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.frame.resume()
        return None, *grads
