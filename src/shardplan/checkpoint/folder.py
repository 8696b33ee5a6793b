"""A checkpoint on disk: a folder of shards for each save, and a manifest that names the good ones.

Replacing the manifest is what completes a save, so an interrupted one leaves the last one whole.
"""

import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from errno import EDQUOT, EFBIG, ENOSPC
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import checkpoint as dcp

from shardplan.checkpoint import checksums
from shardplan.checkpoint.checksums import CHECKSUMS_FILE, Checksum
from shardplan.errors import InputError
from shardplan.files import write_atomically

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
STATE_FILE = "state.pt"
EXPORT_FILE = "export.json"
METADATA_FILE = ".metadata"
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")
_resumed_from: dict[Path, str] = {}
"""For each folder, the save that this process has loaded since it last saved there."""


@dataclass(frozen=True)
class _Manifest:
    shards: str
    earlier: list[str] = field(default_factory=list)
    """The older saves that are kept, newest first."""
    keep: int = 1
    with_checksums: list[str] = field(default_factory=list)

    @property
    def saves(self) -> list[str]:
        return [self.shards, *self.earlier]


def checkpoints(path: str | os.PathLike[str]) -> list[Path]:
    """The finished saves in a folder, newest first. `load` and `export` take any of them."""
    path = Path(path)
    if not (path / MANIFEST).exists():
        return []
    return [path / name for name in _read_manifest(path).saves]


def new_shards(path: Path) -> Path:
    # What an interrupted save left goes first, since the new one may need its room. Under a
    # manifest that cannot be read, it is not known which that is.
    with suppress(InputError):
        _remove_all_but(path, [save.name for save in checkpoints(path)])
    shards = path / f"shards-{secrets.token_hex(6)}"
    shards.mkdir(parents=True)
    return shards


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def commit(shards: Path, sums: Mapping[str, Checksum], keep: int | None) -> None:
    """Make `shards` the latest save. Without `keep`, the folder keeps as many as it did."""
    write_file(shards / CHECKSUMS_FILE, json.dumps(sums, indent=2).encode())
    path = shards.parent
    try:
        last = _read_manifest(path)
    except InputError:
        last = _Manifest(shards="")
    keep = keep or last.keep
    # Saves after the one that this run resumed from were passed over, perhaps as damaged.
    resumed = _resumed_from.pop(path.resolve(), None)
    present = [name for name in last.saves if name and (path / name).is_dir()]
    kept = sorted(present, key=lambda name: name != resumed)[: keep - 1]
    earlier = [name for name in present if name in kept]
    summed = [shards.name, *(name for name in earlier if name in last.with_checksums)]
    manifest = _Manifest(shards.name, earlier, keep, summed)
    fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    write_atomically(path / MANIFEST, json.dumps(fields, indent=2) + "\n")
    _remove_all_but(path, manifest.saves)


def note_resumed(shards: Path) -> None:
    _resumed_from[shards.parent.resolve()] = shards.name


def is_committed(shards: Path) -> bool:
    try:
        return shards in checkpoints(shards.parent)
    except InputError:
        return False


def discard(shards: Path) -> None:
    """Remove a save that has failed."""
    if not is_committed(shards):
        shutil.rmtree(shards, ignore_errors=True)


def committed_shards(path: Path) -> Path:
    """The latest save in `path`, or `path` itself if it is one of `checkpoints`."""
    if _SHARDS.fullmatch(path.name) and not (path / MANIFEST).exists():
        if not is_committed(path):
            raise InputError(
                f"{path} is not among the finished saves that {path.parent / MANIFEST} names. "
                f"Load {path.parent} for the latest."
            )
        shards = path
    else:
        shards = path / _read_manifest(path).shards
    if not shards.is_dir():
        raise InputError(
            f"{shards.parent} lacks its folder {shards.name}. Copy the whole checkpoint."
        )
    return shards


def verify(shards: Path, rank: int = 0, world_size: int = 1) -> None:
    """Refuse a damaged save. The ranks share out its files, and each checks its own."""
    manifest = _read_manifest(shards.parent)
    failure = f"Cannot read the checkpoint {shards.parent}"
    with explained(failure):
        if shards.name in manifest.with_checksums:
            damage = checksums.find_damage(shards, rank, world_size)
        else:
            damage = checksums.find_damage_without_checksums(shards, rank, world_size)
            if not checksums.is_intact_archive((shards / STATE_FILE).read_bytes()):
                damage = f"{shards / STATE_FILE} is corrupt"
    if damage:
        advice = "Nothing was loaded. Copy the checkpoint again"
        if earlier := manifest.saves[manifest.saves.index(shards.name) + 1 :]:
            advice += f", or load the save before it, {shards.parent / earlier[0]}"
        raise InputError(f"{failure}, which is damaged: {damage}. {advice}.")


def saved_tensors(shards: Path) -> dict[str, Any]:
    """Each tensor's `size` and `properties.dtype`."""
    with explained(f"Cannot read the checkpoint {shards.parent}"):
        return dcp.FileSystemReader(shards).read_metadata().state_dict_metadata


def read_alone(shards: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors`, which may be shards, with no help from other ranks."""
    with explained(f"Cannot read the checkpoint {shards.parent}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(tensors, storage_reader=dcp.FileSystemReader(shards), no_dist=True)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise InputError(f"{failure}: {_reason(cause)}") from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """`torch.save` answers a failed write with an error of its own, about a file position."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in (ENOSPC, EDQUOT, EFBIG):
            return (
                f"there is no room ({cause.strerror}). Free some space or raise the limit; what "
                "was saved before is still whole."
            )
        cause = cause.__cause__ or cause.__context__
    return f"{type(error).__name__}: {error}"


def _read_manifest(path: Path) -> _Manifest:
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        version = fields.pop("format_version")
        if version == FORMAT_VERSION:
            manifest = _Manifest(**fields)
            if not all(map(_SHARDS.fullmatch, manifest.saves)):
                raise ValueError(f"{manifest.saves} are not folders of shards")
            return manifest
    except (FileNotFoundError, NotADirectoryError):
        inner = next(path.glob(f"*/{MANIFEST}"), None)
        hint = f" There is one in {inner.parent}." if inner else ""
        raise InputError(
            f"{path} holds no finished checkpoint: it has no {MANIFEST}.{hint}"
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path / MANIFEST}: {error!r}.") from None
    raise InputError(
        f"{path} has checkpoint format {version}, and this shardplan reads format "
        f"{FORMAT_VERSION}. Use the release that wrote it."
    )


def _remove_all_but(path: Path, kept: list[str]) -> None:
    for other in path.glob("shards-*"):
        if other.name not in kept and _SHARDS.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)
