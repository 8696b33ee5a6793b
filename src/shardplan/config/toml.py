"""Reads TOML files and `--set` arguments."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardplan.config.problems import is_nested_deeper
from shardplan.errors import InputError
from shardplan.files import read_text

MAX_CONFIG_BYTES = 2**20
MAX_NESTING = 32
MAX_DIGITS = 1000

_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep, which is the limit"
_KEY_PART = re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s.="'\[\]#]+""")
_DOTTED_KEY = rf"(?:{_KEY_PART.pattern})(?:[ \t]*\.[ \t]*(?:{_KEY_PART.pattern}))*"
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED_KEY})\s*=(.*)", re.DOTALL)
# tomllib takes quadratic time over the parts of one dotted key.
_ENDLESS_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART.pattern})[ \t]*){{{4 * MAX_NESTING}}}")
# Python can neither read nor print an integer of thousands of digits.
_ENDLESS_NUMBER = re.compile(rf"\b\d[\dxoa-fA-F_]{{{MAX_DIGITS}}}")

_SYNTAX_HINTS = {
    "^```": "remove the Markdown fence around the config",
    "[\u201c\u201d\u201e\u2018\u2019]": 'replace the curly quotes with straight ones (")',
    "[\u00a0\u200b\u202f\ufeff]": "the line holds an invisible or no-break space; retype it",
    "[\u2013\u2212]": "replace the long dash with a plain minus (-)",
    r'"[^"]*\\': "write paths with forward slashes",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*(None|null)\b": "TOML has no null; leave the key out",
    r"^\s*[\w-]+\s*:|^\s*\{": "a config is TOML: write key = value",
    r"^[^\"'=]*\*[^\"'=]*=": "put a name with * in quotes",
    r"=\s*(?!true|false)([A-Za-z]|[\d.]+(,| *[A-Za-z]))": "put the value in quotes",
}


@dataclass(frozen=True)
class TomlFile:
    path: Path
    data: dict[str, Any]


@dataclass(frozen=True)
class Override:
    """One `--set key=value`. A value of None removes the key."""

    text: str
    key: tuple[str, ...]
    value: Any


def read_toml(path: Path, what: str) -> TomlFile:
    return parse_toml(read_text(path, what, MAX_CONFIG_BYTES), path)


def parse_toml(text: str, path: Path) -> TomlFile:
    try:
        return TomlFile(path, _parse(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}, {_describe_syntax_error(error, text)}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def parse_override(text: str) -> Override:
    assignment = _ASSIGNMENT.fullmatch(text)
    if assignment is None:
        raise InputError(f"--set {text}: expected key=value, such as batch.global_size=64")
    key = _split_key(assignment[1])
    if key[:2] == ("search", "pin") and len(key) > 2:
        key = ("search", "pin", ".".join(key[2:]))
    try:
        if len(key) > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        return Override(text, key, _parse_value(assignment[2].strip()))
    except ValueError as error:
        raise InputError(f"--set {text}: {error}") from None


def to_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{to_toml(name)} = {to_toml(item)}" for name, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _parse_value(text: str) -> Any:
    if not text:
        return None
    if "\n" in text or not text.replace("\t", " ").isprintable():
        raise ValueError("the value must be one line of printable text")
    # As a bare string, Python's "False" would reach a factory and count as true.
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return _parse(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text[0] in "[{\"'\u201c\u2018":
            raise ValueError("not a valid TOML value; check its brackets and quotes") from None
        return text


def _parse(text: str) -> dict[str, Any]:
    if _ENDLESS_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    if _ENDLESS_NUMBER.search(text):
        raise ValueError(f"a number has more than {MAX_DIGITS:,} digits, which is the limit")
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if is_nested_deeper(data, MAX_NESTING):
        raise ValueError(_TOO_DEEP)
    return data


def _describe_syntax_error(error: tomllib.TOMLDecodeError, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    reason, _, position = str(error).rpartition(" (at ")
    at_line = re.match(r"line (\d+)", position)
    number = min(int(at_line[1]), len(lines)) if at_line else len(lines)
    line = lines[number - 1].strip()[:120]
    hints = (hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line))
    if re.search("overwrite|twice", reason):
        hint = "it is given twice; keep one"
    else:
        hint = next(hints, "check its quotes and brackets")
    return f"line {number}: not valid TOML ({reason[0].lower()}{reason[1:]}) in `{line}`; {hint}"


def _split_key(dotted: str) -> tuple[str, ...]:
    return tuple(part.strip("\"'") for part in _KEY_PART.findall(dotted))
