"""Writes a plan with one decision a line, and reads one back with every field checked."""

import contextlib
import json
import reprlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardplan.config import Config
from shardplan.config.problems import KeyPath, KeyProblem, first_problem, format_key
from shardplan.config.values import parse_dims_mapping
from shardplan.errors import InputError
from shardplan.files import normalize_text, read_prose, read_text, write_atomically
from shardplan.plan.consistency import check_consistency
from shardplan.plan.json_text import REPAIR, parse_json
from shardplan.plan.model import Plan
from shardplan.plan.versions import COST_MODEL, FORMAT_VERSION, TRACE_VERSION

MAX_PLAN_BYTES = 64 * 2**20
SIGNIFICANT_DIGITS = 6

_ONE_ENTRY_A_LINE = {
    (),
    ("source",),
    ("config",),
    *(("config", section) for section in Config.model_fields),
    ("config", "model", "args"),
    ("config", "search", "pin"),
    ("graph",),
    ("graph", "modules"),
    ("trainer",),
    ("parameters",),
    ("ops",),
    ("schedule",),
    ("schedule", "recompute"),
    ("schedule", "offload"),
    ("ops_without_rule",),
    ("estimate",),
    ("estimate", "collectives"),
    ("estimate", "modules"),
    ("estimate", "timeline"),
    ("baselines",),
    ("alternatives",),
    ("dim_meanings",),
}


def dumps(plan: Plan) -> str:
    """The plan's text. Reading it and writing it again gives the same bytes."""
    document = {
        field: value if field == "config" else _rounded(value)
        for field, value in plan.model_dump(mode="json").items()
    }
    for parameter in document["parameters"].values():
        if parameter["factors"] is None:
            del parameter["factors"]
        if parameter["trainable"]:
            del parameter["trainable"]
    return _format(document, ()) + "\n"


def loads(text: str, name: str = "plan") -> Plan:
    """The plan in `text`. Any fault is one `InputError` that starts with `name`."""
    text = normalize_text(text, name)
    document = parse_json(text, name)
    _check_format_version(document, name)
    _refuse_newer(document, ("graph", "trace_version"), TRACE_VERSION, name)
    _refuse_newer(document, ("estimate", "cost_model"), COST_MODEL, name)
    _read_typed_dims_mappings(document)
    try:
        plan = Plan.model_validate(document)
        check_consistency(plan)
    except ValidationError as error:
        problem = first_problem(error, Plan)[1]
    except KeyProblem as error:
        problem = f"{format_key(error.key)}: {error}"
    else:
        return plan
    raise InputError(
        f"{name}: {problem}\nCorrect the field, or make the plan again with `shardplan plan`."
    )


def read_plan(path: str | Path) -> Plan:
    return loads(read_text(path, "plan", MAX_PLAN_BYTES), str(path))


def runnable_plan(given: Plan | Path) -> Plan:
    """Another trainer's estimate would not hold under our own runtime."""
    plan = given if isinstance(given, Plan) else read_plan(given)
    if plan.trainer:
        raise InputError(
            f"This plan is for {plan.config.train.target}. `shardplan emit` writes that trainer's "
            "settings. To run it with shardplan, plan again with --target shardplan."
        )
    return plan


def write_plan(plan: Plan, path: str | Path) -> None:
    write_atomically(path, dumps(plan))


def may_overwrite(path: Path) -> bool:
    """Whether writing a plan at `path` loses nothing but a plan, which may be a damaged one."""
    if not path.is_file():
        return True
    try:
        text = read_prose(path, MAX_PLAN_BYTES)
    except InputError:
        return False
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        opening = '{"format_version"'
        start = "".join(text.split())[: len(opening)]
        return opening.startswith(start) or (start[0] in "{<" and '"dims_mapping"' in text)
    return is_meant_as_plan(document)


def is_meant_as_plan(document: Any) -> bool:
    """Whether this JSON is a plan, sound or not. A checkpoint's index has a format_version too."""
    if not isinstance(document, dict) or not {"format_version", "estimate"} & document.keys():
        return False
    return 2 * len(document.keys() & Plan.model_fields.keys()) > len(document)


def _rounded(value: Any) -> Any:
    """Drops the digits that vary with the order of a sum, and writes 0.0 and 0 alike."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{SIGNIFICANT_DIGITS}g}") or 0
    return value


def _format(value: Any, key: KeyPath) -> str:
    if not value or key not in _ONE_ENTRY_A_LINE:
        return json.dumps(value, allow_nan=False)
    if isinstance(value, dict):
        opening, closing = "{", "}"
        lines = [f"{json.dumps(name)}: {_format(value[name], (*key, name))}" for name in value]
    else:
        opening, closing = "[", "]"
        lines = [_format(item, (*key, index)) for index, item in enumerate(value)]
    indent = "  " * len(key)
    body = ",\n".join(f"{indent}  {line}" for line in lines)
    return f"{opening}\n{body}\n{indent}{closing}"


def _check_format_version(document: Any, name: str) -> None:
    """Runs before any other field is read, so this is where an older format is to be migrated."""
    if not isinstance(document, dict) or "format_version" not in document:
        raise InputError(
            f"{name}: not a plan, as it has no format_version; "
            "make one with `shardplan plan CONFIG`"
        )
    version = document["format_version"]
    if type(version) is not int or version < 1:
        raise InputError(
            f"{name}: format_version: expected {FORMAT_VERSION}, got {reprlib.repr(version)}; "
            f"{REPAIR}"
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name}: format_version {version} is newer than this shardplan reads "
            f"({FORMAT_VERSION}); upgrade shardplan"
        )


def _refuse_newer(document: dict[str, Any], key: tuple[str, str], known: int, name: str) -> None:
    """Runs before validation, which would blame a newer release's plan for its new fields."""
    table = document.get(key[0])
    version = table.get(key[1]) if isinstance(table, dict) else None
    if type(version) is int and version > known:
        raise InputError(
            f"{name}: {format_key(key)} {version} is newer than this shardplan knows ({known}); "
            "upgrade shardplan, or make the plan again with `shardplan plan`"
        )


def _read_typed_dims_mappings(document: dict[str, Any]) -> None:
    """Rewrites `[1, -1]` as `[[1], []]`, and leaves anything malformed for validation to name."""
    parameters = document.get("parameters")
    if not isinstance(parameters, dict):
        return
    for parameter in parameters.values():
        for field in ("dims_mapping", "stored_dims_mapping"):
            if isinstance(parameter, dict) and field in parameter:
                with contextlib.suppress(ValueError):
                    parameter[field] = parse_dims_mapping(parameter[field])
