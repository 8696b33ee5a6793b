"""Ops that are traced as other ops, because their parts split better than the whole.

A decomposition is ordinary torch code, run under the recorder. It returns `NotImplemented` to
have the op recorded as it is.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardplan.trace.traced import Untraceable

if TYPE_CHECKING:
    from shardplan.trace.recorder import Recorder

Arguments = dict[str, Any]
Decomposition = Callable[["Recorder", Any, Arguments], Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}

NO_REDUCTION, MEAN, SUM = range(3)


def decomposes(*names: str) -> Callable[[Decomposition], Decomposition]:
    def decorate(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update({f"aten.{name}": function for name in names})
        return function

    return decorate


@decomposes("zeros_like", "ones_like", "full_like", "empty_like")
@decomposes("new_zeros", "new_ones", "new_full", "new_empty", "empty.memory_format")
def _filled(recorder: "Recorder", op: Any, args: Arguments) -> Tensor:
    """These read nothing but a shape and a dtype. Replicas must agree, so `empty` is zeros."""
    like = args.get("self")
    dtype = args["dtype"] or (torch.get_default_dtype() if like is None else like.dtype)
    value = args.get("fill_value", int("ones" in str(op)))
    return torch.full(args["size"] if "size" in args else args["self"].shape, value, dtype=dtype)


@decomposes("rand_like", "randn_like")
def _drawn(recorder: "Recorder", op: Any, args: Arguments) -> Tensor:
    draw = torch.randn if "randn" in str(op) else torch.rand
    return draw(args["self"].shape, dtype=args["dtype"] or args["self"].dtype)


@decomposes("expand_as", "view_as", "reshape_as")
def _shaped_as(recorder: "Recorder", op: Any, args: Arguments) -> Tensor:
    method = op.overloadpacket.__name__.removesuffix("_as")
    return getattr(args["self"], method)(args["other"].shape)


@decomposes("type_as", "to.other")
def _typed_as(recorder: "Recorder", op: Any, args: Arguments) -> Tensor:
    return args["self"].to(args["other"].dtype)


@decomposes("dropout")
def _dropout(recorder: "Recorder", op: Any, args: Arguments) -> Any:
    return NotImplemented if args["train"] and args["p"] else args["input"]


@decomposes("embedding")
def _embedding(recorder: "Recorder", op: Any, args: Arguments) -> Any:
    if args["sparse"]:
        raise Untraceable("its embedding has sparse gradients; set sparse=False")
    return NotImplemented


@decomposes("layer_norm", "rms_norm", "group_norm")
def _norm(recorder: "Recorder", op: Any, args: Arguments) -> Any:
    """In mixed precision, a norm's weights may differ from its input in dtype."""
    dtype = args["input"].dtype
    weights = {key: args[key].to(dtype) for key in ("weight", "bias") if args.get(key) is not None}
    return recorder.record(str(op), op, {**args, **weights})


@decomposes("cross_entropy_loss")
def _cross_entropy(recorder: "Recorder", op: Any, args: Arguments) -> Tensor:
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
