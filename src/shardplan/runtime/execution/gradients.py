"""Adds up a bucket's gradients over a step, and reduces them to the layout that is stored."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat.torch_private import is_sole_owner, shard_of, sharded_like
from shardplan.program.buckets import Bucket
from shardplan.runtime.distributed.collectives import Cut
from shardplan.runtime.distributed.ranks import Pending, Ranks
from shardplan.runtime.execution.parameters import Packing

PutOff = Literal["nothing", "as planned", "everything"]
"""Which reductions wait for a later backward pass. As planned, those are the ones that wait from
one micro-batch to the next, so ZeRO-2 and ZeRO-3 still scatter their gradients."""


def can_add_as_it_goes(bucket: Bucket) -> bool:
    """Whether each micro-batch's gradient is final on this rank, so that it can go straight into a
    `.grad` that is already there, with no second total beside it."""
    return not bucket.replica_axes and (bucket.reduces_every_time or not bucket.axes)


class Gradients:
    """A bucket's gradients over one step."""

    def __init__(self, packing: Packing, parameters: Sequence[DTensor], ranks: Ranks) -> None:
        self._packing, self._parameters, self._ranks = packing, parameters, ranks
        self._unreduced: Tensor | None = None
        self._total: Tensor | None = None
        self._scattering: Pending | None = None
        self._summing: Pending | None = None
        self._seen: set[int] = set()
        self._adds_as_it_goes = False

    def add(self, grads: list[Tensor | None], last: bool, put_off: PutOff) -> None:
        """`grads` is emptied, so that they are freed before the collective's buffers are made."""
        bucket = self._packing.bucket
        if self._total is None and self._unreduced is None and can_add_as_it_goes(bucket):
            has_grads = any(each.grad is not None for each in self._parameters)
            self._adds_as_it_goes = has_grads and put_off == "nothing"
        self._pack(grads)
        grads.clear()
        scatters = bucket.reduces_every_time and put_off != "everything"
        if last or scatters or self._adds_as_it_goes:
            self._reduce()

    def finish(self) -> None:
        """Start the reductions that were put off."""
        if self._unreduced is None:
            self._sum_replicas()
        else:
            self._reduce()
            self.wait(last=True)

    def _reduce(self) -> None:
        assert self._unreduced is not None
        if axes := self._packing.bucket.axes:
            ranks = self._ranks
            is_native = ranks.backend.has_reduce_scatter
            scatter = ranks.reduce_scatter if is_native else ranks.reduce_scatter_own_last
            self._scattering, self._unreduced = scatter(self._unreduced, axes), None
        else:
            self._total, self._unreduced = self._unreduced, None
            self._sum_replicas()

    def _pack(self, grads: Sequence[Tensor | None]) -> None:
        packing, bucket = self._packing, self._packing.bucket
        fresh = self._unreduced is None
        if self._unreduced is None:
            ranks = [len(packing.cuts[0].lengths)] if bucket.axes else []
            filled = all(cut.is_even for cut in packing.cuts) and all(g is not None for g in grads)
            self._unreduced = (torch.empty if filled else torch.zeros)(
                (*ranks, sum(packing.lengths)),
                dtype=self._parameters[0].dtype,
                device=self._ranks.device,
            )
        for index, view in enumerate(packing.views(self._unreduced)):
            if (grad := grads[index]) is None:
                continue
            self._seen.add(index)
            for _, transpose in reversed(packing.reshards[index]):
                grad = transpose(grad)
            pair = Cut.matching if self._ranks.backend.has_reduce_scatter else _with_own_last
            pairs = pair(packing.cuts[index], grad, view) if bucket.axes else [(grad, view)]
            for part, target in pairs:
                target.copy_(part) if fresh else target.add_(part)

    def wait(self, last: bool) -> None:
        """Wait for the reduce-scatter, and free its input."""
        if self._scattering:
            shard, self._scattering = self._scattering(), None
            self._total = shard if self._total is None else self._total.add_(shard)
            if last:
                self._sum_replicas()
        if self._adds_as_it_goes:
            self.deliver()

    def _sum_replicas(self) -> None:
        if self._total is not None and (axes := self._packing.bucket.replica_axes):
            self._summing = self._ranks.all_reduce(self._total, axes)

    def deliver(self) -> None:
        """Add the step's gradients to each parameter's `grad`."""
        if self._summing:
            self._summing()
        shards = [] if self._total is None else self._packing.shards(self._total)
        for index in sorted(self._seen):
            _add_to_grad(self._parameters[index], shards[index].contiguous())
        self._total, self._summing, self._seen = None, None, set()


class GradientsInPlace:
    """The same for a bucket whose gradients stay in the tensors that autograd made."""

    def __init__(self, packing: Packing, parameters: Sequence[DTensor], ranks: Ranks) -> None:
        self._axes, self._parameters, self._ranks = packing.bucket.replica_axes, parameters, ranks
        self._totals: dict[int, Tensor] = {}
        self._summing: list[Pending] = []

    def add(self, grads: list[Tensor | None], last: bool, put_off: PutOff) -> None:
        for index, parameter in enumerate(self._parameters):
            if (grad := _taken(grads, index)) is None:
                continue
            if parameter.grad is not None and not self._axes and put_off == "nothing":
                _add_to_grad(parameter, grad)
            elif index in self._totals:
                self._totals[index].add_(grad)
            elif grad.dtype == parameter.dtype and _is_free_to_overwrite(grad):
                self._totals[index] = grad
            else:
                self._totals[index] = shard_of(parameter).new_empty(grad.shape).copy_(grad)
        if last:
            self.finish()

    def finish(self) -> None:
        if not self._axes:
            return
        for index, parameter in enumerate(self._parameters):
            total = self._totals.get(index)
            if total is None:
                total = torch.zeros_like(shard_of(parameter))
            self._summing.append(self._ranks.all_reduce(total, self._axes))

    def wait(self, last: bool) -> None:
        """Nothing is scattered."""

    def deliver(self) -> None:
        while self._summing:
            self._summing.pop()()
        for index, total in self._totals.items():
            _add_to_grad(self._parameters[index], total)
        self._totals = {}


def gradients_for(
    packing: Packing, parameters: Sequence[DTensor], ranks: Ranks
) -> Gradients | GradientsInPlace:
    return (GradientsInPlace if packing.bucket.in_place else Gradients)(packing, parameters, ranks)


def _with_own_last(cut: Cut, whole: Tensor, stacked: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = list(stacked)
    rows.insert(cut.own, rows.pop())
    parts = zip(whole.split(cut.lengths, cut.dim), rows, strict=True)
    return [(part, row.narrow(cut.dim, 0, part.shape[cut.dim])) for part, row in parts]


def _taken(grads: list[Tensor | None], index: int) -> Tensor | None:
    """A new tensor on the gradient's storage, so that whoever else holds it can be counted."""
    grad, grads[index] = grads[index], None
    return None if grad is None else grad.data


def _is_free_to_overwrite(grad: Tensor) -> bool:
    """Autograd may hand one tensor to several inputs, or a part of a larger one."""
    is_whole = grad.is_contiguous() and grad.nbytes == grad.untyped_storage().nbytes()
    return is_whole and is_sole_owner(grad)


def _add_to_grad(parameter: DTensor, shard: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = sharded_like(parameter, shard)
    else:
        shard_of(parameter.grad).add_(shard)
