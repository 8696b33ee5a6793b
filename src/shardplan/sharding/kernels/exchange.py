"""What a kernel may ask of the other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.sharding.layout import Axes, busiest_part
from shardplan.sharding.position import Position

Counts = Sequence[int]
"""Rows for each rank of a group, in the group's order."""


class Peers(ABC):
    position: Position
    expert_imbalance = 1.0
    """Assumed of tensors that have no data."""

    @abstractmethod
    def send(self, rows: Tensor, axes: Axes, sent: Counts, received: Counts) -> Tensor:
        """An all-to-all along dim 0, in which ranks may get unequal parts or none."""

    def exchange(self, rows: Tensor, axes: Axes, sent: Counts, received: Counts) -> Tensor:
        """`send`, with a backward that returns each row's gradient to where the row came from."""
        return _Exchange.apply(rows, self, axes, sent, received)

    def planned_rows(self, even_share: int, worst_imbalance: float) -> int:
        """How many rows arrive, where routing has no data to go by."""
        return busiest_part(even_share, min(self.expert_imbalance, worst_imbalance))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, peers: Peers, axes: Axes, sent: Counts, received: Counts
    ) -> Tensor:
        ctx.peers, ctx.way_back = peers, (axes, received, sent)
        return peers.send(rows.contiguous(), axes, sent, received)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.peers.send(grad.contiguous(), *ctx.way_back), None, None, None, None
