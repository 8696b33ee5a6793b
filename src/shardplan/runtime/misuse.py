"""The calls of a sharded model that cannot be run.

What only some ranks can see is returned, so that the batch checks raise it on all of them.
"""

from collections.abc import Mapping

from torch import Tensor

from shardplan.compat.torch_private import has_backward_hooks
from shardplan.errors import InputError
from shardplan.program.lower import Program
from shardplan.runtime.traces.variants import Variant


def gradient_hook(parameters: Mapping[str, Tensor]) -> str | None:
    for name, parameter in parameters.items():
        if has_backward_hooks(parameter):
            return (
                f"{name} has a gradient hook, which a sharded run never calls. Do the hook's work "
                "on .grad after the backward pass."
            )
    return None


def freezing_under_stages(parameters: Mapping[str, Tensor], planned: Variant) -> str | None:
    for (name, parameter), trainable in zip(parameters.items(), planned.trainable, strict=True):
        if parameter.requires_grad != trainable:
            return (
                f"{name} was frozen or unfrozen after apply, which training under pipeline stages "
                "does not allow. Do that before apply, and in the config's model.transform."
            )
    return None


def refuse_untrainable(
    variant: Variant, planned: Variant, micro_batches: int, surrogate: bool
) -> None:
    graph = variant.trace.graph
    if micro_batches > 1 and planned.is_separable and not variant.is_separable:
        raise InputError(
            "For this batch the model's code takes a path that cannot be cut into micro-batches "
            "without changing the loss. Plan with batch.micro_batches = 1."
        )
    if graph.loss is None or not (variant.trace.has_loss or surrogate):
        raise InputError(
            "forward returned no loss for this batch. Pass the labels, name a loss in the "
            "config's model.loss, or call the model and compute the loss in your script."
        )
    if not graph.types[graph.loss].differentiable:
        raise InputError("The loss depends on no trainable parameter. Unfreeze some.")


def refuse_strays(program: Program, homes: Mapping[str, list[int]]) -> None:
    for name in (name for segment in program.segments for name in segment.parameters):
        if not set(program.parameter_stages[name]) <= set(homes[name]):
            raise InputError(
                f"This call needs {name} on a pipeline stage that does not hold it. Call the "
                "model as it was planned, or plan without stages."
            )
