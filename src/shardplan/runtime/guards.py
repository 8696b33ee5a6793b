"""Refuses the things done to ordinary models that would go wrong on a sharded one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from shardplan.errors import InputError

_EXPORT = "call shardplan.save on every rank, then shardplan.export"
_BEFORE = "Do that before shardplan.apply, and in the config's model.transform."
_REFUSED_METHODS = {
    "save_pretrained": f"To write the whole model, {_EXPORT}.",
    "push_to_hub": f"To publish the model, {_EXPORT}, and upload the export.",
    "gradient_checkpointing_enable": "The plan decides what is recomputed: set search.recompute.",
    "resize_token_embeddings": _BEFORE,
    "to_empty": "It would change weights that shardplan.apply has filled already. Remove the call.",
}
_ACCELERATES_FIRST_LOOKUP = "_is_accelerate_prepared"


class Guarded(nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name == _ACCELERATES_FIRST_LOOKUP:
            raise InputError(
                "Trainer and Accelerator.prepare would split the batches and scale the loss a "
                "second time. Use shardplan.trainer(Trainer) in place of Trainer, or train in a "
                "loop around model.forward_backward."
            )
        found = super().__getattr__(name)
        # A wrapper such as PEFT's passes these on to the model inside it.
        return partial(_refusal(name), self) if name in _REFUSED_METHODS else found

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their like end here, even when they are called on a module around it."""
        for dtype, device in {(p.dtype, p.device) for p in self.parameters()}:
            converted = fn(torch.empty(0, dtype=dtype, device=device))
            if (converted.dtype, converted.device) != (dtype, device):
                raise InputError(
                    f"This conversion would change a sharded model, whose weights are {dtype} on "
                    f"{device} as the plan says. Remove the call; train.precision sets the dtype."
                )
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InputError(
            "A sharded model cannot be copied or pickled. To save it, call shardplan.save on every "
            "rank. For a second model, build one and call shardplan.apply on it."
        )


def refusals_for(original: type[nn.Module]) -> dict[str, Any]:
    """The methods that override those of a model's own class."""
    return {name: _refusal(name) for name in _REFUSED_METHODS if hasattr(original, name)}


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(self: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"A sharded model has no {name}(). {_REFUSED_METHODS[name]}")

    return refuse


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    if any(isinstance(module, Guarded) for module in child.modules()):
        raise InputError(
            "A sharded model already reduces its gradients. Remove DistributedDataParallel; with "
            "Lightning, pass strategy=shardplan.LightningStrategy()."
        )


nn.modules.module.register_module_module_registration_hook(_refuse_ddp)
