"""Keeps what PEFT and transformers would lose when a script prepares a model on the meta device.

Loading a saved adapter or a state dict there drops the values, and leaves no sign of where they
came from. Resizing the embeddings there fails, since the new rows start from the mean of the old.
Both happen before `shardplan.apply` is called, so `import shardplan` wraps these methods. The
wrappers leave notes for `apply` on the modules, and change nothing that a real model does.

This module is imported by every command, and so imports neither library, nor torch.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

Method = Callable[..., Any]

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
    return next((Resizing(*note) for note in notes if note), None)


def loaded_value(module: nn.Module, attribute: str) -> Tensor | None:
    """The value that was loaded into a module's tensor while that was on the meta device."""
    value = vars(module).get(_LOADED, {}).get(attribute)
    if value is None or getattr(module, attribute).is_meta:
        return value
    return getattr(module, attribute)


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
    model = modeling.PreTrainedModel
    _wrap(model, "resize_token_embeddings", _resize_token_embeddings)
    _wrap(model, "load_adapter", _load_adapter_to_cpu)
    _wrap(model, "load_state_dict", _load_state_dict)


def _wrap_peft(peft_model: ModuleType) -> None:
    model = peft_model.PeftModel
    _wrap(model, "__init__", _construct_watched)
    _wrap(model, "load_adapter", _outside_meta_context)
    _wrap(model, "load_state_dict", _load_adapter_state)


def _wrap(owner: type, name: str, wrapper: Method) -> None:
    """`wrapper` takes the original method, and then its arguments."""
    original = getattr(owner, name, None)
    if original is None:
        return  # A release without the method must still import.

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def _resize_token_embeddings(resize: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    weight = getattr(model.get_input_embeddings(), "weight", None)
    if weight is None:
        return resize(model, *args, **kwargs)
    call = inspect.signature(resize).bind(model, *args, **kwargs)
    call.apply_defaults()
    before, from_mean = weight.shape[0], bool(call.arguments["mean_resizing"])
    if weight.is_meta:
        call.arguments["mean_resizing"] = False
    embeddings = resize(*call.args, **call.kwargs)
    rows = embeddings.weight.shape[0]
    if rows != before:
        last = resizing_of(model) or Resizing(before, before, before, from_mean)
        resizing = Resizing(last.original_rows, min(last.kept_rows, rows), rows, from_mean)
        # As a tuple, so that a pickled model opens where shardplan is not installed.
        vars(model)[_RESIZING] = astuple(resizing)
    return embeddings


def _construct_watched(construct: Method, model: Any, /, *args: Any, **kwargs: Any) -> None:
    construct(model, *args, **kwargs)
    vars(model)[_WATCHED] = True


def _outside_meta_context(load: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.device("meta")`, even reading a file may give meta tensors."""
    import torch

    if torch.get_default_device().type != "meta":
        return load(*args, **kwargs)
    with torch.device("cpu"):
        return load(*args, **kwargs)


def _load_adapter_to_cpu(load: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers puts an adapter on the model's device, unless the model has a device map."""
    if model.device.type != "meta" or hasattr(model, "hf_device_map"):
        return load(model, *args, **kwargs)
    before = {name for name, tensor in model.state_dict().items() if not tensor.is_meta}
    model.hf_device_map = {"": "cpu"}
    try:
        report = _outside_meta_context(load, model, *args, **kwargs)
    finally:
        del model.hf_device_map
    _note_values(model, {k: v for k, v in model.state_dict().items() if k not in before})
    return report


def _load_state_dict(
    load: Method, model: Any, /, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    if assign:
        return load(model, state_dict, strict, assign)
    return _load_adapter_state(load, model, state_dict, strict, assign)


def _load_adapter_state(
    load: Method, model: Any, /, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    """PEFT loses even values that are assigned, as it then moves them to the base's device."""
    metas = {name for name, tensor in _named_tensors(model) if tensor.is_meta}
    result = load(model, state_dict, *args, **kwargs)
    _note_values(model, {name: state_dict[name] for name in metas if name in state_dict})
    return result


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]


def _note_values(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        if value.is_meta:
            continue
        path, _, attribute = name.rpartition(".")
        vars(model.get_submodule(path)).setdefault(_LOADED, {})[attribute] = value.detach().cpu()
        steps = name.split(".")
        for depth, step in enumerate(steps):
            layer = model.get_submodule(".".join(steps[:depth]))
            is_added = step in getattr(type(layer), "adapter_layer_names", ())
            if is_added and hasattr(layer, "base_layer"):
                vars(layer.base_layer)[_ADAPTED] = True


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
