"""Puts together the outputs of a call that is cut into micro-batches."""

import copy

import torch
from torch import Tensor

from shardplan.ir.sizes import BATCH, STEP_BATCH, Sizes, evaluate, mentions, symbol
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


class JoinedOutput:
    """One output over all micro-batches. If it has rows they are joined. Otherwise each value is
    that micro-batch's estimate for the whole batch, and they are averaged by rows."""

    def __init__(self, factored: Factored, value: int, own_sizes: Sizes) -> None:
        """In `own_sizes`, `batch` is this rank's rows."""
        kind = factored.graph.types[value]
        self._dtype = getattr(torch, kind.dtype)
        self._shape = [evaluate(size, own_sizes) for size in kind.shape]
        self._dim = next((d for d, size in enumerate(kind.shape) if mentions(size, BATCH)), None)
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
        assert self._total is not None
        is_count = self._total.is_floating_point() and not self._dtype.is_floating_point
        return (self._total.round() if is_count else self._total).to(self._dtype)
