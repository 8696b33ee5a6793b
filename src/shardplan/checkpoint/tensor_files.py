"""Reads parts of the tensors in safetensors files.

It reads into a small buffer: the pages of a mapped file would count as the rank's memory.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardplan.checkpoint import quantized
from shardplan.checkpoint.lazy import LazyTensor, Part
from shardplan.errors import InputError
from shardplan.hf import quantization_config

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_CHUNK_BYTES = 4 * 2**20
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu}


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_into(self, target: Tensor, part: Part) -> None:
        if not target.numel():
            return
        if not part:
            target, part = target[None], (slice(0, 1),)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if row_bytes > _CHUNK_BYTES and len(self.shape) > 2:
            # A row is a whole expert, of which this rank may need little.
            for index, piece in enumerate(target, part[0].start):
                offset = self.offset + index * row_bytes
                StoredTensor(self.path, offset, self.shape[1:], self.dtype).read_into(
                    piece, part[1:]
                )
            return
        rows = min(max(_CHUNK_BYTES // row_bytes, 1), len(target))
        buffer = bytearray(rows * row_bytes)
        chunk = torch.frombuffer(buffer, dtype=self.dtype).view(rows, *self.shape[1:])
        with open(self.path, "rb") as file:
            file.seek(self.offset + part[0].start * row_bytes)
            for piece in target.split(rows):
                wanted = len(piece) * row_bytes
                if file.readinto(memoryview(buffer)[:wanted]) != wanted:
                    raise InputError(f"{self.path} is cut short. Download or copy it again.")
                piece.copy_(chunk[(slice(len(piece)), *part[1:])])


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
    if (folder / "adapter_config.json").is_file():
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
        with open(path, "rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            entries = json.loads(file.read(length if length < size else 0))
        entries.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is not a safetensors file. Download or copy it again.") from None
    if 8 + length + end > size:
        raise InputError(f"{path} is cut short. Download or copy it again.")
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path} holds {name} as {entry['dtype']}. Use unquantised weights.")
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = StoredTensor(path, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    return tensors
