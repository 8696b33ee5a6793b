"""Takes a call of a sharded model through its steps.

The ranks agree on the batch (`batches`), a trace is chosen for it (`traces`), it is cut
(`micro_batches`), and the trace's program runs (`execution`).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.checkpoint.materialize import Absent
from shardplan.errors import InputError
from shardplan.ir.graph import Operand
from shardplan.ir.sizes import BATCH, Sizes
from shardplan.plan import Plan
from shardplan.program.binding import bind, training_graph
from shardplan.program.chunking import chunks_of
from shardplan.program.lower import lower
from shardplan.program.upgrade import upgraded
from shardplan.runtime import misuse
from shardplan.runtime.batches import Batch, BatchRules
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.execution.evaluation import JoinedOutput
from shardplan.runtime.execution.executable import Executable
from shardplan.runtime.execution.executor import evaluate, train
from shardplan.runtime.execution.frame import MicroBatch
from shardplan.runtime.execution.input_gradients import InputGradients
from shardplan.runtime.execution.offload import HostLink, HostMemory, link_to_host
from shardplan.runtime.execution.passes import InFlight, StepState
from shardplan.runtime.execution.script_backward import AwaitingBackward, attached
from shardplan.runtime.memory_warnings import MemoryWarnings
from shardplan.runtime.micro_batches import BatchCutter
from shardplan.runtime.traces.chooser import TraceChooser
from shardplan.runtime.traces.retracing import warn
from shardplan.runtime.traces.variants import Form, Variant
from shardplan.sharding.factored import factorings
from shardplan.trace.tracer import LossFunction, Trace
from shardplan.trace.trees import map_tree

_TO_EVALUATE = "For the loss alone, call the model itself: model(**batch)."


class Engine:
    def __init__(
        self, model: nn.Module, plan: Plan, traced: Trace, loss: LossFunction | None, ranks: Ranks
    ) -> None:
        plan = upgraded(plan, traced)
        self.model, self.plan, self.ranks = model, plan, ranks
        self.link: Callable[[], HostLink] = cache(lambda: link_to_host(ranks.device))
        self.host = cache(lambda: HostMemory(self.link()))
        self.absent = Absent()
        self._loss = loss
        self._memory = MemoryWarnings(plan)
        self._rules = BatchRules.of(model, plan, traced, ranks)
        factoring = factorings(training_graph(plan, traced.graph), tuple(traced.inputs.batched))
        decisions = bind(plan, factoring.on(ranks.mesh))
        self.planned = Variant(traced, decisions, Form.of(traced.inputs.arguments))
        self.parameter_stages = lower(decisions).parameter_stages
        """The pipeline stages that hold each parameter."""
        self.cutter = BatchCutter(model, plan, ranks)
        self.traces = TraceChooser(model, plan, self.planned, self._memory)

    def start_watching(self) -> None:
        """Call this once the model is sharded, with its modules in the modes that were traced."""
        self.traces.start_watching(self._loss, self.ranks, self.absent)
        self.parameters = dict(self.model.named_parameters())

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """This rank's, under their planned names."""
        return dict(self.model.named_parameters())

    def call(self, given: Mapping[str, Any]) -> Any:
        """What the model's own `forward` returns, for this rank's rows."""
        cutter, wants_grad = self.cutter, torch.is_grad_enabled()
        if self.ranks.pipeline_degree > 1 and wants_grad:
            raise InputError(
                "Under pipeline stages, train with model.forward_backward(**batch). Calling the "
                "model itself works only under torch.no_grad()."
            )
        batch = self.agree(given, cutter.micro_rows if wants_grad else cutter.step_rows)
        sizes = [cutter.whole_sizes(batch)]
        variant = self.traces.for_outputs(batch, sizes)
        graph = variant.decisions.factored.graph
        is_scalar = all(not graph.types[value].shape for value in graph.outputs)
        batch = self._runnable(variant, batch, sizes, may_share=is_scalar)
        own_sizes = {**batch.lengths, BATCH: batch.shares[cutter.data_rank]}
        self._memory.check_outputs(graph, own_sizes, chunks_of(graph) > 1)
        if wants_grad:
            results = self._forward_for_script(variant, batch)
        elif cut := self._in_parts(variant, batch):
            variant, results = cut, self._evaluate_in_parts(cut, batch, own_sizes)
        else:
            results = self._evaluate(variant, cutter.uncut(variant, batch))
        return _as_forward_returns_them(results, variant, batch)

    def forward_backward(self, given: Mapping[str, Any], *, surrogate: bool = False) -> Tensor:
        """With `surrogate`, a model that returns no loss trains on the one it was priced with."""
        if torch.is_inference_mode_enabled():
            raise InputError(f"forward_backward cannot run under inference_mode. {_TO_EVALUATE}")
        if not torch.is_grad_enabled():
            warn(f"forward_backward adds to the gradients even under no_grad. {_TO_EVALUATE}")
        with torch.enable_grad():
            return self.run_step(self.agree(given, self.cutter.step_rows), surrogate=surrogate)

    def run_step(self, batch: Batch, *, surrogate: bool = False) -> Tensor:
        """`forward_backward` for a batch that the ranks have agreed on. It reads no values."""
        sizes = self.cutter.micro_batch_sizes(batch)
        variant = self.traces.for_loss(batch, sizes)
        batch = self._runnable(variant, batch, sizes, may_share=True)
        misuse.refuse_untrainable(variant, self.planned, len(sizes), surrogate)
        executable = self.executable(variant, with_outputs=False)
        self._memory.check_kept_gradients(executable, self.parameters)
        gradients = InputGradients(executable, batch)
        micro_batches = self.cutter.cut(variant, batch, gradients)
        update_buffers = partial(self._update_buffers, variant)
        loss = train(executable, self.parameters, micro_batches, update_buffers)
        gradients.backward()
        return loss

    def agree(self, given: Mapping[str, Any], most_rows: int) -> Batch:
        """All the checks of a call, with which the ranks settle what to run."""
        mode = "train" if self.model.training else "eval", torch.is_grad_enabled()
        problem = misuse.gradient_hook(self.parameters)
        if self.ranks.pipeline_degree > 1 and torch.is_grad_enabled():
            problem = problem or misuse.freezing_under_stages(self.parameters, self.planned)
        return self._rules.agree(given, most_rows, mode, problem, self.traces.usable)

    def executable(self, variant: Variant, with_outputs: bool) -> Executable:
        if with_outputs not in variant.executables:
            program = lower(variant.decisions, with_outputs=with_outputs)
            if self.ranks.pipeline_degree > 1:
                misuse.refuse_strays(program, self.parameter_stages)
            objects, compiled = variant.trace.objects, self.plan.config.train.compile
            executable = Executable(program, objects, self.ranks, self.host, compiled)
            variant.executables[with_outputs] = executable
        return variant.executables[with_outputs]

    def _runnable(
        self, variant: Variant, batch: Batch, sizes: Sequence[Sizes], may_share: bool
    ) -> Batch:
        is_uneven = variant.has_fixed_rows and len(set(batch.shares)) > 1
        if is_uneven and may_share and sum(batch.shares) == 1:
            # A graph for exactly one row has no dim to split, so every rank runs that row.
            batch, is_uneven = self._rules.with_only_row_everywhere(batch), False
        if is_uneven or not all(map(variant.holds_for, sizes)):
            raise InputError(
                "The model's code depends on the exact batch size or length, and cannot run this "
                f"batch ({batch.shares} rows per data rank). Use drop_last=True in the loader."
            )
        return batch

    def _forward_for_script(self, variant: Variant, batch: Batch) -> list[Tensor]:
        """The outputs, on which the script then calls `backward`."""
        executable, graph = self.executable(variant, True), variant.decisions.factored.graph
        self._memory.check_kept_gradients(executable, self.parameters)
        # The script may fill its input tensors again before that.
        device = self.ranks.device
        copies = {k: t.clone() if t.device == device else t for k, t in batch.tensors.items()}
        batch = replace(batch, tensors=copies)
        step, gradients = StepState(executable, self.parameters), InputGradients(executable, batch)
        (whole_model,) = executable.program.virtual_stages
        micro_batch = self.cutter.uncut(variant, batch, gradients)
        flight = InFlight(step, whole_model, micro_batch, is_last=True)
        results = flight.forward_pass({})
        self._update_buffers(variant, results)
        tracked = [i for i, v in enumerate(graph.outputs) if graph.types[v].differentiable]
        if not tracked:
            return results
        reached = executable.program.reaches_gradient
        trained = {n: p for n, p in self.parameters.items() if graph.parameters[n] in reached}
        read_again = {name: p for name, p in trained.items() if p.dim() > 1}
        for name, value in graph.buffers.items():
            if name not in graph.updates and graph.consumers.get(value):
                read_again[name] = self.model.get_buffer(name)
        pending = AwaitingBackward(flight, step, gradients, list(trained.values()), read_again)
        return attached(pending, results, tracked)

    def _in_parts(self, whole: Variant, batch: Batch) -> Variant | None:
        """The variant with which to evaluate more rows than one micro-batch has."""
        cutter = self.cutter
        if max(batch.shares) <= cutter.micro_rows:
            return None
        sizes = [cutter.whole_sizes(batch), *cutter.micro_batch_sizes(batch)]
        cut = self.traces.for_outputs_in_parts(whole, batch, sizes)
        if cut is None:
            self._memory.check_uncut(math.ceil(max(batch.shares) / cutter.micro_rows))
        return cut

    def _evaluate_in_parts(self, variant: Variant, batch: Batch, own_sizes: Sizes) -> list[Tensor]:
        factored = variant.decisions.factored
        outputs = [JoinedOutput(factored, value, own_sizes) for value in factored.graph.outputs]
        for micro_batch in self.cutter.cut(variant, batch):
            for output, part in zip(outputs, self._evaluate(variant, micro_batch), strict=False):
                output.add(part, micro_batch.sizes)
                del part
        return [output.result() for output in outputs]

    def _evaluate(self, variant: Variant, micro_batch: MicroBatch) -> list[Tensor]:
        executable = self.executable(variant, with_outputs=True)
        results = evaluate(executable, self.parameters, micro_batch)
        self._update_buffers(variant, results)
        return results

    @torch.no_grad()
    def _update_buffers(self, variant: Variant, results: list[Tensor]) -> None:
        """A program's last results are the buffers' new values."""
        updates = variant.trace.graph.updates
        for name, value in zip(updates, results[len(results) - len(updates) :], strict=True):
            self.model.get_buffer(name).copy_(value)


def _as_forward_returns_them(results: list[Tensor], variant: Variant, batch: Batch) -> Any:
    """In the model's own structure, and without the padding that evened out the ranks' lengths."""
    graph = variant.decisions.factored.graph

    def own_part(_: str, output: Operand) -> Tensor:
        tensor = results[output.index]
        for dim, size in enumerate(graph.types[graph.outputs[output.index]].shape):
            length = batch.own_lengths.get(repr(size), tensor.shape[dim])
            if length != tensor.shape[dim]:
                tensor = tensor.narrow(dim, 0, length)
        return tensor

    return map_tree(variant.trace.output, Operand, own_part)
