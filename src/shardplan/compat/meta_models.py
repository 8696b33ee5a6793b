"""Keeps what PEFT and transformers would lose when a script prepares a model on the meta device.

Loading a saved adapter there drops its values, and leaves no sign of where they came from. Resizing
the embeddings there fails, since the new rows start from the mean of the old. Both happen before
`shardplan.apply` is called, so `import shardplan` wraps these methods. The wrappers leave notes for
`apply` on the modules, and change nothing that a model with real tensors does.

This module is imported by every command, and so imports neither library, nor torch.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

_RESIZING = "_shardplan_resizing"
_LOADED = "_shardplan_loaded"
_ADAPTED = "_shardplan_has_saved_adapter"
_WATCHED = "_shardplan_is_watched"


@dataclass(frozen=True)
class Resizing:
    """What the calls of `resize_token_embeddings` on a model come to."""

    original_rows: int
    kept_rows: int
    rows: int
    from_mean: bool


def resizing_of(model: nn.Module) -> Resizing | None:
    """The call may have been made on a part, such as the language model of a multimodal one."""
    notes = (vars(module).get(_RESIZING) for module in model.modules())
    return next(filter(None, notes), None)


def loaded_value(module: nn.Module, attribute: str) -> Tensor | None:
    """The value that PEFT was to load into a module's meta tensor."""
    return vars(module).get(_LOADED, {}).get(attribute)


def forget_loaded_values(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_LOADED, None)
        vars(module).pop(_ADAPTED, None)


def had_saved_adapter(layer: nn.Module) -> bool:
    """Whether a saved adapter was loaded for this base layer while it was on the meta device."""
    return _ADAPTED in vars(layer)


def was_watched(peft_model: nn.Module) -> bool:
    """False for one that was built before `import shardplan`."""
    return _WATCHED in vars(peft_model)


def install() -> None:
    _after_import("peft.peft_model", _wrap_peft)
    _after_import("transformers.modeling_utils", _wrap_transformers)


def _wrap_transformers(modeling: ModuleType) -> None:
    resize = modeling.PreTrainedModel.resize_token_embeddings

    @functools.wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(resize).bind(self, *args, **kwargs)
        call.apply_defaults()
        weight = getattr(self.get_input_embeddings(), "weight", None)
        if weight is None:
            return resize(self, *args, **kwargs)
        before, from_mean = weight.shape[0], bool(call.arguments["mean_resizing"])
        if weight.is_meta:
            call.arguments["mean_resizing"] = False
        embeddings = resize(*call.args, **call.kwargs)
        rows = embeddings.weight.shape[0]
        if rows != before:
            last = vars(self).get(_RESIZING) or Resizing(before, before, before, from_mean)
            kept = min(last.kept_rows, rows)
            vars(self)[_RESIZING] = Resizing(last.original_rows, kept, rows, from_mean)
        return embeddings

    modeling.PreTrainedModel.resize_token_embeddings = resize_token_embeddings


def _wrap_peft(peft_model: ModuleType) -> None:
    import torch

    wrapper = peft_model.PeftModel
    construct, load_adapter, load = wrapper.__init__, wrapper.load_adapter, wrapper.load_state_dict

    @functools.wraps(construct)
    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        vars(self)[_WATCHED] = True

    @functools.wraps(load_adapter)
    def reading_real_values(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.get_default_device().type != "meta":
            return load_adapter(self, *args, **kwargs)
        with torch.device("cpu"):
            return load_adapter(self, *args, **kwargs)

    @functools.wraps(load)
    def keeping_values(self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        _keep_values(self, state_dict)
        return load(self, state_dict, *args, **kwargs)

    wrapper.__init__ = watched
    wrapper.load_adapter = reading_real_values
    wrapper.load_state_dict = keeping_values


def _keep_values(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    for path, module in model.named_modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for attribute, tensor in own:
            value = state_dict.get(f"{path}.{attribute}")
            if tensor.is_meta and value is not None and not value.is_meta:
                vars(module).setdefault(_LOADED, {})[attribute] = value.detach().cpu()
    for layer in model.modules():
        base_layer = getattr(layer, "base_layer", None)
        if base_layer is not None and any(_LOADED in vars(each) for each in layer.modules()):
            vars(base_layer)[_ADAPTED] = True


def _after_import(name: str, wrap: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        wrap(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, wrap))


class _ImportHook:
    """Has the usual finders find one module, and calls `wrap` once that has run."""

    def __init__(self, name: str, wrap: Callable[[ModuleType], None]) -> None:
        self._name, self._wrap, self._is_searching = name, wrap, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._wrap(module)

        loader.exec_module = execute_and_wrap
        return spec
