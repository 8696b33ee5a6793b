"""Runs a program's actions in order, with each one's traffic started an action ahead.

Every segment has an autograd graph of its own, and backward is called on one at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.ir.sizes import Sizes
from shardplan.program.buckets import buckets_of
from shardplan.program.groups import groups_used
from shardplan.program.lower import Program
from shardplan.program.virtual_stages import SegmentRun, VirtualStage
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.execution.codegen import generate
from shardplan.runtime.execution.frame import Frame, MicroBatch
from shardplan.runtime.execution.gradients import Gradients, GradientsInPlace, gradients_for
from shardplan.runtime.execution.heap import keep_freed_memory
from shardplan.runtime.execution.offload import HostMemory
from shardplan.runtime.execution.parameters import Packing, Weights
from shardplan.sharding.kernels.calls import Objects
from shardplan.sharding.layout import group_size, real_axes


class Executable:
    """A program made ready for one rank. All ranks make theirs together."""

    def __init__(
        self,
        program: Program,
        objects: Objects,
        ranks: Ranks,
        host: Callable[[], HostMemory],
        compiled: bool,
    ) -> None:
        ranks.groups.prepare(groups_used(program))
        self.program, self.ranks, self.host = program, ranks, host
        self.segments = {
            k: program.segments[k]
            for leg in program.virtual_stages_on(ranks.stage)
            for k in leg.segments
        }
        firsts = {segment.body: segment for segment in reversed(self.segments.values())}
        self.code = {
            body: generate(program, segment, objects, compiled) for body, segment in firsts.items()
        }
        packing = cache(partial(Packing, ranks=ranks))
        self.packings = {
            k: list(map(packing, buckets_of(program, segment, ranks.backend)))
            for k, segment in self.segments.items()
        }
        self.offloads = "offload" in program.decisions.policies.values()
        if not ranks.backend.is_cuda:
            keep_freed_memory()


class Step:
    """One or more micro-batches whose gradients are delivered together."""

    def __init__(self, executable: Executable, parameters: Mapping[str, Any]) -> None:
        self.executable = executable
        names = executable.program.decisions.factored.parameter_names
        self._parameters = {
            (k, packing): [
                parameters[names[segment.inputs[m.slot]]] for m in packing.bucket.members
            ]
            for k, segment in executable.segments.items()
            for packing in executable.packings[k]
        }
        self._held: dict[tuple[int, Packing], Weights] = {}
        self._gradients = {
            key: gradients_for(key[1], members, executable.ranks)
            for key, members in self._parameters.items()
            if key[1].bucket.trainable
        }
        self._in_flight: list[Gradients | GradientsInPlace] = []
        self._leaving: Callable[[], None] = lambda: None

    def weights(self, k: int, for_the_last_time: bool) -> dict[Packing, Weights]:
        found = {}
        for packing in self.executable.packings[k]:
            key = k, packing
            held = self._held.pop(key, None)
            found[packing] = held or Weights(packing, self._parameters[key], self.executable.ranks)
            if packing.bucket.residency != "per_use" and not for_the_last_time:
                self._held[key] = found[packing]
        return found

    def end_action(self, leave: Callable[[], None]) -> None:
        """What the action before this one offloaded has had its time to leave."""
        self._leaving()
        self._leaving = leave

    def reduce(self, k: int, gradients: dict[int, Tensor], last: bool) -> None:
        """Take a segment's weights' gradients out of `gradients`, and start to reduce them."""
        self.settle(last)
        inputs = self.executable.segments[k].inputs
        for packing in self.executable.packings[k]:
            if packing.bucket.trainable:
                own = [gradients.pop(inputs[m.slot], None) for m in packing.bucket.members]
                self._gradients[k, packing].add(own, last)
                self._in_flight.append(self._gradients[k, packing])

    def settle(self, last: bool) -> None:
        while self._in_flight:
            self._in_flight.pop(0).settle(last)

    def deliver(self) -> None:
        for gradients in self._gradients.values():
            gradients.deliver()


class Run:
    """One micro-batch's way through one leg, there and back."""

    def __init__(
        self,
        step: Step,
        leg: VirtualStage,
        values: dict[int, Tensor],
        sizes: Sizes,
        seed: int,
        last: bool,
    ) -> None:
        """`values` has the inputs, buffers and counts, and what the leg receives. Backward adds to
        the `.grad` of an input that has one."""
        executable = step.executable
        self._step, self._leg, self._values, self._last = step, leg, values, last
        self._shared = MicroBatch(
            executable.ranks, executable.host, sizes, seed, executable.offloads
        )
        self._training = torch.is_grad_enabled()
        self._is_final = leg is executable.program.virtual_stages[-1]
        self._frames: dict[int, Frame] = {}
        self._gradients: dict[int, Tensor] = {}
        graph = executable.program.decisions.factored.graph
        given = (value for value in graph.inputs.values() if value in values)
        self._input_grads = {v: grad for v in given if (grad := values[v].grad) is not None}

    def forward(self) -> list[Tensor]:
        """What the leg sends on or, for the last leg, the program's results."""
        results = self._perform(self._leg.forward)
        sent = [self._values[value] for value in self._leg.sent]
        for value in self._leg.released:
            del self._values[value]
        return results if self._is_final else sent

    def backward(self, given: list[Tensor | None]) -> list[Tensor | None]:
        """From the gradients of what `forward` returned, those of what the leg received.

        `given` is emptied, so that each gradient is freed as soon as it is used.
        """
        if self._is_final:
            # The gradient of a replicated value is partial.
            mesh = self._shared.ranks.mesh
            count = group_size(mesh, real_axes(mesh))
            self._frames[self._leg.segments[-1]].given = [
                grad if grad is None or count == 1 else grad / count for grad in given
            ]
        else:
            pairs = zip(self._leg.sent, given, strict=True)
            self._gradients = {value: grad for value, grad in pairs if grad is not None}
            del pairs
        given.clear()
        self._perform(self._leg.backward)
        self._step.settle(self._last)
        for value, total in self._input_grads.items():
            if value in self._gradients:
                total.add_(self._gradients.pop(value))
        return [self._gradients.pop(value, None) for value in self._leg.received]

    def _perform(self, actions: Sequence[SegmentRun]) -> list[Tensor]:
        results: list[Tensor] = []
        with self._isolated():
            following: Frame | None = self._frame(actions[0])
            for position, action in enumerate(actions):
                assert following is not None
                frame, following = following, None
                if action.kind == "backward":
                    frame.resume()
                else:
                    frame.enter(self._values)
                if position + 1 < len(actions):
                    following = self._prepare(actions[position + 1])
                if action.kind == "backward":
                    self._run_backward(frame, action)
                else:
                    results = self._run_forward(frame, action)
        return results

    def _frame(self, action: SegmentRun) -> Frame:
        k, executable = action.segment, self._step.executable
        if action.kind == "backward":
            return self._frames[k]
        is_final_use = self._last and (action.kind == "forward" or not self._training)
        segment, weights = executable.segments[k], self._step.weights(k, is_final_use)
        frame = Frame(
            self._shared, executable.program, segment, executable.code[segment.body], weights
        )
        if action.kind == "forward" and self._training:
            self._frames[k] = frame
        return frame

    def _prepare(self, action: SegmentRun) -> Frame:
        """Send for what the next action needs."""
        frame = self._frame(action)
        frame.start_gathers()
        if action.kind == "backward":
            frame.saved.prefetch()
        return frame

    def _run_forward(self, frame: Frame, action: SegmentRun) -> list[Tensor]:
        segment, values = frame.segment, self._values
        inputs = [values[value] for value in segment.inputs]
        for value in action.dropped:
            values.pop(value, None)
        with torch.set_grad_enabled(self._training):
            outputs = frame.run(inputs, saves=self._training and action.kind == "forward")
        if not action.back_to_back:
            frame.free_weights()
        self._step.end_action(frame.saved.leave)
        if segment is self._step.executable.program.segments[-1]:
            return outputs
        made = zip(segment.outputs, outputs, strict=True)
        values.update((value, tensor) for value, tensor in made if value not in action.dropped)
        return []

    def _run_backward(self, frame: Frame, action: SegmentRun) -> None:
        del self._frames[action.segment]
        frame.run_backward(self._gradients)
        self._step.end_action(lambda: None)
        self._step.reduce(action.segment, self._gradients, self._last)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Random ops are seeded one by one. The script's generator must not notice, and the
        script's autocast must not reach ops whose casts are already written out."""
        generator = self._shared.generator
        state = generator.get_state()
        try:
            with torch.autocast(self._shared.ranks.device.type, enabled=False):
                yield
        finally:
            generator.set_state(state)
