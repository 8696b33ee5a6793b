"""Readers for config values that people type in more than one way."""

import math
import re
import reprlib
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BeforeValidator

from shardplan.config.problems import KeyPath, KeyProblem, nearest
from shardplan.config.units import parse_count

MAX_MESH_AXES = 3


def hyphenated(name: object) -> object:
    """`Causal_LM` as `causal-lm`."""
    return re.sub(r"[\s_-]+", "-", name.strip().lower()) if isinstance(name, str) else name


def one_of(literal: Any) -> BeforeValidator:
    """Accepts each choice of a `Literal` in any letter case and with any separators."""
    choices = {choice.replace("-", ""): choice for choice in get_args(literal)}

    def validate(value: object) -> str:
        letters = str(hyphenated(value)).replace("-", "")
        if letters in choices:
            return choices[letters]
        close = nearest(letters, choices)
        guess = f'; did you mean "{choices[close]}"?' if close else ""
        raise ValueError(
            f"expected one of {', '.join(choices.values())}, got {reprlib.repr(value)}{guess}"
        )

    return BeforeValidator(validate)


def parse_mesh(value: object) -> list[int]:
    """Reads `[2, 4]`, `8`, `"2x4"` and `"2,4"`."""
    if isinstance(value, str):
        value = re.split("[x×,]", value.lower().strip("[]() "))
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if not 1 <= len(sizes) <= MAX_MESH_AXES:
        raise ValueError(f"a mesh has 1 to {MAX_MESH_AXES} axes, such as [8, 8]; got {len(sizes)}")
    return [parse_count(size) for size in sizes]


def parse_dims_mapping(value: object) -> list[list[int]]:
    """The mesh axes of each dim, where a typed `-1` means `[]` and `1` means `[1]`."""
    problem = ValueError(
        "expected one entry per tensor dim, each a mesh axis, a list of axes or -1 for none, "
        f"such as [1, -1]; got {reprlib.repr(value)}"
    )
    if not isinstance(value, list | tuple):
        raise problem
    mapping = []
    for entry in value:
        axes = list(entry) if isinstance(entry, list | tuple) else [entry]
        if any(type(axis) is not int for axis in axes):
            raise problem
        if axes != [-1] and any(axis < 0 for axis in axes):
            raise problem
        mapping.append([] if axes == [-1] else axes)
    return mapping


def check_axes(key: KeyPath, groups: Iterable[Iterable[int]], mesh_axes: int) -> None:
    """Refuses a mesh axis that does not exist, or that appears twice in `groups`."""
    seen = set()
    for axis in (axis for group in groups for axis in group):
        if axis >= mesh_axes:
            raise KeyProblem(key, f"the mesh has no axis {axis}; its last axis is {mesh_axes - 1}")
        if axis in seen:
            raise KeyProblem(key, f"mesh axis {axis} is used twice; an axis splits one dim, once")
        seen.add(axis)


def flatten_pins(pins: object) -> object:
    """Undoes TOML's reading of an unquoted `a.b.weight = ...` as nested tables."""
    if not isinstance(pins, dict):
        return pins
    flat: dict[str, object] = {}
    for name, value in pins.items():
        inner = flatten_pins(value)
        entries = {name: value}
        if inner and isinstance(inner, dict):
            entries = {f"{name}.{rest}": mapping for rest, mapping in inner.items()}
        if twice := sorted(flat.keys() & entries.keys()):
            raise ValueError(f"{twice[0]} is pinned twice; keep one")
        flat |= entries
    return flat


def check_json_value(value: Any, key: KeyPath = ()) -> Any:
    """Refuses what would not come back the same from a plan file."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str) or not name.isprintable():
                raise KeyProblem(key, f"the key {name!r} is not printable text; rename it")
            check_json_value(item, (*key, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_json_value(item, (*key, index))
    elif isinstance(value, int) and abs(value) >= 2**64:
        raise KeyProblem(key, "a plan cannot hold an integer beyond 64 bits; put it in quotes")
    elif isinstance(value, float) and not math.isfinite(value):
        raise KeyProblem(key, f"a plan cannot hold {value}; use a finite number or a string")
    elif not isinstance(value, str | int | float | None):
        kind = type(value).__name__
        raise KeyProblem(key, f"a plan cannot hold the {kind} {value}; put it in quotes")
    return value
