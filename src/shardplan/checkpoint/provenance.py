"""What a model takes from its source besides weights, and keeps for its export.

`from_pretrained` reads the generation settings too, and a model that is filled from the meta device
must not end up without them. A checkpoint passes them and the tokenizer on to a resumed run.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from shardplan.checkpoint.folder import EXPORT_FILE
from shardplan.hf import pretrained_models
from shardplan.hf.adapters import base_of
from shardplan.hf.meta_models import resizing_of
from shardplan.hf.tokenizer_files import TokenizerFiles

_tokenizers: WeakKeyDictionary[nn.Module, TokenizerFiles] = WeakKeyDictionary()
"""On rank 0. They are held in memory, since their folder may be gone by the time of a save."""


def adopt_source(model: nn.Module, folder: Path | None) -> None:
    """`folder` holds the weights that the model was just filled from, if there were any."""
    base = base_of(model)[1]
    if not pretrained_models.is_pretrained_model(base):
        return
    if folder:
        pretrained_models.read_generation_config(base, folder)
    if dist.get_rank() == 0:
        tokenizer = TokenizerFiles.of_source(str(folder or ""))
        if tokenizer.files:
            _keep(model, tokenizer)
        elif Path(base.name_or_path).is_dir():
            tokenizer_of(model)


def adopt_checkpoint(model: nn.Module, shards: Path) -> None:
    base = base_of(model)[1]
    for folder in json.loads((shards / EXPORT_FILE).read_bytes()).values():
        text = folder["texts"].get("generation_config.json")
        if text and pretrained_models.is_pretrained_model(base):
            pretrained_models.adopt_generation_config(base, json.loads(text))
    if dist.get_rank() == 0 and (tokenizer := TokenizerFiles.of_checkpoint(shards)):
        _tokenizers[model] = tokenizer


def tokenizer_of(model: nn.Module, scripts_own: Any = None) -> TokenizerFiles:
    """The script's own tokenizer, which later saves keep too, or else the source's."""
    if scripts_own is not None:
        _tokenizers[model] = TokenizerFiles.of_tokenizer(scripts_own)
    elif model not in _tokenizers:
        base = base_of(model)[1]
        source = base.name_or_path if pretrained_models.is_pretrained_model(base) else ""
        _keep(model, TokenizerFiles.of_source(source))
    return _tokenizers[model]


def _keep(model: nn.Module, sources_own: TokenizerFiles) -> None:
    resizing = resizing_of(base_of(model)[1])
    has_grown = resizing is not None and resizing.rows > resizing.kept_rows
    _tokenizers[model] = replace(sources_own, lacks_added_tokens=has_grown)
