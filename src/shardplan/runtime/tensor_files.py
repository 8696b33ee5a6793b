"""Reads parts of the tensors in safetensors files.

It reads into a small buffer: the pages of a mapped file would count as the rank's memory.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardplan.errors import InputError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_CHUNK_BYTES = 4 * 2**20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(whole, tuple(slice(0, size) for size in self.shape))
        return whole

    def read_into(self, target: Tensor, part: tuple[slice, ...]) -> None:
        if not target.numel():
            return
        if not part:
            target, part = target[None], (slice(0, 1),)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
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


def find_tensors(weights: str) -> dict[str, StoredTensor]:
    """The tensors of a folder, a file or a model on the Hugging Face hub."""
    location = Path(weights).expanduser()
    if not location.exists():
        location = _download(weights)
    if location.is_dir():
        names = [name for name in (SINGLE_FILE, INDEX_FILE) if (location / name).is_file()]
        if not names:
            raise InputError(
                f"{weights} has neither {SINGLE_FILE} nor {INDEX_FILE}. Write them with "
                "save_pretrained or `shardplan export`; resume a checkpoint with shardplan.load."
            )
        location /= names[0]
    paths = [location]
    if location.suffix == ".json":
        paths = [location.parent / name for name in _listed_files(location)]
    return {name: tensor for path in paths for name, tensor in _header(path).items()}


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


def _download(repository: str) -> Path:
    if not _HUB_ID.fullmatch(repository):
        raise InputError(f"weights: there is no file or folder {repository}.")
    try:
        from huggingface_hub import snapshot_download

        patterns = [SINGLE_FILE, INDEX_FILE, "model*-of-*.safetensors"]
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:
        raise InputError(
            f"weights: {repository} is no file or folder, and the Hugging Face hub did not supply "
            f"it ({' '.join(str(error).split())[:300]})."
        ) from None
