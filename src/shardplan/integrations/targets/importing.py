"""`--from`: tells which trainer a file is for, and reads it into the keys of a config."""

import re
from contextlib import suppress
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
from shardplan.integrations.targets.shell import flags_of, read_flags
from shardplan.integrations.targets.trainer_arguments import FILE

_DEEPSPEED_KEYS = "zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"
_TORCHTITAN = re.compile(
    r"--(parallelism|training)\.\w|--module\b.*--config\b|run_train.sh", re.DOTALL
)
_MEGATRON = re.compile(r"--(micro-batch-size|(tensor|pipeline)-model-parallel-size)\b")
_TRAINER = re.compile(r"--(per.device.train.batch.size|deepspeed|fsdp|config_file)\b")


def import_settings(path: Path, found: Imported) -> None:
    text = _text(path)
    is_yaml = path.suffix in (".yaml", ".yml") or re.search(r"(?m)^distributed_type\s*:", text)
    if is_yaml or path.suffix == ".json" or text.lstrip().startswith("{"):
        _read_trainer_files(path, _document(path), found)
    elif _TORCHTITAN.search(text) or _MEGATRON.search(text):
        found.tables.append(flags := read_flags(path, text))
        _compare_launcher(flags, found)
        (torchtitan if _TORCHTITAN.search(text) else megatron).read(flags, found)
    elif path.name == "launch.sh" and "shardplan emit" in text:
        import_settings(path.with_name(FILE if FILE in text else "args.txt"), found)
    elif _TRAINER.search(text):
        _compare_launcher(read_flags(path, text), found)
        flags_given = flags_of(text).items()
        _read_trainer_files(path, {k[2:].replace("-", "_"): v for k, v in flags_given}, found)
    else:
        raise _unknown(path)


def _compare_launcher(flags: Table, found: Imported) -> None:
    """These are often left to the environment, and then nothing can be compared."""
    with suppress(InputError):
        each, nodes = flags.count("--nproc-per-node"), flags.count("--nnodes") or 1
        if each and each * nodes != found.devices:
            found.assumed.append(
                f"it launches {each * nodes} ranks, and is priced on the cluster's {found.devices}"
            )


def _unknown(path: Path) -> InputError:
    return InputError(
        f"{path} is not a DeepSpeed JSON, an Accelerate YAML, a {FILE}, or flags for Megatron, "
        "torchtitan 0.3 or the Trainer. Name the file that sets your parallelism."
    )


def _read_trainer_files(path: Path, document: dict[str, Any], found: Imported) -> None:
    """A job's settings are spread over up to three files, and any of them leads to the others."""
    launcher = settings = arguments = Table(path, {})
    if "distributed_type" in document:
        launcher, arguments = Table(path, document), _arguments_in(path.with_name(FILE))
    elif document.keys() & _DEEPSPEED_KEYS:
        settings, arguments = Table(path, document), _arguments_in(path.with_name(FILE))
    elif document.keys() & {"per_device_train_batch_size", "fsdp", "deepspeed", "config_file"}:
        arguments = _as_arguments(path, document)
        if name := arguments.get("config_file"):
            launcher = _named_table(name, path)
        elif path.name == FILE and path.with_name("accelerate.yaml").is_file():
            launcher = _named_table("accelerate.yaml", path)
    else:
        raise _unknown(path)
    if not settings.unused():
        settings = _deepspeed_settings(launcher, arguments, found)
    found.tables += [launcher, settings, arguments]
    if settings.unused() or launcher.word("distributed_type") == "deepspeed":
        deepspeed.read(settings, launcher, arguments, found)
    else:
        transformers.read(launcher, arguments, found)


def _arguments_in(file: Path) -> Table:
    return _as_arguments(file, _document(file) if file.is_file() else {})


def _as_arguments(path: Path, document: dict[str, Any]) -> Table:
    if isinstance(name := document.get("fsdp_config"), str):
        document = document | {"fsdp_config": _document(_find(name, path))}
    return Table(path, document)


def _deepspeed_settings(launcher: Table, arguments: Table, found: Imported) -> Table:
    if name := launcher.get("deepspeed_config.deepspeed_config_file"):
        return _named_table(name, launcher.path)
    if arguments.has_table("deepspeed"):
        settings = Table(arguments.path, _document(arguments.path)["deepspeed"])
    elif name := arguments.get("deepspeed"):
        settings = _named_table(name, arguments.path)
    else:
        return Table(arguments.path, {})
    if launcher.has("distributed_type"):
        found.assumed.append(
            f"the DeepSpeed settings that {arguments.path.name} gives win over {launcher.path.name}"
        )
    return settings


def _named_table(name: object, named_in: Path) -> Table:
    file = _find(str(name), named_in)
    return Table(file, _document(file))


def _find(name: str, named_in: Path) -> Path:
    """The path may be from that file's folder, from the working folder, or from another machine."""
    for file in (named_in.parent / name, Path(name), named_in.parent / Path(name).name):
        if file.is_file():
            return file
    raise InputError(f"{named_in} names {name}, which is not here. Put it beside that file.")


def _text(path: Path) -> str:
    return read_text(path, "settings", MAX_CONFIG_BYTES)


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
    if steps and total % (steps * ranks):
        raise InputError(
            f"A batch of {total} is no multiple of {steps} accumulation steps x {ranks} data "
            "ranks. Give the batch and the cluster that these settings run with."
        )
    if count := (total // (size * ranks) if size else steps):
        found.keys["batch.micro_batches"] = count
    else:
        found.assumed.append("the micro-batch size is not given, so the best one is used")
    if "search.recompute" not in found.keys:
        found.assumed.append("recomputation is not given, so it is used only if needed")
