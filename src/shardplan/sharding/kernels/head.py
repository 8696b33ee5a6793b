"""An output head and its cross-entropy terms, a range of the vocabulary at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from shardplan.compat.torch_private import assert_on_device
from shardplan.sharding.kernels.token_statistics import statistics_of_range

Steps = Sequence[Sequence[Any]]
"""What the model does to each logit: a tensor method's name, then its arguments."""


def head_terms(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    steps: Steps,
    ignore_index: int,
    classes: int,
    start: int,
    chunks: int,
    with_statistics: bool = False,
) -> Any:
    """`class_terms` of the logits `linear(hidden, weight, bias)`, which never exist whole."""
    ignored = (target == ignore_index).flatten()
    in_range = (ignored | ((target >= 0) & (target < classes)).flatten()).all()
    assert_on_device(in_range, f"A label is outside the {classes} classes.")
    local = (target.flatten() - start).masked_fill_(ignored, -1)
    width = -(-weight.shape[0] // chunks)
    statistics: list[Tensor] | None = [] if with_statistics else None
    operands = hidden.flatten(0, -2), weight, bias, local
    total, picked = _HeadTerms.apply(*operands, steps, width, statistics)
    picked = picked.masked_fill(ignored, 0 if start == 0 else -torch.inf)
    terms = torch.stack([total, picked]).view(2, *target.shape)
    if not statistics:
        return terms
    return terms, torch.stack(statistics).logsumexp(0).unflatten(1, target.shape)


class _HeadTerms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        local: Tensor,
        steps: Steps,
        width: int,
        statistics: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Each chunk's rows are appended to `statistics`."""
        ctx.steps = steps
        ctx.parts = [slice(first, first + width) for first in range(0, weight.shape[0], width)]
        terms = []
        for part in ctx.parts:
            logits = _finished(_logits(hidden, weight, bias, part), steps)
            if statistics is not None:
                statistics.append(statistics_of_range(logits, local - part.start))
            terms.append(_terms(logits, local - part.start))
            del logits
        totals, picks = (torch.stack(each) for each in zip(*terms, strict=True))
        total = totals.logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, local, total)
        return total, picks.amax(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, local, total = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        wide = torch.promote_types(hidden.dtype, torch.float32)
        of_hidden = torch.zeros_like(hidden, dtype=wide) if wanted[0] else None
        of_weight = weight.new_empty(weight.shape) if wanted[1] else None
        of_bias = bias.new_empty(bias.shape) if bias is not None and wanted[2] else None
        for part in ctx.parts:
            raw = _logits(hidden, weight, bias, part)
            grad = _gradient(raw, ctx.steps, total, local - part.start, *grads)
            del raw
            if of_hidden is not None:
                of_hidden += grad @ weight[part]
            if of_weight is not None:
                torch.mm(grad.T, hidden, out=of_weight[part])
            if of_bias is not None:
                of_bias[part] = grad.sum(0)
            del grad
        of_hidden = None if of_hidden is None else of_hidden.to(hidden.dtype)
        return of_hidden, of_weight, of_bias, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, part: slice) -> Tensor:
    return linear(hidden, weight[part], None if bias is None else bias[part])


def _finished(logits: Tensor, steps: Steps) -> Tensor:
    for method, *arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return logits


def _columns(logits: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
    elsewhere = (local < 0) | (local >= logits.shape[1])
    return local.masked_fill(elsewhere, 0).unsqueeze(1), elsewhere


def _terms(logits: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
    columns, elsewhere = _columns(logits, local)
    picked = logits.gather(1, columns).squeeze(1).masked_fill_(elsewhere, -torch.inf)
    peak = logits.amax(1, keepdim=True).nan_to_num_(neginf=0)
    return logits.sub_(peak).exp_().sum(1).log_().add_(peak.squeeze(1)), picked


def _gradient(
    raw: Tensor, steps: Steps, total: Tensor, local: Tensor, of_total: Tensor, of_picked: Tensor
) -> Tensor:
    with torch.enable_grad():
        logits = _finished(raw.requires_grad_(), steps)
    columns, elsewhere = _columns(logits, local)
    grad = (logits - total.nan_to_num(neginf=0).unsqueeze(1)).exp_().mul_(of_total.unsqueeze(1))
    grad.scatter_add_(1, columns, of_picked.masked_fill(elsewhere, 0).unsqueeze(1))
    return grad if logits is raw else torch.autograd.grad(logits, raw, grad)[0]
