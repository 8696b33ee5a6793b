"""What an export of a model holds. A checkpoint records it, so that exporting needs no model."""

import json
from collections import Counter
from functools import partial
from typing import Any, NotRequired, TypedDict

from torch import nn

from shardplan.checkpoint import rearranging
from shardplan.checkpoint.tensor_files import SINGLE_FILE
from shardplan.hf import pretrained_models
from shardplan.hf.adapters import adapter_of, base_of, is_peft, plain_name
from shardplan.hf.meta_models import resizing_of

_PEFT_PREFIX = "base_model.model."


class Update(TypedDict):
    """A low-rank term to add to a weight."""

    down: str
    up: str
    scale: float
    transposed: bool


class Folder(TypedDict):
    weights_file: str
    tensors: dict[str, str]
    """For each of the model's names, the name in the checkpoint."""
    updates: dict[str, list[Update]]
    texts: dict[str, str]
    recipes: NotRequired[dict[str, rearranging.Recipe]]
    """Each exported tensor in terms of `tensors`. Without it, those are exported as they are."""
    total_parameters: NotRequired[int]


def describe_export(model: nn.Module) -> dict[str, Folder]:
    """The export's folders, by their paths inside it."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    firsts: dict[int, str] = {}
    saved = {
        name: firsts.setdefault(id(tensor), name)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in own
    }
    # transformers can also hold adapters itself, with no wrapper around the model.
    configs: Any = getattr(model, "peft_config", None)
    added = {name for name in saved if adapter_of(model, name)}
    holds_adapters = bool(configs and added) and pretrained_models.is_pretrained_model(model)
    if not is_peft(model) and not holds_adapters:
        return {".": _model_folder(model, saved, {})}
    if len(configs) > 1 or next(iter(configs.values())).peft_type != "LORA":
        # Under the wrapper's own names, for load_state_dict.
        return {".": Folder(weights_file=SINGLE_FILE, tensors=saved, updates={}, texts={})}
    ((adapter, config),) = configs.items()
    prefix, base = base_of(model)
    copies = {name for name in saved if ".modules_to_save." in name}
    settings = json.dumps({**config.to_dict(), "inference_mode": True}, indent=2, default=sorted)
    adapter_folder = Folder(
        weights_file="adapter_model.safetensors",
        tensors={
            _PEFT_PREFIX + _adapter_key(name, adapter).removeprefix(prefix): saved[name]
            for name in sorted(added | copies | _changed_in_base(model, config, saved, added))
        },
        updates={},
        texts={"adapter_config.json": settings + "\n"},
    )
    plain = {plain_name(name, prefix): saved[name] for name in saved if name not in added | copies}
    replaced = {plain_name(name, prefix): saved[name] for name in copies}
    updates = _updates(model, added, adapter, prefix)
    uses = Counter(plain.values())
    if updates is None or any(uses[plain.get(name, "")] != 1 for name in (*updates, *replaced)):
        return {"base": _model_folder(base, plain, {}), "adapter": adapter_folder}
    return {".": _model_folder(base, plain | replaced, updates), "adapter": adapter_folder}


def _changed_in_base(
    model: nn.Module, config: Any, saved: dict[str, str], added: set[str]
) -> set[str]:
    """What PEFT saves with an adapter: the biases that it trains, and resized embeddings."""
    names = {name for name in saved if ".original_module." not in name}
    changed = set()
    if config.bias == "all":
        changed = {name for name in names if name.endswith("bias")}
    elif config.bias == "lora_only":
        changed = {name.partition(".lora_")[0] + ".base_layer.bias" for name in added} & names
    base = base_of(model)[1]
    if resizing_of(base):
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        for path, module in model.named_modules():
            if module in layers:
                changed |= {name for name in names if name.startswith(f"{path}.")}
    return changed


def _adapter_key(name: str, adapter: str) -> str:
    if adapter not in name.split("."):
        return name
    before, _, after = name.rpartition(f".{adapter}")
    key = before.removesuffix(".modules_to_save") + after
    return key.removesuffix(".weight") if "lora_magnitude_vector" in key else key


def _updates(
    model: nn.Module, added: set[str], adapter: str, prefix: str
) -> dict[str, list[Update]] | None:
    """None unless every adapter is a plain product of two matrices."""
    down, up = (f".lora_{half}.{adapter}.weight" for half in "AB")
    if not all(name.endswith((down, up)) for name in added):
        return None
    updates = {}
    for path in sorted(name.removesuffix(down) for name in added if name.endswith(down)):
        layer: Any = model.get_submodule(path)
        if type(layer).__name__ != "Linear" or getattr(layer, "lora_variant", None):
            return None
        scale, transposed = float(layer.scaling[adapter]), bool(layer.fan_in_fan_out)
        update = Update(down=path + down, up=path + up, scale=scale, transposed=transposed)
        updates[plain_name(f"{path}.weight", prefix)] = [update]
    return updates


def _model_folder(model: Any, tensors: dict[str, str], updates: dict[str, list[Update]]) -> Folder:
    """`tensors` has the names that `model` would have without adapters."""
    if not pretrained_models.is_pretrained_model(model):
        return Folder(weights_file=SINGLE_FILE, tensors=tensors, updates=updates, texts={})
    # from_pretrained ties these again.
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    left_out = {name for name in tied if tensors.get(name) == tensors.get(tied[name])}
    left_out |= pretrained_models.names_not_saved(model)
    own = {plain_name(name, ""): t for name, t in model.state_dict(keep_vars=True).items()}
    parameters = {saved: own[name] for name, saved in tensors.items()}
    tensors = {name: saved for name, saved in tensors.items() if name not in left_out}
    folder = Folder(
        weights_file=SINGLE_FILE,
        tensors=tensors,
        updates=updates,
        texts=pretrained_models.settings_files(model),
        total_parameters=sum(t.numel() for t in parameters.values() if isinstance(t, nn.Parameter)),
    )
    convert = partial(pretrained_models.under_saved_names, model)
    # Where saving computes new values, the model's own names stay. from_pretrained takes both.
    if recipes := rearranging.record(convert, {name: own[name] for name in tensors}):
        folder["recipes"] = recipes
    return folder
