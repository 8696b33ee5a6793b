"""Runs batches through a sharded model."""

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
from shardplan.ir.sizes import BATCH, STEP_BATCH, Sizes
from shardplan.plan import Plan
from shardplan.program.binding import bind, training_graph
from shardplan.program.chunking import chunks_of
from shardplan.program.lower import lower
from shardplan.program.upgrade import unmatched_note, upgraded
from shardplan.runtime import misuse
from shardplan.runtime.batches import Batch, BatchRules, Usable
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.execution.constants import DeviceCopies
from shardplan.runtime.execution.evaluation import JoinedOutput, for_micro_batches
from shardplan.runtime.execution.executor import Executable, Run, Step
from shardplan.runtime.execution.input_gradients import InputGradients
from shardplan.runtime.execution.offload import HostLink, HostMemory, link_to_host
from shardplan.runtime.execution.pipeline import MicroBatchInputs, Pipeline, evaluate_in_turn
from shardplan.runtime.execution.script_backward import Pending, attached
from shardplan.runtime.memory_warnings import MemoryWarnings
from shardplan.runtime.traces.rebinding import rebind
from shardplan.runtime.traces.retracing import Retracer, warn
from shardplan.runtime.traces.variants import Form, Variant, Variants
from shardplan.sharding.factored import factorings
from shardplan.sharding.kernels.calls import interpret
from shardplan.sharding.layout import group_size
from shardplan.sharding.position import Rows
from shardplan.trace.inputs import Inputs
from shardplan.trace.tracer import LossFunction, Trace, trace
from shardplan.trace.trees import map_tree

_TO_EVALUATE = "For the loss alone, call the model itself: model(**batch)."


