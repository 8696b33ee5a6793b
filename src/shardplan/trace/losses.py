"""Finds the loss in what a model returns, and gives `forward` the inputs that are its own."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def find_loss(output: Any, depends: Callable[[Any, Any], bool] | None = None) -> Any:
    """A scalar, a `loss` field or key, a tuple's first item, or the loss in `(logits, loss)`.

    `depends(a, b)` tells whether one tensor is computed from another. By default autograd does.
    """
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = _loss_among(output, depends or _depends_in_autograd)
    return output if is_scalar(output) and output.is_floating_point() else None


def _loss_among(items: Any, depends: Callable[[Any, Any], bool]) -> Any:
    """A scalar that is not computed from the predictions beside it, as a balancing loss or a KL
    term is not, is only a part of the loss."""
    first, *others = items
    scalars = [item for item in others if is_scalar(item) and item.requires_grad]
    is_prediction = isinstance(first, Tensor) and first.requires_grad and not is_scalar(first)
    if is_prediction and len(scalars) == 1 and depends(scalars[0], first):
        return scalars[0]
    return first


def _depends_in_autograd(result: Tensor, source: Tensor) -> bool:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return source.grad_fn in seen


def surrogate_loss(outputs: list[Tensor], is_frozen: bool = False) -> Any:
    """A loss for a model that returns none, so that its step can be priced and verified."""
    counted = [output for output in outputs if output.requires_grad]
    if is_frozen and not counted:
        counted = [output for output in outputs if output.is_floating_point()]
    terms = [output.float().square().mean() for output in counted]
    return sum(terms[1:], terms[0]) if terms else None


def is_scalar(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and all(type(n) is int and n == 1 for n in output.shape)


def without_targets(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a batch that `forward` accepts. The rest is for `model.loss` alone."""
    declared = inspect.signature(model.forward).parameters
    if any(each.kind is each.VAR_KEYWORD for each in declared.values()):
        return dict(batch)
    return {name: value for name, value in batch.items() if name in declared}
