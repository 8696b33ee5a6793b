"""The options that describe a job, which `plan`, `size` and `init` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

ConfigFile = Annotated[
    Path | None, typer.Argument(help="The config, in TOML. The flags below can stand in for it.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated."),
]


def _flag(name: str, metavar: str, meaning: str) -> Any:
    return typer.Option(name, metavar=metavar, help=meaning)


Model = Annotated[str | None, _flag("--model", "ID", "A hub id, a folder or a config.json.")]
Cluster = Annotated[str | None, _flag("--cluster", "NxPRESET", "The devices, such as 8xh100.")]
Batch = Annotated[str | None, _flag("--batch", "N", "Samples in a step, over all devices.")]
SeqLen = Annotated[str | None, _flag("--seq-len", "N", "The longest sequence.")]
Lora = Annotated[str | None, _flag("--lora", "RANK", "Train LoRA adapters of this rank.")]
Tokens = Annotated[str | None, _flag("--tokens", "N", "Of the whole run, for hours and cost.")]
Masking = Annotated[str | None, _flag("--masking", "KIND", "none, padded or packed.")]
Target = Annotated[
    str | None,
    _flag("--target", "NAME", "shardplan, transformers, deepspeed, torchtitan or megatron."),
]
