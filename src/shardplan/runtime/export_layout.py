"""What an export of a model holds. A checkpoint records it, so that exporting needs no model."""

import copy
import json
from collections import Counter
from typing import Any, TypedDict

from torch import nn

from shardplan.runtime.adapters import adapter_of, base_of, is_peft, plain_name
from shardplan.runtime.tensor_files import SINGLE_FILE


class Update(TypedDict):
    """A low-rank term to add to a weight."""

    down: str
    up: str
    scale: float
    transposed: bool


class Folder(TypedDict):
    weights_file: str
    tensors: dict[str, str]
    """For each exported name, the name in the checkpoint."""
    updates: dict[str, list[Update]]
    texts: dict[str, str]


def describe_export(model: nn.Module) -> dict[str, Folder]:
    """The export's folders, by their paths inside it."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    firsts: dict[int, str] = {}
    saved = {
        name: firsts.setdefault(id(tensor), name)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in own
    }
    if not is_peft(model):
        return {".": _model_folder(model, saved, {})}
    peft: Any = model
    configs = peft.peft_config
    if len(configs) > 1 or next(iter(configs.values())).peft_type != "LORA":
        # Under the wrapper's own names, for load_state_dict.
        return {".": Folder(weights_file=SINGLE_FILE, tensors=saved, updates={}, texts={})}
    ((adapter, config),) = configs.items()
    prefix, base = base_of(model)
    added = {name for name in saved if adapter_of(model, name)}
    copies = {name for name in saved if ".modules_to_save." in name}
    settings = json.dumps({**config.to_dict(), "inference_mode": True}, indent=2, default=sorted)
    adapter_folder = Folder(
        weights_file="adapter_model.safetensors",
        tensors={_adapter_key(name, adapter): saved[name] for name in sorted(added | copies)},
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


def _adapter_key(name: str, adapter: str) -> str:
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
    texts = {}
    if hasattr(model, "save_pretrained") and hasattr(
        getattr(model, "config", None), "to_diff_dict"
    ):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
        texts["config.json"] = config.to_json_string()
        if generation := getattr(model, "generation_config", None):
            texts["generation_config.json"] = generation.to_json_string()
        # from_pretrained ties these again.
        tied = getattr(model, "all_tied_weights_keys", None) or {}
        tensors = {
            name: saved
            for name, saved in tensors.items()
            if name not in tied or tensors.get(tied[name]) != saved
        }
    return Folder(weights_file=SINGLE_FILE, tensors=tensors, updates=updates, texts=texts)
