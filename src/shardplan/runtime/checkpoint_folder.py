"""A checkpoint on disk: a folder of shards for each save, and a manifest that names the good one.

Replacing the manifest is what completes a save, so an interrupted one leaves the last one whole.
"""

import json
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import checkpoint as dcp

from shardplan.errors import InputError
from shardplan.files import write_atomically

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
STATE_FILE = "state.pt"
EXPORT_FILE = "export.json"
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")


def new_shards(path: Path) -> Path:
    shards = path / f"shards-{secrets.token_hex(6)}"
    shards.mkdir(parents=True)
    return shards


def commit(shards: Path) -> None:
    manifest = {"format_version": FORMAT_VERSION, "shards": shards.name}
    write_atomically(shards.parent / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    for other in shards.parent.iterdir():
        if other != shards and _SHARDS.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def committed_shards(path: Path) -> Path:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, name = manifest["format_version"], manifest.get("shards")
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} holds no finished checkpoint: it has no {MANIFEST}.") from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path / MANIFEST}: {error!r}.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, and this shardplan reads format "
            f"{FORMAT_VERSION}. Use the release that wrote it."
        )
    if not _SHARDS.fullmatch(str(name)) or not (path / name).is_dir():
        raise InputError(f"{path} lacks its folder {name}. Copy the whole checkpoint.")
    return path / name


def saved_tensors(shards: Path) -> dict[str, Any]:
    """Each tensor's `size` and `properties.dtype`."""
    with explained(f"Cannot read the checkpoint {shards.parent}"):
        return dcp.FileSystemReader(shards).read_metadata().state_dict_metadata


def read_alone(shards: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors`, which may be shards, with no help from other ranks."""
    with explained(f"Cannot read the checkpoint {shards.parent}"):
        dcp.load(tensors, storage_reader=dcp.FileSystemReader(shards), no_dist=True)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise InputError(f"{failure}: {type(cause).__name__}: {cause}") from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: {type(error).__name__}: {error}") from error
