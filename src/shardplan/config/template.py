"""The commented config that `shardplan init` writes."""

from shardplan.config.load import LoadedConfig
from shardplan.config.toml import parse_override, to_toml

_KEYS: dict[str, dict[str, tuple[object, str]]] = {
    "model": {"hf": ("Qwen/Qwen3-8B", "A hub id, a folder or a config.json.")},
    "model.lora": {"rank": (16, "Train LoRA adapters in place of all weights.")},
    "batch": {
        "global_size": (32, "Samples in one optimizer step, over all devices."),
        "seq_len": (4096, "The longest sequence."),
        "masking": ("padded", '"padded" with an attention_mask, "packed" with position_ids.'),
    },
    "train": {
        "target": ("deepspeed", "Or shardplan, transformers, torchtitan or megatron."),
        "precision": ("bf16", 'By default "bf16-mixed" on GPUs, and "fp32" on CPUs.'),
        "optimizer": ("adamw-fused", "It needs less memory than torch's default AdamW."),
        "tokens": (1e9, "Of the whole run, for its hours and its cost."),
    },
    "cluster": {
        "device": ("h100-sxm", "A preset. Any of its figures can be overridden here."),
        "nodes": (1, "Machines."),
        "devices_per_node": (8, "Ranks on each machine."),
        "inter_node_bandwidth": ("400 Gbit/s", "Of one node. The preset assumes a fast network."),
        "price_per_device_hour": (2.5, "In any currency."),
    },
    "search": {"pipeline_stages": ("auto", "Also try pipeline parallelism.")},
}
"""By table, each key's example and its comment."""


def commented_config(loaded: LoadedConfig) -> str:
    """The keys that were given, and the most useful of the others as comments."""
    given: dict[str, dict[str, object]] = {table: {} for table in _KEYS}
    for change in map(parse_override, loaded.overrides):
        *path, key = change.key
        if isinstance(change.value, dict) and not path:
            given.setdefault(key, {}).update(change.value)
        elif change.value is None:
            given.get(".".join(path), {}).pop(key, None)
        else:
            given.setdefault(".".join(path), {})[key] = change.value
    lines = ["# Plan it with `shardplan plan THIS_FILE -o plan.json`."]
    for table, values in given.items():
        known = _KEYS.get(table, {})
        is_optional = table == "model.lora" and not values
        lines += ["", f"# [{table}]" if is_optional else f"[{table}]"]
        for key in dict.fromkeys([*values, *known]):
            example, comment = known.get(key, (None, ""))
            name = key if key.isidentifier() else to_toml(key)
            line = f"{name} = {to_toml(values.get(key, example))}"
            line = line if key in values else f"# {line}"
            lines.append(f"{line:<40} # {comment}" if comment else line)
    return "\n".join(lines) + "\n"
