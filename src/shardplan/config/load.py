"""Makes a `Config` from a config file, its cluster file and `--set` overrides."""

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardplan.config.cluster import Cluster, cluster_notes
from shardplan.config.devices import preset_name
from shardplan.config.model import MODEL_SOURCES, Config
from shardplan.config.neighbours import read_neighbours
from shardplan.config.problems import KeyPath, first_problem, format_key, leaves
from shardplan.config.toml import Override, TomlFile, parse_override, read_toml, to_toml
from shardplan.config.units import TYPED_BY_HAND
from shardplan.config.values import flatten_pins
from shardplan.errors import InputError

_REFERENCE_KEYS = [("model", name) for name in ("factory", "inputs", "transform", "loss")]
_SHARED_WITH = "cluster", "shared_with"
_PATH_KEYS = [("model", "hf"), ("cluster", "file"), _SHARED_WITH, *_REFERENCE_KEYS]
_CHOSEN_FOR_A_JOB = "device", "nodes", "devices_per_node", "memory_limit"


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    directory: Path
    """The config's folder, which the paths in it are relative to."""
    notes: list[str]
    """Assumptions that the user should hear of."""
    overrides: list[str] = field(default_factory=list)
    """The overrides as a plan records them: with no absolute paths."""
    given_keys: list[str] | None = None
    """The keys that the files or the overrides set. The others are defaults."""


def load_config(
    path: str | Path | None, overrides: Sequence[str] = (), directory: Path = Path()
) -> LoadedConfig:
    """Reads and checks a config. Any fault is one `InputError` that names its place.

    With no `path`, the overrides are the whole config, and its paths start from `directory`.
    """
    file, directory = _file(path), (Path(path).parent if path else directory).resolve()
    changes = [parse_override(text) for text in overrides]
    data = _overridden(file, changes)
    for section, name in _PATH_KEYS:
        if isinstance(data.get(section), dict) and name in data[section]:
            data[section][name] = _portable((section, name), data[section][name], directory)
    cluster_file = _read_cluster_file(data, file, changes, None if path else directory)
    inherited = _merge_cluster_file(data, cluster_file) if cluster_file else set()

    try:
        config = Config.model_validate(data, context=TYPED_BY_HAND)
    except ValidationError as error:
        key, problem = first_problem(error, Config)
        if cluster_file and key[:2] in inherited:
            raise InputError(f"{cluster_file.path}: {problem}") from None
        raise InputError(f"{_place(key, file, changes)}: {problem}") from None
    if config.cluster.shared_with:
        try:
            data["cluster"]["neighbours"] = read_neighbours(config.cluster, directory)
        except InputError as error:
            place = _place(_SHARED_WITH, file, changes)
            raise InputError(f"{place}: cluster.shared_with: {error}") from None
        config = Config.model_validate(data)
    notes = cluster_notes(config.cluster, set(data["cluster"]))
    if cluster_file:
        notes += _cluster_file_notes(cluster_file, config.cluster.device, inherited)
    return LoadedConfig(
        config,
        directory,
        notes=notes,
        overrides=[_portable_override(change, directory) for change in changes],
        given_keys=_given_keys(data),
    )


def given_among(keys: Iterable[str], path: Path | None, overrides: Sequence[str]) -> list[str]:
    """Those of these dotted keys that the file or the overrides set. The config may be partial."""
    data = _overridden(_file(path), [parse_override(text) for text in overrides])
    return [key for key in keys if _holds(data, tuple(key.split(".")))]


def _file(path: str | Path | None) -> TomlFile:
    return read_toml(Path(path), "config") if path else TomlFile(Path("the command line"), {})


def _overridden(file: TomlFile, changes: Sequence[Override]) -> dict[str, Any]:
    data = copy.deepcopy(file.data)
    _flatten_pins_in(data, file)
    for change in changes:
        _apply_override(data, change)
    return data


def _given_keys(data: dict[str, Any]) -> list[str]:
    """Only the cluster has tables whose own keys have defaults."""
    keys = (key if key[0] == "cluster" else key[:2] for key, _ in leaves(data))
    return sorted(set(map(format_key, keys)))


def _place(key: KeyPath, file: TomlFile, changes: Sequence[Override]) -> str:
    """The override that `key` came from, or else the file."""
    for change in reversed(changes):
        sets_key = key[: len(change.key)] == change.key
        makes_table = change.key[: len(key)] == key and not _holds(file.data, key)
        adds_source = key == ("model",) == change.key[:1] and change.key[-1] in MODEL_SOURCES
        if sets_key or makes_table or adds_source:
            return f"{file.path} with --set {change.text}"
    return str(file.path)


def _holds(table: Any, key: KeyPath) -> bool:
    for name in key:
        if not isinstance(table, dict) or name not in table:
            return False
        table = table[name]
    return True


