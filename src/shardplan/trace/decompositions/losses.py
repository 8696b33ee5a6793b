"""Losses, as a loss per sample and then a sum or a mean."""

from typing import Any

import torch
from torch import Tensor

from shardplan.sharding.rules.losses import BY_ELEMENT, MEAN, NO_REDUCTION, SUM
from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes, kind


@decomposes(*BY_ELEMENT, "cosine_embedding_loss", "triplet_margin_loss")
def _per_sample(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    losses = recorder.record(str(op), op, {**args, "reduction": NO_REDUCTION})
    return reduce_losses(losses, args["reduction"])


@decomposes("multi_margin_loss", "multilabel_margin_loss")
def _margin(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    """For a lone sample, fake and real kernels disagree on the shape of the loss."""
    if args["self"].dim() == 2:
        return _per_sample(recorder, op, args)
    per_class = kind(op) == "multilabel_margin_loss"
    target = args["target"].reshape((1, -1) if per_class else (1,))
    one_row = {**args, "self": args["self"].reshape(1, -1), "target": target}
    return _per_sample(recorder, op, one_row).reshape(())


@decomposes("ctc_loss")
def _ctc(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    scores, targets = args["log_probs"], args["targets"]
    lengths = {
        name: torch.as_tensor(args[name]).reshape(-1)
        for name in ("input_lengths", "target_lengths")
    }
    is_batched = scores.dim() == 3
    losses = recorder.kernel(
        "ctc_losses",
        log_probs=scores if is_batched else scores.unsqueeze(1),
        targets=targets,
        **lengths,
        blank=args["blank"],
        zero_infinity=args["zero_infinity"],
    )
    if args["reduction"] == MEAN:
        losses = losses / lengths["target_lengths"].clamp_min(1)
    return reduce_losses(losses if is_batched else losses.squeeze(0), args["reduction"])


@decomposes("nll_loss_nd", "nll_loss", "nll_loss2d")
def _negative_log_likelihood(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    any_rank = torch.ops.aten.nll_loss_nd.default
    losses = recorder.record(str(any_rank), any_rank, {**args, "reduction": NO_REDUCTION})
    target, weight = args["target"].long(), args["weight"]
    counted = target != args["ignore_index"]
    shares = counted if weight is None else weight.take(target * counted) * counted
    return reduce_losses(losses, args["reduction"], shares)


@decomposes("cross_entropy_loss")
def _cross_entropy(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    logits, target, weight = args["self"], args["target"], args["weight"]
    if logits.dim() == 1:
        one_row = {**args, "self": logits[None], "target": target[None]}
        return _cross_entropy(recorder, op, one_row).reshape(())
    classes, smoothing = logits.shape[1], args["label_smoothing"]
    by_class = None if weight is None else weight.view(classes, *[1] * (logits.dim() - 2))
    if target.is_floating_point():
        mass = target * (1 - smoothing) + smoothing / classes if smoothing else target
        log_odds = logits - logits.logsumexp(1, keepdim=True)
        losses = -(log_odds * (mass if by_class is None else mass * by_class)).sum(1)
        return reduce_losses(losses, args["reduction"])
    target = target.long()
    total, picked = recorder.kernel(
        "class_terms",
        logits=logits,
        target=target,
        ignore_index=args["ignore_index"],
        classes=classes,
        start=0,
    ).unbind()
    counted = target != args["ignore_index"]
    losses, shares = total - picked, counted
    if weight is not None:
        shares = weight[target * counted] * counted
        losses = losses * shares
    if smoothing:
        if by_class is None:
            spread = total - logits.mean(1)
        else:
            spread = (total * weight.sum() - (logits * by_class).sum(1)) / classes
        losses = losses * (1 - smoothing) + spread * smoothing
    return reduce_losses(torch.where(counted, losses, 0), args["reduction"], shares)


def reduce_losses(losses: Tensor, reduction: int, shares: Tensor | None = None) -> Tensor:
    """A mean is a sum over a count, so that both can be completed over ranks and micro-batches."""
    if reduction == MEAN:
        return losses.mean() if shares is None else losses.sum() / shares.sum()
    return losses.sum() if reduction == SUM else losses
