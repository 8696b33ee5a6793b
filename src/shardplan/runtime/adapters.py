"""Sees through PEFT's wrappers, without importing PEFT."""

from itertools import pairwise
from typing import Any

from torch import nn

from shardplan.compat.peft_names import unwrapped_name


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def base_of(model: nn.Module) -> tuple[str, Any]:
    """The model inside a PEFT wrapper, and the prefix of its tensors' names."""
    base = model.get_base_model() if is_peft(model) else model  # type: ignore[operator]
    path = next(path for path, module in model.named_modules() if module is base)
    return path and f"{path}.", base


def plain_name(name: str, prefix: str) -> str:
    """What the base model calls a tensor."""
    return unwrapped_name(name.removeprefix(prefix))


def adapter_of(model: nn.Module, name: str) -> tuple[Any, str] | None:
    """For a tensor that an adapter added: the adapted layer, and the adapter's name."""
    module, steps = model, name.split(".")
    for step, following in pairwise(steps):
        is_added = step in getattr(type(module), "adapter_layer_names", ())
        if is_added and step != "modules_to_save":
            return module, following
        module = getattr(module, step)
    return None
