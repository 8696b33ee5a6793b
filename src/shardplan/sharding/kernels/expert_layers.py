"""A layer of experts as one op: each token goes to its chosen experts, and comes back summed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.sharding.kernels.exchange import Peers
from shardplan.sharding.kernels.grouped import grouped_product
from shardplan.sharding.kernels.local import has_data


def experts(
    tokens: Tensor,
    choices: Tensor,
    shares: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor] | None,
    pairing: str | None,
    transposed: bool,
    ranks: Peers | None = None,
    axes: Sequence[int] = (),
) -> Tensor:
    """Each token through the experts in its row of `choices`, weighted by its `shares`.

    An expert is `down(activation(up(x)))`, by default with SwiGLU. Its matrices are (out, in), or
    (in, out) if `transposed`. `pairing` tells the rule which columns the activation combines. With
    `ranks`, the weights are this rank's equal part of the experts, which lie in order along `axes`.
    """

    def run(rows: Tensor, counts: Tensor) -> Tensor:
        weights = up, down, up_bias, down_bias
        return _Networks.apply(rows, counts, *weights, activation or swiglu, transposed)

    group = len(ranks.position.peers(tuple(axes))) if ranks else 1
    picks, chosen = choices.shape[1], choices.flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(group * up.shape[0]).scatter_add_(0, chosen, torch.ones_like(chosen))
    if ranks is None:
        results = run(tokens[order // picks], counts)
    else:
        trip = _Trip(ranks, tuple(axes), counts.view(group, -1), choices)
        results = trip.back(run(trip.there(tokens[order // picks]), trip.counts))
    results = results.index_select(0, _inverse(order)).view(*choices.shape, tokens.shape[1])
    return (results * shares.unsqueeze(-1)).sum(1).to(tokens.dtype)


def swiglu(columns: Tensor) -> Tensor:
    gate, up = columns.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class _Trip:
    """Takes rows that are sorted by expert to the ranks that hold those experts, and back."""

    def __init__(
        self, ranks: Peers, axes: tuple[int, ...], wanted: Tensor, choices: Tensor
    ) -> None:
        """`wanted` has the number of rows for each rank and each of its experts."""
        group, held = wanted.shape
        arriving = ranks.exchange(wanted, axes, [1] * group, [1] * group)
        self._ranks, self._axes, self.counts = ranks, axes, arriving.sum(0)
        totals = torch.stack([wanted, arriving]).sum(2)
        if has_data(totals):
            self._sent, self._received = totals.tolist()
        else:
            # A token picks an expert once, which limits how many rows one rank can get.
            worst = group * min(held / choices.shape[1], 1)
            rows = choices.numel(), ranks.planned_rows(choices.numel(), worst)
            self._sent, self._received = ([n] + [0] * (group - 1) for n in rows)
        self._order = None
        if held > 1:
            # Rows arrive sorted by sender.
            runs = _owners(arriving.flatten(), sum(self._received))
            self._order = (runs % held).argsort(stable=True)

    def there(self, rows: Tensor) -> Tensor:
        rows = self._ranks.exchange(rows, self._axes, self._sent, self._received)
        return rows if self._order is None else rows.index_select(0, self._order)

    def back(self, rows: Tensor) -> Tensor:
        rows = rows if self._order is None else rows.index_select(0, _inverse(self._order))
        return self._ranks.exchange(rows, self._axes, self._received, self._sent)


class _Networks(torch.autograd.Function):
    """Rows sorted by expert, through their experts. Backward runs the activation again, which
    halves what is saved."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        counts: Tensor,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        activation: Callable[[Tensor], Tensor],
        transposed: bool,
    ) -> Tensor:
        def project(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            result = grouped_product(source, weight if transposed else weight.mT, counts)
            return result if bias is None else result.add_(bias[_owners(counts, source.shape[0])])

        hidden = project(rows, up, up_bias)
        ctx.activation, ctx.transposed = activation, transposed
        ctx.save_for_backward(rows if up.requires_grad else None, counts, hidden, up, down)
        return project(activation(hidden).to(rows.dtype), down, down_bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, hidden, up, down = ctx.saved_tensors
        for_rows, _, for_up, for_down, for_up_bias, for_down_bias, *_ = ctx.needs_input_grad

        def of_source(grad: Tensor, weight: Tensor) -> Tensor:
            return grouped_product(grad, weight.mT if ctx.transposed else weight, counts)

        def of_weight(grad: Tensor, source: Tensor) -> Tensor:
            left, right = (source, grad) if ctx.transposed else (grad, source)
            return grouped_product(left.mT, right, counts)

        def of_bias(grad: Tensor) -> Tensor:
            wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
            total = wide.new_zeros(counts.shape[0], grad.shape[1])
            return total.index_add_(0, _owners(counts, grad.shape[0]), wide).to(grad.dtype)

        grad, hidden = grad.contiguous(), hidden.detach().requires_grad_()
        with torch.enable_grad():
            active = ctx.activation(hidden).to(hidden.dtype)
        (inner,) = torch.autograd.grad(active, hidden, of_source(grad, down))
        down_grad = of_weight(grad, active) if for_down else None
        del active
        return (
            of_source(inner, up) if for_rows else None,
            None,
            of_weight(inner, rows) if for_up else None,
            down_grad,
            of_bias(inner) if for_up_bias else None,
            of_bias(grad) if for_down_bias else None,
            None,
            None,
        )


def _owners(counts: Tensor, rows: int) -> Tensor:
    """For each row, the number of the run that it is in."""
    places = torch.arange(rows, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), places, right=True)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(
        0, order, torch.arange(order.shape[0], device=order.device)
    )
