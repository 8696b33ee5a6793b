"""Makes a whole program one node of the script's own autograd graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.autograd import is_plain_backward
from shardplan.compat.torch_private import write_count
from shardplan.errors import InputError
from shardplan.runtime.execution.accumulation import Accumulator
from shardplan.runtime.execution.input_gradients import InputGradients


@dataclass
class AwaitingBackward:
    """A forward pass that waits for its backward."""

    backward: Callable[[list[Tensor | None]], None]
    """Takes the results' gradients."""
    accumulator: Accumulator
    inputs: InputGradients
    parameters: Sequence[Tensor]
    """The trainable ones."""
    read_again: Mapping[str, Tensor]
    """What backward may read, and the script could write to before then."""


def attached(
    pending: AwaitingBackward, results: list[Tensor], tracked: Sequence[int]
) -> list[Tensor]:
    """A program's results, such that the script's own `backward()` runs the program's."""
    sources = *pending.parameters, *pending.inputs.sources
    # A pipeline stage with nothing to train still has to take part in backward.
    anchor = torch.empty(0, requires_grad=True)
    attached = _Results.apply(pending, results, tracked, anchor, *sources)
    outputs = list(results)
    for position, tensor in zip(tracked, attached, strict=True):
        outputs[position] = tensor
    return outputs


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pending: AwaitingBackward, results: list[Tensor], tracked: list[int], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.pending, ctx.count, ctx.tracked = pending, len(results), tracked
        ctx.is_sharded_call = True  # For a sharded model that is given these results.
        ctx.writes = _write_counts(pending.read_again)
        ctx.set_materialize_grads(False)
        return tuple(results[position].detach() for position in tracked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pending: AwaitingBackward | None = ctx.pending
        if pending is None or torch.is_grad_enabled():
            raise InputError(
                "A sharded model's forward can be differentiated only once, so retain_graph and "
                "create_graph do not work. Add the losses up, and call backward on the sum."
            )
        for name, count in _write_counts(pending.read_again).items():
            if count != ctx.writes[name]:
                raise InputError(
                    f"{name} was modified in place between a forward pass and its backward, which "
                    "needs the earlier values. Call backward before you change it."
                )
        ctx.pending = None
        given = list(map(dict(zip(ctx.tracked, grads, strict=True)).get, range(ctx.count)))
        run = _add_to_grads if is_plain_backward() else _return_grads
        return None, None, None, None, *run(pending, given), *pending.inputs.reduced()


def _add_to_grads(pending: AwaitingBackward, given: list[Tensor | None]) -> list[Tensor | None]:
    """Writing `.grad` here spares autograd a copy of every gradient."""
    pending.backward(given)
    return [None] * len(pending.parameters)


def _return_grads(pending: AwaitingBackward, given: list[Tensor | None]) -> list[Tensor | None]:
    """Autograd then keeps only those that it was asked for."""
    earlier = [parameter.grad for parameter in pending.parameters]
    try:
        for parameter in pending.parameters:
            parameter.grad = None
        with pending.accumulator.putting_off("nothing"):
            pending.backward(given)
        return [parameter.grad for parameter in pending.parameters]
    finally:
        for parameter, grad in zip(pending.parameters, earlier, strict=True):
            parameter.grad = grad


def _write_counts(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: write_count(t) for name, t in tensors.items() if not t.is_inference()}
