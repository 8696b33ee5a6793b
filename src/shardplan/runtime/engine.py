"""Runs batches through a sharded model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.errors import InputError
from shardplan.graph.ir import Operand
from shardplan.graph.sizes import BATCH, STEP_BATCH, Sizes
from shardplan.kernels.calls import interpret
from shardplan.plan import Plan
from shardplan.program.binding import bind
from shardplan.program.decisions import Decisions
from shardplan.program.lower import lower
from shardplan.runtime.batches import Batch, BatchRules
from shardplan.runtime.executor import Executable, Step
from shardplan.runtime.host import CudaLink, HostMemory, ScratchFileLink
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

    def holds_for(self, sizes: Sizes) -> bool:
        return self.trace.graph.holds_for(sizes)


def _is_separable(variant: Variant) -> bool:
    return variant.decisions.factored.batching.obstacle is None


class Engine:
    def __init__(
        self, model: nn.Module, plan: Plan, traced: Trace, loss: LossFunction | None, ranks: Ranks
    ) -> None:
        self.model, self.plan, self.ranks = model, plan, ranks
        self.is_tracing = False
        self.data_axes = tuple(plan.mesh.data_axes)
        self.replicas = group_size(ranks.mesh, self.data_axes)
        self.step_rows = plan.config.batch.global_size // self.replicas
        self.micro_rows = self.step_rows // plan.micro_batches
        on_gpu = ranks.device.type == "cuda"
        self.host = cache(
            lambda: HostMemory(CudaLink(ranks.device) if on_gpu else ScratchFileLink())
        )
        self._loss = loss
        pad_token = getattr(getattr(model, "config", None), "pad_token_id", None)
        self._rules = BatchRules(traced.inputs, self.data_axes, ranks, pad_token or 0)
        self.planned = Variant(traced, self._bind(traced, strict=True))
        self._modules = list(model.modules())
        mode = (True,) * len(self._modules), tuple(p.requires_grad for p in model.parameters())
        self._variants: dict[Hashable, list[Variant]] = {
            (mode, repr(traced.inputs.arguments), True): [self.planned]
        }

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return dict(self.model.named_parameters())

    def call(self, given: Mapping[str, Any]) -> Any:
        """What the model's own `forward` returns, for this rank's rows of one micro-batch."""
        batch = self._agree(given, self.micro_rows if torch.is_grad_enabled() else self.step_rows)
        sizes = self._sizes(batch, batch.shares)
        variant = self._variant(batch, [sizes], with_loss=False)
        step = Step(self.executable(variant, with_outputs=True), self._parameters)
        tensors = self._on_device(batch, variant, 0, None)
        counts = self._counts(variant, batch)
        results = self._run(step, variant, {**tensors, **counts}, sizes, batch.seed, last=True)
        graph = variant.trace.graph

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
        step = Step(self.executable(variant, with_outputs=False), self._parameters)
        counts, losses = self._counts(variant, batch), []
        for start, micro in zip(starts, sizes, strict=True):
            values = {**self._on_device(batch, variant, start, start + self.micro_rows), **counts}
            with torch.enable_grad():
                loss = self._run(
                    step, variant, values, micro, batch.seed + start, start == starts[-1]
                )[0]
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
                losses.append(loss.detach() * (micro[BATCH] / micro[STEP_BATCH]))
                (loss * (micro[BATCH] / micro[STEP_BATCH])).backward()
        return torch.stack(losses).sum()

    def executable(self, variant: Variant, with_outputs: bool) -> Executable:
        if with_outputs not in variant.executables:
            program = lower(variant.decisions, with_outputs=with_outputs)
            executable = Executable(program, variant.trace.objects, self.ranks, self.host)
            variant.executables[with_outputs] = executable
        return variant.executables[with_outputs]

    def _bind(self, traced: Trace, strict: bool) -> Decisions:
        factored = factorings(traced.graph, tuple(traced.inputs.batched)).on(self.ranks.mesh)
        return bind(self.plan, factored, strict=strict)

    def _agree(self, given: Mapping[str, Any], most_rows: int) -> Batch:
        if hooked := [name for name, p in self._parameters.items() if has_backward_hooks(p)]:
            raise InputError(
                f"{hooked[0]} has a gradient hook, which a sharded run never calls. Do the hook's "
                "work on .grad after the backward pass."
            )
        training = "train" if self.model.training else "eval"
        return self._rules.agree(given, most_rows, (training, torch.is_grad_enabled()))

    def _mode(self) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        trainable = tuple([parameter.requires_grad for parameter in self._parameters.values()])
        return tuple([module.training for module in self._modules]), trainable

    def _sizes(self, batch: Batch, shares: list[int]) -> dict[str, Any]:
        return {**batch.lengths, BATCH: Rows(shares, self.data_axes), STEP_BATCH: sum(batch.shares)}

    def _variant(self, batch: Batch, sizes: list[dict[str, Any]], with_loss: bool) -> Variant:
        form = self._mode(), repr(batch.arguments)
        variants = self._variants.setdefault((*form, with_loss or not self._loss), [])
        for variant in [*self._variants.get((*form, True), []), *variants]:
            if all(map(variant.holds_for, sizes)):
                break
        else:
            variant = self._retrace(batch, sizes, with_loss)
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

    def _retrace(self, batch: Batch, sizes: list[dict[str, Any]], with_loss: bool) -> Variant:
        example = {name: int(size) for name, size in sizes[-1].items() if name != STEP_BATCH}
        longest = {
            **example,
            **{k: n for k, n in self.planned.trace.inputs.sizes.items() if k in example},
        }
        config = self.plan.config
        self.is_tracing = True
        try:
            # Tracing at the planned sizes gives a graph that serves the most batches.
            for attempt in (longest, example):
                traced = trace(
                    self.model,
                    Inputs(batch.arguments, attempt),
                    precision=config.train.precision,
                    loss=self._loss if with_loss else None,
                    on_cuda=not config.cluster.is_cpu,
                )
                decisions = self._bind(traced, strict=False)
                variant = Variant(traced, decisions)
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
        tensors.update({graph.constants[k]: v for k, v in variant.trace.constants.items()})
        for name, value in graph.buffers.items():
            buffer = self.model.get_buffer(name)
            # Backward must see the value that forward saw.
            tensors[value] = buffer.clone() if name in graph.updates else buffer
        return {
            value: tensor.detach().to(device, getattr(torch, graph.types[value].dtype))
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

    def _run(
        self,
        step: Step,
        variant: Variant,
        values: dict[int, Tensor],
        sizes: Sizes,
        seed: int,
        last: bool,
    ) -> list[Tensor]:
        results = step.forward(values, sizes, seed, last)
        updates = variant.trace.graph.updates
        with torch.no_grad():
            for name, value in zip(updates, results[len(results) - len(updates) :], strict=True):
                self.model.get_buffer(name).copy_(value)
        return results
