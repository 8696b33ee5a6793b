"""Puts together the outputs of a call that is cut into micro-batches."""

import copy

import torch
from torch import Tensor

from shardplan.ir.graph import Graph, TensorType
from shardplan.ir.sizes import BATCH, STEP_BATCH, Sizes, evaluate, mentions, symbol
from shardplan.runtime.execution.executable import Executable
from shardplan.runtime.execution.frame import MicroBatch
from shardplan.runtime.execution.messages import broadcast_from_last_stage
from shardplan.sharding.batching import analyse_batching
from shardplan.sharding.factored import Factored


def for_micro_batches(factored: Factored) -> Factored | None:
    """`factored` with the counts and scaled sums that its outputs need, or None if they cannot be
    made from those of micro-batches."""
    graph = factored.graph
    batching = analyse_batching(graph, factored.signatures, for_outputs=True)
    if batching.cross_sample_op is not None:
        return None
    for value in graph.outputs:
        shape = graph.types[value].shape
        if any(mentions(size, name) for size in shape for name in graph.bounds):
            return None
        dims = [atoms for atoms in factored.atoms[value].dims if _has_rows(atoms)]
        # Each sample's part must be one stretch of one dim.
        if len(dims) > 1 or (dims and (dims[0][0] != symbol(BATCH) or _has_rows(dims[0][1:]))):
            return None
    relative = copy.copy(factored)
    vars(relative).update(batching=batching)
    return relative


def _has_rows(sizes: tuple[object, ...]) -> bool:
    return any(mentions(size, BATCH) for size in sizes)


class JoinedOutputs:
    """A program's outputs over all micro-batches. The last pipeline stage adds each one's."""

    def __init__(self, executable: Executable, own_sizes: Sizes) -> None:
        """In `own_sizes`, `batch` is this rank's rows."""
        graph, self._ranks = executable.program.decisions.factored.graph, executable.ranks
        self._outputs = [
            _Joined(graph.types[v], own_sizes, self._ranks.device) for v in graph.outputs
        ]

    def add(self, micro_batch: MicroBatch, results: list[Tensor]) -> None:
        for output, part in zip(self._outputs, results, strict=False):
            output.add(part, micro_batch.sizes)

    def on_every_stage(self) -> list[Tensor]:
        results = [output.result() for output in self._outputs]
        for result in results:
            broadcast_from_last_stage(self._ranks, result)
        return results


class SplitGradients:
    """The transpose of `JoinedOutputs`: hands each micro-batch its part of their gradients."""

    def __init__(self, graph: Graph, given: list[Tensor | None]) -> None:
        self._given, self._taken = given, [0] * len(given)
        self._dims = [_rows_dim(graph.types[value]) for value in graph.outputs]

    def take(self, micro_batch: MicroBatch, results: list[Tensor]) -> list[Tensor | None]:
        parts: list[Tensor | None] = [None] * len(results)
        for index, (gradient, dim) in enumerate(zip(self._given, self._dims, strict=False)):
            if gradient is not None and dim is None:
                parts[index] = gradient * micro_batch.weight
            elif gradient is not None and dim is not None:
                parts[index] = gradient.narrow(dim, self._taken[index], results[index].shape[dim])
                self._taken[index] += results[index].shape[dim]
        return parts


class _Joined:
    """If an output has rows they are joined. Otherwise each value is that micro-batch's estimate
    for the whole batch, and they are averaged by rows."""

    def __init__(self, kind: TensorType, own_sizes: Sizes, device: torch.device) -> None:
        self._dtype, self._device, self._dim = getattr(torch, kind.dtype), device, _rows_dim(kind)
        self._shape = [evaluate(size, own_sizes) for size in kind.shape]
        self._total: Tensor | None = None
        self._filled = 0

    def add(self, part: Tensor, sizes: Sizes) -> None:
        if self._dim is None:
            wide = part.to(torch.promote_types(part.dtype, torch.float64))
            share = wide * (sizes[BATCH] / sizes[STEP_BATCH])
            self._total = share if self._total is None else self._total + share
            return
        if self._total is None:
            self._total = part.new_empty(self._shape)
        self._total.narrow(self._dim, self._filled, part.shape[self._dim]).copy_(part)
        self._filled += part.shape[self._dim]

    def result(self) -> Tensor:
        if self._total is None:  # on an earlier stage
            return torch.empty(self._shape, dtype=self._dtype, device=self._device)
        is_count = self._total.is_floating_point() and not self._dtype.is_floating_point
        return (self._total.round() if is_count else self._total).to(self._dtype).contiguous()


def _rows_dim(kind: TensorType) -> int | None:
    return next((dim for dim, size in enumerate(kind.shape) if mentions(size, BATCH)), None)
