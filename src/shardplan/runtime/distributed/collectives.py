"""Changes of layout as differentiable functions. Each one's backward is its transpose.

So the gradient of a replicated value is partial, and that of a partial value is replicated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardplan.ir.sizes import Sizes, evaluate
from shardplan.program.lower import Reshard
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.sharding.layout import Atoms, Axes, Layout, group_size
from shardplan.sharding.position import Position, Rows
from shardplan.sharding.reshard import Step

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Cut:
    """How the ranks of a group share out one dim. What depends on all of their lengths is worked
    out once, so that a step costs no more for a large group."""

    dim: int
    lengths: tuple[int, ...]
    own: int

    @staticmethod
    def of(position: Position, dim: int, size: int, splits: Axes, axes: Axes) -> "Cut":
        """`size` is split over `splits`, and `axes` are the last of those."""
        # Equal numbers of rows may be shared out differently, so those are not remembered.
        find = _find_cut.__wrapped__ if isinstance(size, Rows) else _find_cut
        return find(position, dim, size, splits, axes)

    @cached_property
    def total(self) -> int:
        return sum(self.lengths)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def _own_start(self) -> int:
        return sum(self.lengths[: self.own])

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """Each length, and how many ranks in a row have it."""
        return [(length, len(list(ranks))) for length, ranks in groupby(self.lengths)]

    @property
    def is_even(self) -> bool:
        return len(self._runs) == 1

    def part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self._own_start, self.lengths[self.own])

    def widened(self, part: Tensor) -> Tensor:
        """`part` in its place among zeros."""
        whole = part.new_zeros(_resized(part, self.dim, self.total))
        self.part(whole).copy_(part)
        return whole

    def padded(self, part: Tensor) -> Tensor:
        missing = self.longest - part.shape[self.dim]
        if not missing:
            return part
        return torch.cat([part, part.new_zeros(_resized(part, self.dim, missing))], self.dim)

    def trimmed(self, padded: Tensor) -> Tensor:
        return padded.narrow(self.dim, 0, self.lengths[self.own])

    def stacked(self, whole: Tensor) -> Tensor:
        """Every rank's part, padded to one length, along a new first dim."""
        if self.is_even:
            return self._by_rank(whole, len(self.lengths), self.longest)
        stacked = whole.new_zeros((len(self.lengths), *_resized(whole, self.dim, self.longest)))
        for part, target in self.matching(whole, stacked):
            target.copy_(part)
        return stacked

    def joined(self, stacked: Tensor) -> Tensor:
        if self.is_even:
            return stacked.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        whole = stacked.new_empty(_resized(stacked[0], self.dim, self.total))
        for target, part in self.matching(whole, stacked):
            target.copy_(part)
        return whole

    def matching(self, whole: Tensor, stacked: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of the same elements in a tensor and in the stack of its padded parts."""
        if self.is_even:
            return [(self.stacked(whole), stacked)]
        pairs, rank, start = [], 0, 0
        for length, count in self._runs:
            parts = self._by_rank(whole.narrow(self.dim, start, count * length), count, length)
            pairs.append((parts, stacked[rank : rank + count].narrow(self.dim + 1, 0, length)))
            rank, start = rank + count, start + count * length
        return pairs

    def _by_rank(self, tensor: Tensor, count: int, length: int) -> Tensor:
        return tensor.unflatten(self.dim, (count, length)).movedim(self.dim, 0)


@lru_cache(4096)
def _find_cut(position: Position, dim: int, size: int, splits: Axes, axes: Axes) -> Cut:
    lengths = tuple(peer.bounds(size, splits)[1] for peer in position.peers(axes))
    return Cut(dim, lengths, position.index(axes))


def _resized(tensor: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])


def gather(ranks: Ranks, axes: Axes, cut: Cut, part: Tensor) -> Tensor:
    stacked = ranks.all_gather(cut.padded(part), axes)()
    return cut.joined(stacked)


def reduce_scatter(ranks: Ranks, axes: Axes, cut: Cut, whole: Tensor) -> Tensor:
    return cut.trimmed(ranks.reduce_scatter(cut.stacked(whole), axes)()).contiguous()


def all_reduce(ranks: Ranks, axes: Axes, addend: Tensor) -> Tensor:
    return ranks.all_reduce(addend.clone(memory_format=torch.contiguous_format), axes)()


def exchange(ranks: Ranks, axes: Axes, joined: Cut, cut: Cut, part: Tensor) -> Tensor:
    received = ranks.all_to_all(cut.stacked(joined.padded(part)), axes)()
    return joined.joined(received.narrow(cut.dim + 1, 0, cut.lengths[cut.own]))


def _own_copy(cut: Cut, whole: Tensor) -> Tensor:
    # A view would keep the whole tensor alive.
    return cut.part(whole).clone(memory_format=torch.contiguous_format)


def _masked(keep: bool, tensor: Tensor) -> Tensor:
    return tensor.clone() if keep else torch.zeros_like(tensor)


class Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Change, transpose: Change) -> Tensor:
        ctx.transpose = transpose
        return change(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


def whole_gradient(ranks: Ranks, axes: Axes, tensor: Tensor) -> Tensor:
    """Complete a replicated value's gradient, for a backward that may not be linear in it."""
    return Linear.apply(tensor, Tensor.detach, partial(all_reduce, ranks, axes))


def shared_gradient(ranks: Ranks, axes: Axes, tensor: Tensor) -> Tensor:
    """Share out a gradient that every rank along `axes` has whole, so that it is partial."""
    count = group_size(ranks.mesh, axes)
    return Linear.apply(tensor, Tensor.detach, lambda grad: grad / count if count > 1 else grad)


class AtomView:
    """Sees a local tensor as one dim per atom, in the order in which it lies in memory."""

    def __init__(
        self, atoms: Atoms, order: tuple[int, ...] | None, sizes: Sizes, position: Position
    ) -> None:
        self._atoms, self._position = atoms, position
        self._order = order
        self._sizes = [evaluate(size, sizes) for size in atoms.sizes]
        self._dims = order or range(len(atoms.dims))
        self._sequence = [atom for dim in self._dims for atom in atoms.spans[dim]]

    def cut(self, atom: int, layout: Layout, axes: Axes) -> Cut:
        dim = self._sequence.index(atom)
        return Cut.of(self._position, dim, self._sizes[atom], layout.splits[atom], axes)

    def opener(self, layout: Layout) -> Change:
        shape, order = [self._length(atom, layout) for atom in self._sequence], self._order
        return lambda tensor: (tensor.permute(order) if order else tensor).reshape(shape)

    def closer(self, layout: Layout) -> Change:
        shape = [
            torch.Size([self._length(atom, layout) for atom in self._atoms.spans[dim]]).numel()
            for dim in self._dims
        ]
        back = [self._order.index(dim) for dim in range(len(shape))] if self._order else None
        return lambda tensor: tensor.reshape(shape).permute(back) if back else tensor.reshape(shape)

    def _length(self, atom: int, layout: Layout) -> int:
        return self._position.bounds(self._sizes[atom], layout.splits[atom])[1]


def converter(convert: Reshard, ranks: Ranks, sizes: Sizes) -> Change:
    view = AtomView(convert.atoms, convert.type.order, sizes, ranks.position)
    changes = [
        view.opener(convert.steps[0].before),
        *(_step(step, view, ranks, convert.type.differentiable) for step in convert.steps),
        view.closer(convert.steps[-1].after),
    ]

    def run(tensor: Tensor) -> Tensor:
        for change in changes:
            tensor = change(tensor)
        return tensor

    return run


def _step(step: Step, view: AtomView, ranks: Ranks, differentiable: bool) -> Change:
    axes = step.axes
    joined: Any = None if step.joined is None else view.cut(step.joined, step.before, axes)
    cut: Any = None if step.cut is None else view.cut(step.cut, step.after, axes)
    pair: tuple[Change, Change]
    match step.kind:
        case "slice" if not differentiable:
            return cut.part
        case "slice":
            pair = partial(_own_copy, cut), cut.widened
        case "mask":
            pair = (partial(_masked, ranks.position.index(axes) == 0),) * 2
        case "all_gather":
            pair = (
                partial(gather, ranks, axes, joined),
                partial(reduce_scatter, ranks, axes, joined),
            )
        case "reduce_scatter":
            pair = partial(reduce_scatter, ranks, axes, cut), partial(gather, ranks, axes, cut)
        case "all_to_all":
            pair = (
                partial(exchange, ranks, axes, joined, cut),
                partial(exchange, ranks, axes, cut, joined),
            )
        case "all_reduce" if step.before.reduction == "sum":
            pair = (partial(all_reduce, ranks, axes),) * 2
        case "all_reduce":
            return partial(_combined, ranks, axes, step.before.reduction)
    return lambda tensor: Linear.apply(tensor, *pair)


def _combined(ranks: Ranks, axes: Axes, reduction: str, tensor: Tensor) -> Tensor:
    """Complete a maximum, a minimum or a log-sum-exp. These are small, so each rank gets all."""
    stacked = Linear.apply(
        tensor,
        lambda part: ranks.all_gather(part, axes)(),
        lambda grad: ranks.reduce_scatter(grad, axes)(),
    )
    combine: Any = {"max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}[reduction]
    return combine(stacked, 0)