class Engine:
    def __init__(
        self, model: nn.Module, plan: Plan, traced: Trace, loss: LossFunction | None, ranks: Ranks
    ) -> None:
        plan = upgraded(plan, traced)
        self.model, self.plan, self.ranks = model, plan, ranks
        self.is_tracing = False
        self.data_axes = tuple(plan.mesh.data_axes)
        self.replicas = group_size(ranks.mesh, self.data_axes)
        self.step_rows = plan.config.batch.global_size // self.replicas
        self.micro_rows = self.step_rows // plan.micro_batches
        self.link: Callable[[], HostLink] = cache(lambda: link_to_host(ranks.device))
        self.host = cache(lambda: HostMemory(self.link()))
        self.absent = Absent()
        self._loss = loss
        self._constants = DeviceCopies(ranks.device)
        self._memory = MemoryWarnings(plan)
        self._rules = BatchRules.of(model, plan, traced, ranks)
        factoring = factorings(training_graph(plan, traced.graph), tuple(traced.inputs.batched))
        decisions = bind(plan, factoring.on(ranks.mesh))
        self.planned = Variant(traced, decisions, Form.of(traced.inputs.arguments))
        self.parameter_stages = lower(decisions).parameter_stages
        """The pipeline stages that hold each parameter."""
        self._variants = Variants(self.planned)

    def start_watching(self) -> None:
        """Call this once the model is sharded, with its modules in the modes that were traced."""
        self._retracer = Retracer(
            self.model, self.plan, self.planned, self._loss, self.ranks, self.absent, self._trace
        )
        self.parameters = dict(self.model.named_parameters())

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """This rank's, under their planned names."""
        return dict(self.model.named_parameters())

    def call(self, given: Mapping[str, Any]) -> Any:
        """What the model's own `forward` returns, for this rank's rows."""
        if self.ranks.pipeline_degree > 1 and torch.is_grad_enabled():
            raise InputError(
                "Under pipeline stages, train with model.forward_backward(**batch). Calling the "
                "model itself works only under torch.no_grad()."
            )
        batch = self.agree(given, self.micro_rows if torch.is_grad_enabled() else self.step_rows)
        sizes = self._sizes(batch, batch.shares)
        variant = self._for_outputs(self._variant(batch, [sizes], with_loss=False))
        graph = variant.decisions.factored.graph
        is_scalar = all(not graph.types[value].shape for value in graph.outputs)
        batch = self._runnable(variant, batch, [sizes], may_share=is_scalar)
        own_sizes = {**batch.lengths, BATCH: batch.shares[self._data_rank]}
        self._memory.check_outputs(graph, own_sizes, chunks_of(graph) > 1)
        if cut := self._for_micro_batches(variant, batch):
            variant, results = cut, self._evaluate_in_parts(cut, batch, own_sizes)
        elif torch.is_grad_enabled():
            results = self._forward_for_script(variant, batch)
        else:
            results = self._evaluate(variant, self._as_one(variant, batch))
        graph = variant.decisions.factored.graph

        def own_part(_: str, output: Operand) -> Tensor:
            tensor = results[output.index]
            for dim, size in enumerate(graph.types[graph.outputs[output.index]].shape):
                length = batch.own_lengths.get(repr(size), tensor.shape[dim])
                tensor = tensor if length == tensor.shape[dim] else tensor.narrow(dim, 0, length)
            return tensor

        return map_tree(variant.trace.output, Operand, own_part)

    def forward_backward(self, given: Mapping[str, Any], *, stand_in: bool = False) -> Tensor:
        """With `stand_in`, a model that returns no loss trains on the one it was priced with."""
        if torch.is_inference_mode_enabled():
            raise InputError(f"forward_backward cannot run under inference_mode. {_TO_EVALUATE}")
        if not torch.is_grad_enabled():
            warn(f"forward_backward adds to the gradients even under no_grad. {_TO_EVALUATE}")
        with torch.enable_grad():
            return self.run_step(self.agree(given, self.step_rows), stand_in=stand_in)

    def run_step(self, batch: Batch, *, stand_in: bool = False) -> Tensor:
        """`forward_backward` for a batch that the ranks have agreed on. It reads no values."""
        sizes = self._cut(batch, self.micro_rows)
        variant = self._variant(batch, sizes, with_loss=True)
        batch = self._runnable(variant, batch, sizes, may_share=True)
        misuse.refuse_untrainable(variant, self.planned, len(sizes), stand_in)
        executable = self.executable(variant, False)
        self._memory.check_kept_gradients(executable, self.parameters)
        gradients = InputGradients(executable, batch)
        inputs = self._micro_batches(variant, batch, self.micro_rows, gradients)
        if self.ranks.pipeline_degree > 1:
            variant.pipeline = variant.pipeline or Pipeline(executable)
            loss = variant.pipeline.train(self.parameters, inputs)
        else:
            loss = self._train(executable, variant, inputs)
        gradients.backward()
        return loss

    def agree(self, given: Mapping[str, Any], most_rows: int) -> Batch:
        """All the checks of a call, with which the ranks settle what to run."""
        mode = "train" if self.model.training else "eval", torch.is_grad_enabled()
        problem = misuse.gradient_hook(self.parameters)
        if self.ranks.pipeline_degree > 1 and torch.is_grad_enabled():
            problem = problem or misuse.freezing_under_stages(self.parameters, self.planned)
        return self._rules.agree(given, most_rows, mode, problem, self._usable)

    def executable(self, variant: Variant, with_outputs: bool) -> Executable:
        if with_outputs not in variant.executables:
            program = lower(variant.decisions, with_outputs=with_outputs)
            if self.ranks.pipeline_degree > 1:
                misuse.refuse_strays(program, self.parameter_stages)
            objects, compiled = variant.trace.objects, self.plan.config.train.compile
            executable = Executable(program, objects, self.ranks, self.host, compiled)
            variant.executables[with_outputs] = executable
        return variant.executables[with_outputs]

    # Choosing a trace.

    def _usable(self, arguments: Mapping[str, Any]) -> Usable:
        self._retracer.note_arguments(arguments)
        return self._variants.usable(frozenset(arguments), self._retracer.trainable())

    def _variant(self, batch: Batch, sizes: Sequence[Sizes], with_loss: bool) -> Variant:
        variant = self._variants.find(batch.usable, Form.of(batch.arguments), sizes, with_loss)
        if variant is None:
            variant = self._retracer.retrace(self._variants, batch, sizes, with_loss)
            self._variants.add(variant)
            if torch.is_grad_enabled():
                self._memory.check_unfrozen(self.parameters, self.planned.trace.graph)
            # Evaluation, and a call without labels, leave out planned ops as a matter of course.
            is_training = self.model.training and torch.is_grad_enabled() and variant.trace.has_loss
            note = is_training and unmatched_note(self.plan, variant.decisions)
            if note and sum(batch.shares) > 1:  # One row has nothing to split, and needs little.
                warn(note)
        return variant

    def _trace(self, inputs: Inputs, **options: Any) -> Trace:
        config = self.plan.config
        options |= {"precision": config.train.precision, "on_cuda": not config.cluster.is_cpu}
        self.is_tracing, wants_grad = True, torch.is_grad_enabled()
        try:
            # The trace may serve later calls that train, so it must know what is differentiable.
            with torch.inference_mode(False), torch.set_grad_enabled(wants_grad):
                return trace(self.model, inputs, with_reads=True, **options)
        finally:
            self.is_tracing = False

    def _for_outputs(self, variant: Variant) -> Variant:
        """A graph with a chunked loss has no logits, so it serves only if none are returned."""
        graph, chunked = variant.trace.graph, variant.decisions.factored.graph
        if chunked is graph:
            return variant
        if "outputs" not in variant.relatives:
            if set(graph.outputs) == {graph.loss} and chunked.loss is not None:
                graph = replace(chunked, outputs=(chunked.loss,) * len(graph.outputs))
            decisions = rebind(
                self.plan, self.planned.decisions, graph, variant.trace.inputs.batched
            )
            variant.relatives["outputs"] = replace(variant, decisions=decisions)
        return variant.relatives["outputs"] or variant

    def _for_micro_batches(self, whole: Variant, batch: Batch) -> Variant | None:
        """A variant that gives the outputs of `whole` in parts, if they are needed and exact."""
        if max(batch.shares) <= self.micro_rows:
            return None
        sizes = [self._sizes(batch, batch.shares), *self._cut(batch, self.micro_rows)]
        cut = _separated(whole)
        if cut and not all(map(cut.holds_for, sizes)):
            cut = _separated(self._for_outputs(self._variant(batch, sizes, with_loss=False)))
        if cut and all(map(cut.holds_for, sizes)):
            return cut
        self._memory.check_uncut(math.ceil(max(batch.shares) / self.micro_rows))
        return None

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

    # Cutting a batch.

    @property
    def _data_rank(self) -> int:
        return self.ranks.position.index(self.data_axes)

    def _sizes(self, batch: Batch, shares: list[int]) -> dict[str, Any]:
        return {**batch.lengths, BATCH: Rows(shares, self.data_axes), STEP_BATCH: sum(batch.shares)}

    def _cut(self, batch: Batch, rows: int) -> list[dict[str, Any]]:
        """The sizes of each micro-batch, in which a rank has at most `rows`."""
        full = min(batch.shares) // rows
        # Those in which every rank has all its rows are alike, and with many ranks they are many.
        cuts = [self._sizes(batch, [rows] * self.replicas)] * full
        for start in range(full * rows, max(batch.shares), rows):
            cuts.append(self._sizes(batch, [min(max(n - start, 0), rows) for n in batch.shares]))
        return cuts

    def _micro_batches(
        self, variant: Variant, batch: Batch, rows: int, gradients: InputGradients | None = None
    ) -> list[MicroBatchInputs]:
        counts, numbers = self._counts(variant, batch), variant.numbers

        def values(part: slice) -> dict[int, Tensor]:
            found = self._on_device(batch, variant, part) | counts
            return gradients.attach(found, part) if gradients else found

        return [
            MicroBatchInputs(
                partial(values, slice(i * rows, (i + 1) * rows)),
                sizes | numbers,
                batch.seed + i * rows,
                sizes[BATCH] / sizes[STEP_BATCH],
            )
            for i, sizes in enumerate(self._cut(batch, rows))
        ]

    def _as_one(
        self, variant: Variant, batch: Batch, gradients: InputGradients | None = None
    ) -> MicroBatchInputs:
        return self._micro_batches(variant, batch, max(batch.shares), gradients)[0]

    def _on_device(self, batch: Batch, variant: Variant, rows: slice) -> dict[int, Tensor]:
        """Some rows of the inputs, the buffers and the constants."""
        graph, device = variant.trace.graph, self.ranks.device
        batched = variant.decisions.factored.batched
        tensors = {
            value: batch.tensors[name][rows] if name in batched else batch.tensors[name]
            for name, value in graph.inputs.items()
        }
        for name, constant in variant.constants.items():
            tensors[graph.constants[name]] = self._constants.on_device(constant)
        for name, value in graph.buffers.items():
            buffer = self.model.get_buffer(name)
            # Backward must see the value that forward saw.
            tensors[value] = buffer.clone() if name in graph.updates else buffer
        return {
            value: tensor.detach().to(
                device, getattr(torch, graph.types[value].dtype), non_blocking=device.type == "cuda"
            )
            for value, tensor in tensors.items()
            if graph.consumers.get(value) or value in graph.outputs
        }

    def _counts(self, variant: Variant, batch: Batch) -> dict[int, Tensor]:
        """Sums of the inputs over the whole step, such as the number of labelled tokens."""
        counts = variant.decisions.factored.batching.counts
        if not counts:
            return {}
        rows, total = batch.shares[self._data_rank], sum(batch.shares)
        sizes = {**batch.lengths, **variant.numbers, BATCH: rows}
        given, graph = (
            self._on_device(batch, variant, slice(None)),
            variant.decisions.factored.graph,
        )
        found = interpret(graph, counts, given, sizes, self.ranks.device, variant.trace.objects)
        totals = {}
        for (value, is_mean), count in zip(counts.items(), found, strict=True):
            if is_mean:
                count = count * (rows / total) if rows else torch.zeros_like(count)
            totals[value] = (
                self.ranks.all_reduce(count, self.data_axes)() if self.replicas > 1 else count
            )
        return totals

    # Running.

    def _train(
        self, executable: Executable, variant: Variant, inputs: list[MicroBatchInputs]
    ) -> Tensor:
        step, losses = Step(executable, self.parameters), []
        for each in inputs:
            with torch.enable_grad():
                run, (loss, *updates) = self._forward(step, variant, each, each is inputs[-1])
            run.backward([torch.full_like(loss, each.weight), *(None for _ in updates)])
            losses.append(loss.to(torch.promote_types(loss.dtype, torch.float32)) * each.weight)
        step.deliver()
        return torch.stack(losses).sum()

    def _forward_for_script(self, variant: Variant, batch: Batch) -> list[Tensor]:
        """The outputs, on which the script then calls `backward`."""
        executable, graph = self.executable(variant, True), variant.decisions.factored.graph
        self._memory.check_kept_gradients(executable, self.parameters)
        # The script may fill its input tensors again before that.
        device = self.ranks.device
        copies = {k: t.clone() if t.device == device else t for k, t in batch.tensors.items()}
        batch = replace(batch, tensors=copies)
        step, gradients = Step(executable, self.parameters), InputGradients(executable, batch)
        run, results = self._forward(step, variant, self._as_one(variant, batch, gradients), True)
        tracked = [i for i, v in enumerate(graph.outputs) if graph.types[v].differentiable]
        if not tracked:
            return results
        reached = executable.program.reaches_gradient
        trained = {n: p for n, p in self.parameters.items() if graph.parameters[n] in reached}
        read_again = {name: p for name, p in trained.items() if p.dim() > 1}
        for name, value in graph.buffers.items():
            if name not in graph.updates and graph.consumers.get(value):
                read_again[name] = self.model.get_buffer(name)
        pending = Pending(run, step, gradients, list(trained.values()), read_again)
        return attached(pending, results, tracked)

    def _evaluate_in_parts(self, variant: Variant, batch: Batch, own_sizes: Sizes) -> list[Tensor]:
        factored = variant.decisions.factored
        outputs = [JoinedOutput(factored, value, own_sizes) for value in factored.graph.outputs]
        for inputs in self._micro_batches(variant, batch, self.micro_rows):
            for output, part in zip(outputs, self._evaluate(variant, inputs), strict=False):
                output.add(part, inputs.sizes)
                del part
        return [output.result() for output in outputs]

    def _evaluate(self, variant: Variant, inputs: MicroBatchInputs) -> list[Tensor]:
        executable = self.executable(variant, with_outputs=True)
        if self.ranks.pipeline_degree > 1:
            return evaluate_in_turn(executable, self.parameters, inputs)
        return self._forward(Step(executable, self.parameters), variant, inputs, last=True)[1]

    def _forward(
        self, step: Step, variant: Variant, given: MicroBatchInputs, last: bool
    ) -> tuple[Run, list[Tensor]]:
        leg = step.executable.program.virtual_stages[0]
        run = Run(step, leg, given.values(), given.sizes, given.seed, last)
        results, updates = run.forward(), variant.trace.graph.updates
        with torch.no_grad():
            for name, value in zip(updates, results[len(results) - len(updates) :], strict=True):
                self.model.get_buffer(name).copy_(value)
        return run, results


def _separated(variant: Variant) -> Variant | None:
    if "parts" not in variant.relatives:
        factored = for_micro_batches(variant.decisions.factored)
        decisions = factored and replace(variant.decisions, factored=factored)
        variant.relatives["parts"] = replace(variant, decisions=decisions) if decisions else None
    return variant.relatives["parts"]
