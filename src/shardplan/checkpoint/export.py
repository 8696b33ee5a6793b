"""`shardplan.export`: turns a sharded checkpoint into safetensors that the plain model loads."""

import json
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardplan.checkpoint import folder as checkpoint_folder
from shardplan.checkpoint.background import wait_for_saves
from shardplan.checkpoint.export_layout import Folder
from shardplan.checkpoint.lazy import InMemory
from shardplan.checkpoint.rearranging import Rearranged, Recipe, as_it_is, source_names
from shardplan.checkpoint.tensor_files import INDEX_FILE, SINGLE_FILE
from shardplan.errors import InputError
from shardplan.hf.tokenizer_files import TokenizerFiles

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
    wait_for_saves()
    shards = checkpoint_folder.committed_shards(Path(checkpoint))
    checkpoint_folder.verify(shards)
    saved = checkpoint_folder.saved_tensors(shards)
    with checkpoint_folder.explained(f"Cannot export {checkpoint} to {directory}"):
        folders = json.loads((shards / checkpoint_folder.EXPORT_FILE).read_bytes())
        if not folders:
            raise InputError(
                f"{checkpoint} was saved without its frozen weights. Load it into the model, and "
                "save it with them."
            )
        tokenizer = TokenizerFiles.of_checkpoint(shards)
        for path, folder in folders.items():
            target = Path(directory, path)
            target.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=target) as scratch:
                _write(Path(scratch), folder, shards, saved, max_file_bytes)
                if tokenizer and folder["weights_file"] == SINGLE_FILE:
                    for name, data in tokenizer.export_files(target).items():
                        checkpoint_folder.write_file(Path(scratch, name), data)
                _move(Path(scratch), target)
    return [Path(directory, path) for path in folders]


def _write(
    target: Path, folder: Folder, shards: Path, saved: Mapping[str, Any], max_file_bytes: int
) -> None:
    entries = {name: saved[f"model.{key}"] for name, key in folder["tensors"].items()}
    recipes = folder.get("recipes") or {
        name: as_it_is(name, entry.size) for name, entry in entries.items()
    }
    sizes = {
        name: math.prod(recipe["shape"])
        * entries[source_names(recipe)[0]].properties.dtype.itemsize
        for name, recipe in recipes.items()
    }
    may_split = folder["weights_file"] == SINGLE_FILE
    groups = _grouped(sizes, max_file_bytes) if may_split else [list(sizes)]
    files = {}
    for number, names in enumerate(groups, 1):
        numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
        file = numbered if len(groups) > 1 else folder["weights_file"]
        _save(
            _exported({name: recipes[name] for name in names}, folder, shards, saved), target / file
        )
        files.update(dict.fromkeys(names, file))
    texts = dict(folder["texts"])
    if len(groups) > 1:
        metadata = {"total_size": sum(sizes.values())}
        if "total_parameters" in folder:
            metadata["total_parameters"] = folder["total_parameters"]
        index = {"metadata": metadata, "weight_map": files}
        texts[INDEX_FILE] = json.dumps(index, indent=2, sort_keys=True) + "\n"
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


def _exported(
    recipes: dict[str, Recipe], folder: Folder, shards: Path, saved: Mapping[str, Any]
) -> dict[str, Tensor]:
    needed = {name: None for recipe in recipes.values() for name in source_names(recipe)}
    tensors = _tensors(list(needed), folder, shards, saved)
    uses = Counter(name for recipe in recipes.values() for name in source_names(recipe))
    exported = {}
    for name, recipe in recipes.items():
        sources = source_names(recipe)
        if recipe["op"] == "source" and uses[sources[0]] == 1:
            exported[name] = tensors[sources[0]]
        else:
            exported[name] = Rearranged(recipe, {s: InMemory(tensors[s]) for s in sources}).read()
        for source in sources:
            uses[source] -= 1
            if not uses[source]:
                del tensors[source]
    return exported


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
    for new in sorted(filter(Path.is_file, scratch.rglob("*"))):
        place = target / new.relative_to(scratch)
        place.parent.mkdir(exist_ok=True)
        new.replace(place)
