"""Embedding and cross-entropy over one rank's range of the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import assert_on_device
from shardplan.sharding.kernels.token_statistics import statistics_of_range


def masked_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, start: int, rows: int
) -> Tensor:
    """The rows that this rank holds, and zeros for the others."""
    in_range = ((indices >= 0) & (indices < rows)).all()
    assert_on_device(in_range, f"An index is outside the embedding's {rows} rows.")
    local, elsewhere = _own_range(indices, start, weight.shape[0])
    padding = padding_idx - start if start <= padding_idx < start + weight.shape[0] else -1
    return torch.embedding(weight, local, padding).masked_fill_(elsewhere.unsqueeze(-1), 0)


def class_terms(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    classes: int,
    start: int,
    with_statistics: bool = False,
) -> Any:
    """The log-sum-exp of the logits, stacked on the target's logit. Classes are dim 1.

    The target's logit is -inf on ranks that do not hold it, so one log-sum-exp over the ranks
    completes both terms, and the logits are never gathered. An ignored target's logit is 0.
    """
    ignored = target == ignore_index
    in_range = (ignored | ((target >= 0) & (target < classes))).all()
    assert_on_device(in_range, f"A label is outside the {classes} classes.")
    local, elsewhere = _own_range(target, start, logits.shape[1])
    filler = 0 if start == 0 else -torch.inf
    terms = _ClassTerms.apply(logits, local.unsqueeze(1), elsewhere, ignored, filler)
    return (terms, statistics_of_range(logits, target - start)) if with_statistics else terms


class _ClassTerms(torch.autograd.Function):
    """Autograd would hold three tensors the size of the logits in backward. This holds two."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, local: Tensor, elsewhere: Tensor, ignored: Tensor, filler: float
    ) -> Any:
        peak = logits.amax(1, keepdim=True).nan_to_num_(neginf=0)
        total = (logits - peak).exp_().sum(1, keepdim=True).log_().add_(peak)
        picked = logits.gather(1, local).squeeze(1).masked_fill_(elsewhere, -torch.inf)
        ctx.save_for_backward(logits, total, local, elsewhere | ignored)
        return torch.stack([total.squeeze(1), picked.masked_fill_(ignored, filler)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        logits, total, local, unpicked = ctx.saved_tensors
        result = (logits - total.nan_to_num(neginf=0)).exp_().mul_(grad[0].unsqueeze(1))
        result.scatter_add_(1, local, grad[1].masked_fill(unpicked, 0).unsqueeze(1))
        return result, None, None, None, None


def _own_range(indices: Tensor, start: int, length: int) -> tuple[Tensor, Tensor]:
    elsewhere = (indices < start) | (indices >= start + length)
    return (indices - start).masked_fill_(elsewhere, 0), elsewhere
