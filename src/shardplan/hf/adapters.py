"""Sees through PEFT's wrappers, without importing PEFT."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from shardplan.errors import InputError
from shardplan.hf.meta_models import had_saved_adapter, resizing_of, was_watched
from shardplan.hf.peft_names import unwrapped_name

_LEAVE_BASE_ALONE = (True, False, "gaussian", "orthogonal", "eva")
"""The values of `init_lora_weights` that do not rewrite the base weights, as PiSSA does."""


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


def is_frozen_base(model: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether this is a weight that fine-tuning leaves as it was loaded."""
    if not isinstance(tensor, nn.Parameter) or tensor.requires_grad or adapter_of(model, name):
        return False
    base = base_of(model)[1]
    if not resizing_of(base):
        return ".modules_to_save." not in name
    # Resized embeddings have rows that the base's own files lack.
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    return not any(tensor is each for layer in layers if layer for each in layer.parameters())


def adapter_initializer(
    model: nn.Module, name: str, layer: Any, adapter: str
) -> Callable[[], object]:
    configs = (vars(module).get("peft_config", {}) for module in model.modules())
    config = next((each[adapter] for each in configs if adapter in each), None)
    method = getattr(config, "init_lora_weights", None)
    if method not in (True, False, "gaussian") or not hasattr(layer, "reset_lora_parameters"):
        raise InputError(
            f"The adapter weight {name} cannot be initialised on a meta model: only LoRA with "
            'init_lora_weights True, False or "gaussian" can. Build it with real tensors.'
        )
    return partial(layer.reset_lora_parameters, adapter, method)


def check_meta_adapters(model: nn.Module) -> None:
    """Refuse a saved adapter that was to change base weights, which were on the meta device."""
    for path, layer in model.named_modules():
        for key, child in layer.named_children():
            if not had_saved_adapter(child) or not any(p.is_meta for p in child.parameters()):
                continue
            if key != "base_layer" or getattr(layer, "merged", False):
                raise InputError(
                    f"A saved adapter was merged into {path} on the meta device, which has no "
                    "weights to add it to. Leave it unmerged, or merge it into a real model."
                )
    for module in model.modules():
        configs = vars(module).get("peft_config")
        if configs and any(parameter.is_meta for parameter in module.parameters()):
            for name, config in configs.items():
                method = getattr(config, "init_lora_weights", True)
                if method not in _LEAVE_BASE_ALONE:
                    raise InputError(
                        f"The adapter {name} has init_lora_weights={method!r}, which rewrites the "
                        "base weights, and they are on the meta device. Build it with real tensors."
                    )
        if is_peft(module) and not was_watched(module) and _has_meta_adapter(module):
            warnings.warn(
                "This PEFT model was built before `import shardplan`, so its adapters on the meta "
                "device start anew. To go on from a saved one, import shardplan first.",
                stacklevel=1,
            )


def _has_meta_adapter(model: nn.Module) -> bool:
    return any(p.is_meta and adapter_of(model, name) for name, p in model.named_parameters())
