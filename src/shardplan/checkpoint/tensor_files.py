"""Reads parts of the tensors in safetensors files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardplan.checkpoint import quantized
from shardplan.checkpoint.lazy import LazyTensor, Part
from shardplan.errors import InputError
from shardplan.hf import quantization_config
from shardplan.hf.adapter_files import ADAPTER_CONFIG

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_into(self, target: Tensor, part: Part) -> None:
        if not target.numel():
            return
        if not part:
            with safe_open(self.path, "pt") as file:
                target.copy_(file.get_tensor(self.name))
            return
        # The pages of a mapped file count as the rank's memory, so it is mapped anew for each few.
        rows = max(_CHUNK_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        for number, piece in enumerate(target.split(rows)):
            start = part[0].start + number * rows
            with safe_open(self.path, "pt") as file:
                piece.copy_(file.get_slice(self.name)[slice(start, start + len(piece)), *part[1:]])


def find_tensors(location: Path, label: str) -> dict[str, LazyTensor]:
    """The tensors of a folder or a file, dequantised. Errors call it `label`."""
    if not location.exists():
        raise InputError(f"weights: there is no file or folder {label}.")
    if location.is_dir():
        location /= _entry_file(location, label)
    quantization = quantization_config.read_config(location.parent / "config.json")
    paths = [location]
    if location.suffix == ".json":
        paths = [location.parent / name for name in _listed_files(location)]
    stored = {name: tensor for path in paths for name, tensor in _header(path).items()}
    # A config may outlive its quantisation: earlier exports kept the source's.
    is_plain = all(t.dtype.is_floating_point and t.dtype.itemsize > 1 for t in stored.values())
    if not is_plain and (reason := quantization_config.unreadable(quantization)):
        raise InputError(f"{label} is {reason}")
    return quantized.dequantized(stored, quantization)


def _entry_file(folder: Path, label: str) -> str:
    for name in (SINGLE_FILE, INDEX_FILE):
        if (folder / name).is_file():
            return name
    if (folder / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{label} holds an adapter alone. Load it with PeftModel.from_pretrained before apply, "
            "and pass its base model as weights=."
        )
    raise InputError(
        f"{label} has neither {SINGLE_FILE} nor {INDEX_FILE}. Write them with "
        "save_pretrained or `shardplan export`; resume a checkpoint with shardplan.load."
    )


def _listed_files(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of safetensors files ({error!r}).") from None


def _header(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "pt") as file, torch.device("cpu"):
            mapped = {name: file.get_tensor(name) for name in file.offset_keys()}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut short, or not a safetensors file ({error}). Download or copy it again."
        ) from None
    return {name: StoredTensor(path, name, tuple(t.shape), t.dtype) for name, t in mapped.items()}
