"""Finds damage in the files of one save, before any of them is used."""

import hashlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any, TypedDict

from torch.distributed import checkpoint as dcp

CHECKSUMS_FILE = "checksums.json"


class Checksum(TypedDict):
    bytes: int
    sha256: str


def checksum(path: Path) -> Checksum:
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Checksum(bytes=path.stat().st_size, sha256=digest)


def find_damage(shards: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """What is wrong with the first damaged file among this rank's share of them."""
    try:
        listed = json.loads((shards / CHECKSUMS_FILE).read_bytes())
        expected = [(name, entry["bytes"], entry["sha256"]) for name, entry in listed.items()]
    except FileNotFoundError:
        return f"{shards / CHECKSUMS_FILE} is missing"
    except (ValueError, LookupError, TypeError, AttributeError):
        return f"{shards / CHECKSUMS_FILE} is not a list of checksums"
    for name, size, digest in expected[rank::world_size]:
        path = shards / name
        if damage := _wrong_size(path, size):
            return damage
        if checksum(path)["sha256"] != digest:
            return f"{path} does not match its checksum"
    return None


def find_damage_without_checksums(shards: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """For a save that has none. Each chunk of a tensor is a zip archive, with CRCs of its own."""
    try:
        metadata: Any = dcp.FileSystemReader(shards).read_metadata()
    except Exception as error:
        return f"{shards / '.metadata'} cannot be read ({type(error).__name__})"
    spans: dict[str, list[tuple[int, int]]] = {}
    for chunk in metadata.storage_data.values():
        spans.setdefault(chunk.relative_path, []).append((chunk.offset, chunk.length))
    for name in sorted(spans)[rank::world_size]:
        path = shards / name
        if damage := _wrong_size(path, max(offset + length for offset, length in spans[name])):
            return damage
        with open(path, "rb") as file:
            for offset, length in sorted(spans[name]):
                file.seek(offset)
                if not is_intact_archive(file.read(length)):
                    return f"{path} is corrupt between bytes {offset:,} and {offset + length:,}"
    return None


def is_intact_archive(data: bytes) -> bool:
    """Whether what `torch.save` wrote still matches its CRCs."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # torch can be told to leave the CRCs out.
            has_crcs = any(member.CRC for member in archive.infolist())
            return not has_crcs or archive.testzip() is None
    except Exception:
        return False


def _wrong_size(path: Path, size: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    found = path.stat().st_size
    if found < size:
        return f"{path} is truncated: it has {found:,} of its {size:,} bytes"
    if found > size:
        return f"{path} has {found:,} bytes, and was saved with {size:,}"
    return None
