"""`--from`: tells which trainer a file is for, and reads it into the keys of a config."""

import re
from pathlib import Path
from typing import Any

import hjson
import yaml

from shardplan.config.problems import is_nested_deeper
from shardplan.config.toml import MAX_CONFIG_BYTES, MAX_NESTING
from shardplan.errors import InputError
from shardplan.files import read_text
from shardplan.integrations.targets import deepspeed, megatron, torchtitan, transformers
from shardplan.integrations.targets.reading import Imported, Table
from shardplan.integrations.targets.shell import read_flags
from shardplan.integrations.targets.trainer_arguments import FILE

_DEEPSPEED_KEYS = "zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"
_TORCHTITAN = re.compile(r"--(parallelism|training)\.\w|--module\b.*--config\b", re.DOTALL)
_MEGATRON = re.compile(r"--(micro-batch-size|(tensor|pipeline)-model-parallel-size)\b")


def import_settings(path: Path, found: Imported) -> None:
    text = _text(path)
    if text.lstrip().startswith("{") or path.suffix in (".json", ".yaml", ".yml"):
        _read_trainer_files(path, found)
    elif _TORCHTITAN.search(text) or _MEGATRON.search(text):
        found.tables.append(flags := read_flags(path, text))
        (torchtitan if _TORCHTITAN.search(text) else megatron).read(flags, found)
    elif re.search(r"(?m)^distributed_type\s*:", text):
        _read_trainer_files(path, found)
    else:
        raise _unknown(path)


def _unknown(path: Path) -> InputError:
    return InputError(
        f"{path} is not a DeepSpeed JSON, an Accelerate YAML, a {FILE}, or a file of Megatron's or "
        "torchtitan 0.3's flags. Name the file that sets your parallelism."
    )


def _read_trainer_files(path: Path, found: Imported) -> None:
    """A job's settings are spread over up to three files, and any of them leads to the others."""
    document = _document(path)
    tables = dict.fromkeys(("launcher", "settings", "arguments"), Table(path, {}))
    if "distributed_type" in document:
        role = "launcher"
    elif document.keys() & _DEEPSPEED_KEYS:
        role = "settings"
    elif document.keys() & {"per_device_train_batch_size", "fsdp", "deepspeed"}:
        role = "arguments"
    else:
        raise _unknown(path)
    tables[role] = Table(path, document)
    beside = {"arguments": path.with_name(FILE)}
    if role == "arguments":
        beside = {"launcher": path.with_name("accelerate.yaml")}
    for other, file in beside.items():
        if file.is_file():
            tables[other] = Table(file, _document(file))
    launcher, settings, arguments = tables.values()
    named = launcher.get("deepspeed_config.deepspeed_config_file") or arguments.get("deepspeed")
    if arguments.has_table("deepspeed") and role != "settings":
        settings = Table(arguments.path, _document(arguments.path)["deepspeed"])
    elif named and role != "settings":
        file = _find(str(named), path)
        settings = Table(file, _document(file))
    found.tables += [launcher, settings, arguments]
    if settings.unused() or launcher.word("distributed_type") == "deepspeed":
        deepspeed.read(settings, launcher, arguments, found)
    else:
        transformers.read(launcher, arguments, found)


def _find(name: str, beside: Path) -> Path:
    for file in (beside.with_name(Path(name).name or "."), beside.parent / name, Path(name)):
        if file.is_file():
            return file
    raise InputError(
        f"{beside} names the DeepSpeed file {name}, which is not here. Pass that file."
    )


def _text(path: Path) -> str:
    return read_text(path, "settings file", MAX_CONFIG_BYTES)


def _document(path: Path) -> dict[str, Any]:
    """DeepSpeed reads its files as Hjson, which allows comments and trailing commas."""
    text = _text(path)
    is_json = path.suffix == ".json" or text.lstrip().startswith("{")
    try:
        document = hjson.loads(text) if is_json else yaml.safe_load(text)
    except (ValueError, IndexError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {reason}") from None
    if not isinstance(document, dict) or is_nested_deeper(document, MAX_NESTING):
        raise _unknown(path)
    return document


def settle_batch(found: Imported, given: int | None) -> None:
    """Works out the global batch and the micro-batches from whichever sizes the files give."""
    size, steps, ranks = found.micro_batch_size, found.micro_batches, found.data_ranks
    product = size * steps * ranks if size and steps else None
    if found.global_size and product and product != found.global_size:
        raise InputError(
            f"The settings' batch of {found.global_size} is not their {size} samples x {steps} "
            f"steps x the cluster's {ranks} data ranks. Give the cluster that they run on."
        )
    total = found.global_size or product or given
    if total is None:
        raise InputError("The settings do not give the batch size. Add --batch, for all devices.")
    if given not in (None, total):
        found.assumed.append(f"its global batch of {total} is used in place of {given}")
    found.keys["batch.global_size"] = total
    if size and total % (size * ranks):
        raise InputError(
            f"A batch of {total} is no multiple of {size} samples x {ranks} data ranks. Give the "
            "batch and the cluster that these settings run with."
        )
    if count := (total // (size * ranks) if size else steps):
        found.keys["batch.micro_batches"] = count
    else:
        found.assumed.append("the micro-batch size is not given, so the best one is used")
    if "search.recompute" not in found.keys:
        found.assumed.append("recomputation is not given, so it is used only if needed")
