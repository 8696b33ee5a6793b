"""`shardplan.export`: turns a sharded checkpoint into safetensors that the plain model loads."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardplan.errors import InputError
from shardplan.runtime import checkpoint_folder
from shardplan.runtime.export_layout import Folder
from shardplan.runtime.tensor_files import INDEX_FILE, SINGLE_FILE

_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def export(
    checkpoint: str | os.PathLike[str],
    directory: str | os.PathLike[str],
    *,
    max_file_bytes: int = 5 * 10**9,
) -> list[Path]:
    """Write a checkpoint's model, and return the folders written. One process calls this.

    It needs no process group, and holds one output file's tensors in memory at a time.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise InputError("export takes a checkpoint's path. Call shardplan.save first.")
    shards = checkpoint_folder.committed_shards(Path(checkpoint))
    saved = checkpoint_folder.saved_tensors(shards)
    with checkpoint_folder.explained(f"Cannot export {checkpoint} to {directory}"):
        folders = json.loads((shards / checkpoint_folder.EXPORT_FILE).read_bytes())
        for path, folder in folders.items():
            target = Path(directory, path)
            target.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=target) as scratch:
                _write(Path(scratch), folder, shards, saved, max_file_bytes)
                _move(Path(scratch), target)
    return [Path(directory, path) for path in folders]


def _write(
    target: Path, folder: Folder, shards: Path, saved: Mapping[str, Any], max_file_bytes: int
) -> None:
    entries = {name: saved[f"model.{key}"] for name, key in folder["tensors"].items()}
    sizes = {name: e.size.numel() * e.properties.dtype.itemsize for name, e in entries.items()}
    may_split = folder["weights_file"] == SINGLE_FILE
    groups = _grouped(sizes, max_file_bytes) if may_split else [list(sizes)]
    files = {}
    for number, names in enumerate(groups, 1):
        numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
        file = numbered if len(groups) > 1 else folder["weights_file"]
        _save(_tensors(names, folder, shards, saved), target / file)
        files.update(dict.fromkeys(names, file))
    texts = dict(folder["texts"])
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        texts[INDEX_FILE] = json.dumps(index, indent=2) + "\n"
    for name, text in texts.items():
        (target / name).write_text(text, encoding="utf-8")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors makes a file that only its owner can read, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _grouped(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if groups[-1] and filled + size > most:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def _tensors(
    names: list[str], folder: Folder, shards: Path, saved: Mapping[str, Any]
) -> dict[str, Tensor]:
    updates = {name: folder["updates"].get(name, []) for name in names}
    keys = [folder["tensors"][name] for name in names]
    keys += [key for each in updates.values() for u in each for key in (u["down"], u["up"])]
    entries = {f"model.{key}": saved[f"model.{key}"] for key in keys}
    read = {
        k: torch.empty(e.size, dtype=e.properties.dtype, device="cpu") for k, e in entries.items()
    }
    checkpoint_folder.read_alone(shards, read)
    tensors, used = {}, set()
    for name, key in zip(names, keys, strict=False):
        # safetensors refuses two names for one memory.
        tensors[name] = read[f"model.{key}"].clone() if key in used else read[f"model.{key}"]
        used.add(key)
        for update in updates[name]:
            product = (
                read[f"model.{update['up']}"].float() @ read[f"model.{update['down']}"].float()
            )
            tensors[name].add_(
                product.T if update["transposed"] else product, alpha=update["scale"]
            )
    return tensors


def _move(scratch: Path, target: Path) -> None:
    """An earlier export's weights go first, so that no mix of the two can ever be loaded."""
    for old in target.iterdir():
        if _WEIGHT_FILES.fullmatch(old.name):
            old.unlink()
    for new in sorted(scratch.iterdir()):
        new.replace(target / new.name)