def _flatten_pins_in(data: dict[str, Any], file: TomlFile) -> None:
    """Gives each pin its whole name, so that an override replaces it however it was written."""
    search = data.get("search")
    if isinstance(search, dict) and "pin" in search:
        try:
            search["pin"] = flatten_pins(search["pin"])
        except ValueError as error:
            raise InputError(f"{file.path}: search.pin: {error}") from None


def _apply_override(data: dict[str, Any], change: Override) -> None:
    table = data
    for depth, name in enumerate(change.key[:-1], 1):
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise InputError(
                f"--set {change.text}: {format_key(change.key[:depth])} is a value, not a table "
                "of keys; set it whole"
            )
    if change.value is not None:
        table[change.key[-1]] = copy.deepcopy(change.value)
    elif table.pop(change.key[-1], None) is None:
        raise InputError(
            f"--set {change.text}: an empty value removes a key, but the config has no "
            f"{format_key(change.key)}; give a value"
        )


def _portable(key: KeyPath, value: Any, directory: Path) -> Any:
    """`value` with its paths, if `key` holds any, relative to `directory` and with `/`."""
    if isinstance(value, dict):
        return {name: _portable((*key, name), item, directory) for name, item in value.items()}
    if isinstance(value, list):
        return [_portable(key, item, directory) for item in value]
    if key not in _PATH_KEYS or not isinstance(value, str) or not value.isprintable():
        return value
    location, function = value.strip().replace("\\", "/"), ""
    if key in _REFERENCE_KEYS and ":" in location:
        location, name = location.rsplit(":", 1)
        function = f":{name}"
    expanded = Path(os.path.expanduser(location))
    if expanded.is_absolute():
        # The last part may be a link whose name matters, as config.json is in the hub's cache.
        target = Path(os.path.realpath(expanded.parent), expanded.name)
        location = Path(os.path.relpath(target, directory)).as_posix()
        if key == ("model", "hf") and not location.startswith("."):
            location = f"./{location}"  # so that it cannot pass for a hub id
    return location + function


def _portable_override(change: Override, directory: Path) -> str:
    value = _portable(change.key, change.value, directory)
    return change.text if value == change.value else f"{'.'.join(change.key)}={to_toml(value)}"


def _read_cluster_file(
    data: dict[str, Any], file: TomlFile, changes: Sequence[Override], directory: Path | None
) -> TomlFile | None:
    cluster = data.get("cluster")
    if not isinstance(cluster, dict) or "file" not in cluster:
        return None
    location, place = cluster.pop("file"), _place(("cluster", "file"), file, changes)
    if not isinstance(location, str):
        raise InputError(f"{place}: cluster.file: expected a path in quotes, got {location!r}")
    path = (directory or file.path.parent) / location
    if not os.path.exists(path):
        raise InputError(
            f"{place}: cluster.file: there is no {path}; the path is relative to the config"
        )
    return read_toml(path, "cluster")


def is_cluster_file(path: Path) -> bool:
    try:
        return _figures_in(read_toml(path, "cluster")).keys() <= Cluster.model_fields.keys()
    except InputError:
        return False


def _cluster_file_notes(file: TomlFile, device: str, inherited: set[KeyPath]) -> list[str]:
    notes = []
    if other := _other_device(file, device):
        notes.append(
            f"{file.path} is for {other}, and its figures replace those of {device}. "
            "Remove cluster.file to plan with that preset."
        )
    for name in _figures_in(file):
        if ("cluster", name) not in inherited and name not in _CHOSEN_FOR_A_JOB:
            notes.append(
                f"The config's cluster.{name} overrides that of {file.path}. "
                "Remove it to plan with the file's figure."
            )
    return notes


def _other_device(file: TomlFile, device: str) -> str | None:
    named = _figures_in(file).get("device", device)
    with suppress(ValueError):
        if preset_name(str(named)) == device:
            return None
    return str(named)


def _figures_in(file: TomlFile) -> dict[str, Any]:
    """A cluster file may have them under `[cluster]`, or under no heading."""
    figures: dict[str, Any] = dict(file.data)
    if isinstance(figures.get("cluster"), dict):
        if outside := [name for name in figures if name != "cluster"]:
            raise InputError(
                f"{file.path}: {outside[0]} is outside [cluster], and a cluster "
                "file holds nothing else; move or remove it"
            )
        figures = figures["cluster"]
    if "file" in figures:
        raise InputError(
            f"{file.path}: a cluster file cannot name another; copy that file's keys into it"
        )
    return figures


def _merge_cluster_file(data: dict[str, Any], file: TomlFile) -> set[KeyPath]:
    """Fills `[cluster]` from `file`. Returns the keys that it took."""
    figures = _figures_in(file)
    inherited = [name for name in figures if name not in data["cluster"]]
    data["cluster"] = figures | data["cluster"]
    return {("cluster", name) for name in inherited}
