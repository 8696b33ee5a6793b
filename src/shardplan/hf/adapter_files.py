"""What PEFT saves for a LoRA adapter, and what merging the adapter adds to the base weights."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple, TypedDict

from torch import nn

from shardplan.hf.adapters import adapter_of, base_of, is_peft, plain_name
from shardplan.hf.meta_models import resizing_of
from shardplan.hf.peft_names import PEFT_PREFIX
from shardplan.hf.pretrained_models import is_pretrained_model

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Update(TypedDict):
    """A low-rank term to add to a weight."""

    down: str
    up: str
    scale: float
    transposed: bool


class SavedLora(NamedTuple):
    """Each dict of names goes from the name in a file to the name in the model."""

    config_text: str
    adapter: dict[str, str]
    base: dict[str, str]
    replaced: dict[str, str]
    """The base's tensors of which the adapter trains a whole copy."""
    updates: dict[str, list[Update]] | None
    """None unless the adapter is a plain product of two matrices everywhere."""


def has_adapters(model: nn.Module) -> bool:
    # transformers can also hold adapters itself, with no wrapper around the model.
    if is_pretrained_model(model) and getattr(model, "peft_config", None):
        return any(adapter_of(model, name) for name, _ in model.named_parameters())
    return is_peft(model)


def saved_lora(model: Any, names: Collection[str]) -> SavedLora | None:
    """None unless the model has one adapter, and that is LoRA."""
    (adapter, config), *others = model.peft_config.items()
    if others or config.peft_type != "LORA":
        return None
    prefix = base_of(model)[0]
    added = {name for name in names if adapter_of(model, name)}
    copies = {name for name in names if ".modules_to_save." in name}
    settings = json.dumps({**config.to_dict(), "inference_mode": True}, indent=2, default=sorted)
    return SavedLora(
        config_text=settings + "\n",
        adapter={
            PEFT_PREFIX + _adapter_key(name, adapter).removeprefix(prefix): name
            for name in sorted(added | copies | _changed_in_base(model, config, names, added))
        },
        base={plain_name(name, prefix): name for name in names if name not in added | copies},
        replaced={plain_name(name, prefix): name for name in copies},
        updates=_updates(model, added, adapter, prefix),
    )


def _changed_in_base(
    model: nn.Module, config: Any, saved: Collection[str], added: set[str]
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
