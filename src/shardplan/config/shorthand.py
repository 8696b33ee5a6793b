"""The flags that are short for a config's keys, such as `--cluster 8xh100`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shardplan.config.devices import PRESETS, preset_name
from shardplan.config.load import given_among
from shardplan.config.settings import as_overrides
from shardplan.errors import InputError

_CLUSTER = re.compile(r"\s*(?:([0-9][0-9,_]{0,12})\s*[x×*]\s*)?(\S.*)", re.IGNORECASE)
_REQUIRED = {"model": "--model", "cluster": "--cluster", "batch.global_size": "--batch"}
EXAMPLE = "--model Qwen/Qwen3-32B --cluster 8xh100 --batch 32 --seq-len 4096"


@dataclass(frozen=True)
class Shorthand:
    model: str | None = None
    cluster: str | None = None
    batch: str | None = None
    seq_len: str | None = None
    lora: str | None = None
    tokens: str | None = None
    masking: str | None = None
    target: str | None = None

    def overrides(self, config: Path | None, then: list[str]) -> list[str]:
        """The flags as overrides of `config`, followed by those of `--set`."""
        keys: dict[str, object] = {}
        if self.model is not None:
            # The config's arguments describe the model that this one replaces.
            replaced = ("model.hf_type", "model.factory", "model.args")
            keys |= dict.fromkeys(given_among(replaced, config, []))
            is_local = os.path.exists(os.path.expanduser(self.model))
            keys["model.hf"] = (
                os.path.abspath(os.path.expanduser(self.model)) if is_local else self.model
            )
        if self.cluster is not None:
            keys |= cluster_keys(self.cluster)
        typed = {
            "batch.global_size": self.batch,
            "batch.seq_len": self.seq_len,
            "batch.masking": self.masking,
            "model.lora.rank": self.lora,
            "train.tokens": self.tokens,
            "train.target": self.target,
        }
        as_typed = [f"{key}={value}" for key, value in typed.items() if value is not None]
        return [*as_overrides(keys), *as_typed, *then]


def cluster_keys(text: str) -> dict[str, object]:
    """`16xh100` is two nodes of eight. CPU ranks are all on one machine."""
    if text.endswith(".toml"):
        raise InputError(
            f"--cluster {text}: it takes a preset, such as 8xh100. For a cluster file, write "
            f"--set cluster.file={text}."
        )
    match = _CLUSTER.fullmatch(text)
    devices = int(re.sub("[,_]", "", match[1] or "1")) if match else 0
    if not match or not devices:
        raise InputError(f"--cluster {text}: expected DEVICESxPRESET, such as 8xh100.")
    try:
        name = preset_name(match[2])
    except ValueError as error:
        raise InputError(f"--cluster {text}: {error}.") from None
    node = devices if name == "cpu" else min(devices, PRESETS[name].devices_per_node)
    if devices % node:
        raise InputError(
            f"--cluster {text}: {devices} is not a whole number of nodes of {node}. Use a "
            "multiple, or give cluster.nodes and cluster.devices_per_node with --set."
        )
    return {
        "cluster.device": name,
        "cluster.nodes": devices // node,
        "cluster.devices_per_node": node,
    }


def check_enough(config: Path | None, overrides: list[str], needs_batch: bool = True) -> None:
    """With no config file, what is missing is best named by its flag."""
    given = list(_REQUIRED) if config else given_among(_REQUIRED, None, overrides)
    if not needs_batch:
        given.append("batch.global_size")
    if missing := [flag for key, flag in _REQUIRED.items() if key not in given]:
        raise InputError(f"Name a config, or give {' and '.join(missing)}, as in {EXAMPLE}.")
