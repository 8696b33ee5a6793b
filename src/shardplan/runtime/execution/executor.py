"""Runs this rank's list of passes and messages, which `program.schedule` makes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.program.pipeline import Pass, Pipeline
from shardplan.program.schedule import Message, consumer, producer, schedules
from shardplan.runtime.execution.executable import Executable
from shardplan.runtime.execution.frame import MicroBatch
from shardplan.runtime.execution.messages import (
    Mailbox,
    broadcast_from_last_stage,
    results_on_every_stage,
    summing_tied_gradients,
)
from shardplan.runtime.execution.passes import InFlight, StepState

OnResults = Callable[[list[Tensor]], None]
"""Is given the program's results for each micro-batch, on the last pipeline stage."""


def train(
    executable: Executable,
    parameters: Mapping[str, Any],
    micro_batches: Sequence[MicroBatch],
    on_results: OnResults,
) -> Tensor:
    """Add the step's gradients to the parameters' own, and return its loss on every stage."""
    decisions, ranks = executable.program.decisions, executable.ranks
    step = StepState(executable, parameters)
    executor = _Executor(step, decisions.pipeline, micro_batches, on_results)
    with summing_tied_gradients(executable, parameters), torch.enable_grad():
        executor.run()
        step.deliver()
    if executor.losses:
        loss = torch.stack(executor.losses).sum()
    else:
        graph = decisions.factored.graph
        dtype = getattr(torch, graph.types[executable.program.segments[-1].outputs[0]].dtype)
        loss = torch.empty((), dtype=_at_least_fp32(dtype), device=ranks.device)
    broadcast_from_last_stage(ranks, loss)
    return loss


def evaluate(
    executable: Executable, parameters: Mapping[str, Any], micro_batch: MicroBatch
) -> list[Tensor]:
    """One forward pass, under `no_grad`. Every stage gets the program's results."""
    pipeline = executable.program.decisions.pipeline._replace(schedule="forward-only")
    results: list[Tensor] = []
    _Executor(StepState(executable, parameters), pipeline, [micro_batch], results.extend).run()
    if pipeline.stages == 1:
        return results
    return results_on_every_stage(executable, micro_batch.sizes, results)


class _Executor:
    def __init__(
        self,
        step: StepState,
        pipeline: Pipeline,
        micro_batches: Sequence[MicroBatch],
        on_results: OnResults,
    ) -> None:
        self._step, self._pipeline, self._micro_batches = step, pipeline, micro_batches
        self._virtual_stages, self._on_results = step.executable.program.virtual_stages, on_results
        self._mailbox = Mailbox(step.executable, micro_batches)
        self._in_flight: dict[tuple[int, int], InFlight] = {}
        self._result_gradients: dict[int, list[Tensor | None]] = {}
        self.losses: list[Tensor] = []
        """Each micro-batch's part of the step's loss, on the last stage."""

    def run(self) -> None:
        stage = self._step.executable.ranks.stage
        for item in schedules(self._pipeline, len(self._micro_batches))[stage]:
            if isinstance(item, Message):
                self._mailbox.perform(item)
            elif item.direction == "forward":
                self._forward(item)
            else:
                self._backward(item)

    def _forward(self, each: Pass) -> None:
        virtual_stage = self._virtual_stages[each.virtual_stage]
        micro_batch = self._micro_batches[each.micro_batch]
        is_last = each.micro_batch == len(self._micro_batches) - 1
        flight = InFlight(self._step, virtual_stage, micro_batch, is_last)
        outputs = flight.forward_pass(self._mailbox.take(producer(each, self._pipeline)))
        if flight.ends_the_model:
            self._on_results(outputs)
        else:
            self._mailbox.put(each, dict(zip(virtual_stage.sent, outputs, strict=True)))
        if not torch.is_grad_enabled():
            return
        self._in_flight[each.virtual_stage, each.micro_batch] = flight
        if flight.ends_the_model:
            loss, *others = outputs
            self.losses.append(loss.to(_at_least_fp32(loss.dtype)) * micro_batch.weight)
            gradients = [torch.full_like(loss, micro_batch.weight), *(None for _ in others)]
            self._result_gradients[each.micro_batch] = gradients

    def _backward(self, each: Pass) -> None:
        flight = self._in_flight.pop((each.virtual_stage, each.micro_batch))
        if flight.ends_the_model:
            given = self._result_gradients.pop(each.micro_batch)
        else:
            sent = self._virtual_stages[each.virtual_stage].sent
            given = list(map(self._mailbox.take(producer(each, self._pipeline)).get, sent))
        gradients = flight.backward_pass(given)
        if consumer(each, self._pipeline):
            self._mailbox.put(each, gradients)


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
