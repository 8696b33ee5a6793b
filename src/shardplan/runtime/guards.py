"""Refuses the things done to ordinary models that would go wrong on a sharded one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shardplan.compat.torch_private import DDP_FIRST_LOOKUP
from shardplan.errors import InputError

_EXPORT = "call shardplan.save on every rank, then shardplan.export"
_BEFORE = "Do that before shardplan.apply, and in the config's model.transform."
_REFUSED_METHODS = {
    "generate": f"To generate, {_EXPORT}, and load the export with from_pretrained.",
    "save_pretrained": f"To write the whole model, {_EXPORT}.",
    "push_to_hub": f"To publish the model, {_EXPORT}, and upload the export.",
    "gradient_checkpointing_enable": "The plan decides what is recomputed: set search.recompute.",
    "resize_token_embeddings": _BEFORE,
}
# What each wrapper looks up on a model before it changes anything.
_WRAPPERS = {
    DDP_FIRST_LOOKUP: "This model already reduces its gradients. Remove DistributedDataParallel.",
    "_is_accelerate_prepared": (
        "Trainer and Accelerator.prepare would split the batches and scale the loss a second time. "
        "Train a sharded model in a loop around model.forward_backward, as in examples/lora.py."
    ),
}
_CONVERSIONS = ("to", "to_empty", "type", "cpu", "cuda", "half", "bfloat16", "float", "double")


class Guarded(nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name in _WRAPPERS:
            raise InputError(_WRAPPERS[name])
        found = super().__getattr__(name)
        # A wrapper such as PEFT's passes these on to the model inside it.
        return partial(_refusal(name), self) if name in _REFUSED_METHODS else found

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InputError(
            "A sharded model cannot be copied or pickled. To save it, call shardplan.save on every "
            "rank. For a second model, build one and call shardplan.apply on it."
        )


def refusals_for(original: type[nn.Module]) -> dict[str, Any]:
    """The methods that override those of a model's own class."""
    refused = {name: _refusal(name) for name in _REFUSED_METHODS if hasattr(original, name)}
    return refused | {name: _idle_conversion(name) for name in _CONVERSIONS}


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(self: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"A sharded model has no {name}(). {_REFUSED_METHODS[name]}")

    return refuse


def _idle_conversion(name: str) -> Callable[..., Any]:
    def convert(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        for dtype, device in {(p.dtype, p.device) for p in self.parameters()}:
            probe, sample = nn.Module(), torch.empty(0, dtype=dtype, device=device)
            probe.register_buffer("sample", sample)
            result = getattr(probe, name)(*args, **kwargs).sample
            if name == "to_empty" or (result.dtype, result.device) != (dtype, device):
                raise InputError(
                    f"{name}() would change a sharded model, whose weights are {dtype} on {device} "
                    "as the plan says. Remove the call; train.precision sets the dtype."
                )
        return self

    return convert
