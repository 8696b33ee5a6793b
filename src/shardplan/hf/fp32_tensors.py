"""Finds the tensors that a model keeps in fp32 under any precision, such as a router's bias."""

import copy
import re
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shardplan.hf.peft_names import unwrapped_name

_PINNED = "_keep_in_fp32_modules_strict"
_built_in_fp32: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def precisions(model: nn.Module, precision: str) -> dict[str, str]:
    """For each name of a parameter, the plan's `precision`, or "fp32" where the model pins it."""
    pinned = pinned_to_fp32(model, precision)
    return {
        name: "fp32" if name in pinned else precision
        for name, _ in model.named_parameters(remove_duplicate=False)
    }


def pinned_to_fp32(model: nn.Module, precision: str) -> set[str]:
    """The names of the parameters and buffers that stay in fp32 though `precision` is lower.

    They are those that `from_pretrained(dtype=torch.bfloat16)` would leave in fp32: the ones that
    a class lists in `_keep_in_fp32_modules_strict`, and the parameters that a constructor of
    transformers makes in fp32 whatever the default dtype.
    """
    if precision == "fp32":
        return set()
    pinned: set[int] = set()
    for module in model.modules():
        # `hasattr(module, ...)` would hold for PEFT's wrappers too, which pass lookups on.
        if not hasattr(type(module), _PINNED) and _PINNED not in vars(module):
            continue
        declared = getattr(module, _PINNED) or ()
        patterns = [pattern.replace("*", ".*") for pattern in declared]
        constructed = _parameters_built_in_fp32(module)
        for name, tensor in _named_tensors(module):
            name = unwrapped_name(name)
            if name in constructed or any(re.search(pattern, name) for pattern in patterns):
                pinned.add(id(tensor))
    return {name for name, tensor in _named_tensors(model) if id(tensor) in pinned}


def _named_tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]


def _parameters_built_in_fp32(model: Any) -> set[str]:
    """A model that was built in fp32 does not show them, so this builds a bf16 twin on meta."""
    if model not in _built_in_fp32:
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                twin = model._from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
        except Exception:
            # It is no model of transformers, or its constructor needs more than a config.
            twin = nn.Module()
        _built_in_fp32[model] = {
            name for name, parameter in twin.named_parameters() if parameter.dtype == torch.float32
        }
    return _built_in_fp32[model]
