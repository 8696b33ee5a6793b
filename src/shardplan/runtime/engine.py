"""Runs batches through a sharded model."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.errors import InputError
from shardplan.graph.ir import Graph, Operand
from shardplan.graph.sizes import BATCH, STEP_BATCH, Sizes
from shardplan.kernels.calls import interpret
from shardplan.plan import Plan
from shardplan.program.binding import bind, training_graph
from shardplan.program.decisions import Decisions
from shardplan.program.lower import Program, lower
from shardplan.program.upgrade import upgraded
from shardplan.runtime.batches import Batch, BatchRules
from shardplan.runtime.constants import DeviceCopies
from shardplan.runtime.executor import Executable, Run, Step, attached
from shardplan.runtime.host import HostMemory, Link, link_to_host
from shardplan.runtime.materialize import Absent
from shardplan.runtime.pipeline import MicroBatchInputs, Pipeline, evaluate_in_turn
from shardplan.runtime.ranks import Ranks
from shardplan.spmd.factored import factorings
from shardplan.spmd.layout import group_size
from shardplan.spmd.position import Rows
from shardplan.torch_private import has_backward_hooks
from shardplan.trace.inputs import Inputs
from shardplan.trace.tracer import LossFunction, Trace, trace
from shardplan.trace.trees import map_tree


@dataclass
class Variant:
    """The model traced in one mode, for one form of batch."""

    trace: Trace
    decisions: Decisions
    executables: dict[bool, Executable] = field(default_factory=dict)
    pipeline: Pipeline | None = None

    def holds_for(self, sizes: Sizes) -> bool:
        return self.trace.graph.holds_for(sizes)


def _is_separable(variant: Variant) -> bool:
    return variant.decisions.factored.batching.obstacle is None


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
        self.link: Callable[[], Link] = cache(lambda: link_to_host(ranks.device))
        self.host = cache(lambda: HostMemory(self.link()))
        self.absent = Absent()
        self._loss = loss
        self._constants = DeviceCopies(ranks.device)
        pad_token = getattr(getattr(model, "config", None), "pad_token_id", None)
        self._rules = BatchRules(traced.inputs, self.data_axes, ranks, pad_token or 0)
        self.planned = Variant(traced, self._bind(traced, training_graph(plan, traced.graph), True))
        self.homes = lower(self.planned.decisions).homes
        """The pipeline stages that hold each parameter."""
        self._trainable = {name: p.requires_grad for name, p in model.named_parameters()}
        self._modules = list(model.modules())
        mode = (True,) * len(self._modules), ()
        self._variants: dict[Hashable, list[Variant]] = {
            (mode, repr(traced.inputs.arguments), True): [self.planned]
        }

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return dict(self.model.named_parameters())

    def call(self, given: Mapping[str, Any]) -> Any:
        """What the model's own `forward` returns, for this rank's rows of one micro-batch."""
        if self.ranks.stages > 1 and torch.is_grad_enabled():
            raise InputError(
                "Under pipeline stages, train with model.forward_backward(**batch). Calling the "
                "model itself works only under torch.no_grad()."
            )
        batch = self._agree(given, self.micro_rows if torch.is_grad_enabled() else self.step_rows)
        sizes = self._sizes(batch, batch.shares)
        variant = self._variant(batch, [sizes], with_loss=False)
        executable, graph = self.executable(variant, with_outputs=True), variant.trace.graph
        values = self._on_device(batch, variant, 0, None) | self._counts(variant, batch)
        inputs = MicroBatchInputs(lambda: values, sizes, batch.seed, 1)
        if self.ranks.stages > 1:
            results = evaluate_in_turn(executable, self._parameters, inputs)
        else:
            step = Step(executable, self._parameters)
            run, results = self._forward(step, variant, inputs, last=True)
            tracked = [i for i, v in enumerate(graph.outputs) if graph.types[v].differentiable]
            if tracked and torch.is_grad_enabled():
                results = attached(run, step, results, tracked)

        def own_part(_: str, output: Operand) -> Tensor:
            tensor = results[output.index]
            for dim, size in enumerate(graph.types[graph.outputs[output.index]].shape):
                length = batch.own_lengths.get(repr(size), tensor.shape[dim])
                tensor = tensor if length == tensor.shape[dim] else tensor.narrow(dim, 0, length)
            return tensor

        return map_tree(variant.trace.output, Operand, own_part)

    def forward_backward(self, given: Mapping[str, Any], *, stand_in: bool = False) -> Tensor:
        """With `stand_in`, a model that returns no loss trains on the one it was priced with."""
        return self.run_step(self._agree(given, self.step_rows), stand_in=stand_in)

    def run_step(self, batch: Batch, *, stand_in: bool = False) -> Tensor:
        """`forward_backward` for a batch that the ranks have agreed on. It reads no values."""
        starts = range(0, max(batch.shares), self.micro_rows)
        cuts = [[min(max(n - start, 0), self.micro_rows) for n in batch.shares] for start in starts]
        sizes = [self._sizes(batch, shares) for shares in cuts]
        variant = self._variant(batch, sizes, with_loss=True)
        if variant.trace.graph.loss is None or not (variant.trace.has_loss or stand_in):
            raise InputError(
                "forward returned no loss for this batch. Pass the labels, name a loss in the "
                "config's model.loss, or call the model and compute the loss in your script."
            )
        if not variant.trace.graph.types[variant.trace.graph.loss].differentiable:
            raise InputError("The loss depends on no trainable parameter. Unfreeze some.")
        executable, counts = self.executable(variant, False), self._counts(variant, batch)

        def values(start: int) -> dict[int, Tensor]:
            return self._on_device(batch, variant, start, start + self.micro_rows) | counts

        inputs = [
            MicroBatchInputs(
                partial(values, start), at, batch.seed + start, at[BATCH] / at[STEP_BATCH]
            )
            for start, at in zip(starts, sizes, strict=True)
        ]
        if self.ranks.stages > 1:
            variant.pipeline = variant.pipeline or Pipeline(executable)
            return variant.pipeline.train(self._parameters, inputs)
        step, losses = Step(executable, self._parameters), []
        for each in inputs:
            with torch.enable_grad():
                run, (loss, *updates) = self._forward(step, variant, each, each is inputs[-1])
            run.backward([torch.full_like(loss, each.weight), *(None for _ in updates)])
            losses.append(loss.to(torch.promote_types(loss.dtype, torch.float32)) * each.weight)
        step.deliver()
        return torch.stack(losses).sum()

    def executable(self, variant: Variant, with_outputs: bool) -> Executable:
        if with_outputs not in variant.executables:
            decisions, traced = variant.decisions, variant.trace
            if with_outputs and decisions.factored.graph is not traced.graph:
                decisions = self._bind(traced, traced.graph, strict=False)
            program = lower(decisions, with_outputs=with_outputs)
            self._refuse_strays(program)
            compiled = self.plan.config.train.compile
            executable = Executable(program, traced.objects, self.ranks, self.host, compiled)
            variant.executables[with_outputs] = executable
        return variant.executables[with_outputs]

    def _refuse_strays(self, program: Program) -> None:
        used = (name for stage in program.stages for name in stage.parameters)
        for name in used if self.ranks.stages > 1 else ():
            if not set(program.homes[name]) <= set(self.homes[name]):
                raise InputError(
                    f"This call needs {name} on a pipeline stage that does not hold it. Call the "
                    "model as it was planned, or plan without stages."
                )

    def _bind(self, traced: Trace, graph: Graph, strict: bool) -> Decisions:
        factored = factorings(graph, tuple(traced.inputs.batched)).on(self.ranks.mesh)
        return bind(self.plan, factored, strict=strict)

    def _agree(self, given: Mapping[str, Any], most_rows: int) -> Batch:
        mode = "train" if self.model.training else "eval", torch.is_grad_enabled()
        return self._rules.agree(given, most_rows, mode, self._misused_parameter())

    def _misused_parameter(self) -> str | None:
        if hooked := [name for name, p in self._parameters.items() if has_backward_hooks(p)]:
            return (
                f"{hooked[0]} has a gradient hook, which a sharded run never calls. Do the hook's "
                "work on .grad after the backward pass."
            )
        if self.ranks.stages > 1 and (changed := self._mode()[1]):
            return (
                f"{changed[0]} was frozen or unfrozen after apply, which the other pipeline stages "
                "cannot know. Do that before apply, and in the config's model.transform."
            )
        return None

    def _mode(self) -> tuple[tuple[bool, ...], tuple[str, ...]]:
        planned = self._trainable
        changed = tuple([n for n, p in self._parameters.items() if p.requires_grad != planned[n]])
        return tuple([module.training for module in self._modules]), changed

    def _sizes(self, batch: Batch, shares: list[int]) -> dict[str, Any]:
        return {**batch.lengths, BATCH: Rows(shares, self.data_axes), STEP_BATCH: sum(batch.shares)}

    def _variant(self, batch: Batch, sizes: list[dict[str, Any]], with_loss: bool) -> Variant:
        form = self._mode(), repr(batch.arguments)
        variants = self._variants.setdefault((*form, with_loss or not self._loss), [])
        known = [*self._variants.get((*form, True), []), *variants]
        for variant in known:
            if all(map(variant.holds_for, sizes)):
                break
        else:
            variant = self._retrace(batch, sizes, with_loss, is_new_form=not known)
            variants.append(variant)
        graph = variant.trace.graph
        fixed = any(
            isinstance(graph.types[graph.inputs[n]].shape[0], int)
            for n in variant.decisions.factored.batched
        )
        if not all(map(variant.holds_for, sizes)) or (fixed and len(set(batch.shares)) > 1):
            raise InputError(
                "The model's code depends on the exact batch size or length, and cannot run this "
                f"batch ({batch.shares} rows per data rank). Use drop_last=True in the loader."
            )
        if len(sizes) > 1 and _is_separable(self.planned) and not _is_separable(variant):
            raise InputError(
                "For this batch the model's code takes a path that cannot be cut into "
                "micro-batches without changing the loss. Plan with batch.micro_batches = 1."
            )
        return variant

    def _retrace(
        self, batch: Batch, sizes: list[dict[str, Any]], with_loss: bool, is_new_form: bool
    ) -> Variant:
        example = {name: int(size) for name, size in sizes[-1].items() if name != STEP_BATCH}
        longest = {
            **example,
            **{k: n for k, n in self.planned.trace.inputs.sizes.items() if k in example},
        }
        config = self.plan.config
        self.is_tracing = True
        try:
            # Tracing at the planned sizes gives a graph that serves the most batches.
            for attempt in (longest, example) if is_new_form else (example,):
                with self.absent.on_meta():
                    traced = trace(
                        self.model,
                        Inputs(batch.arguments, attempt),
                        precision=config.train.precision,
                        loss=self._loss if with_loss else None,
                        on_cuda=not config.cluster.is_cpu,
                    )
                graph = training_graph(self.plan, traced.graph, strict=False)
                variant = Variant(traced, self._bind(traced, graph, strict=False))
                if all(map(variant.holds_for, sizes)):
                    break
        finally:
            self.is_tracing = False
        return variant

    def _on_device(
        self, batch: Batch, variant: Variant, start: int, stop: int | None
    ) -> dict[int, Tensor]:
        """The inputs' rows from `start` to `stop`, the buffers and the constants."""
        graph, device = variant.trace.graph, self.ranks.device
        batched = variant.decisions.factored.batched
        tensors = {
            graph.inputs[name]: tensor[start:stop] if name in batched else tensor
            for name, tensor in batch.tensors.items()
        }
        for name, constant in variant.trace.constants.items():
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
        rows, total = batch.shares[self.ranks.position.index(self.data_axes)], sum(batch.shares)
        sizes = {**batch.lengths, BATCH: rows}
        given, traced = self._on_device(batch, variant, 0, None), variant.trace
        found = interpret(traced.graph, counts, given, sizes, self.ranks.device, traced.objects)
        totals = {}
        for (value, is_mean), count in zip(counts.items(), found, strict=True):
            if is_mean:
                count = count * (rows / total) if rows else torch.zeros_like(count)
            totals[value] = (
                self.ranks.all_reduce(count, self.data_axes)() if self.replicas > 1 else count
            )
        return totals

    def _forward(
        self, step: Step, variant: Variant, given: MicroBatchInputs, last: bool
    ) -> tuple[Run, list[Tensor]]:
        leg = step.executable.program.legs[0]
        run = Run(step, leg, given.values(), given.sizes, given.seed, last)
        results, updates = run.forward(), variant.trace.graph.updates
        with torch.no_grad():
            for name, value in zip(updates, results[len(results) - len(updates) :], strict=True):
                self.model.get_buffer(name).copy_(value)
        return run, results
