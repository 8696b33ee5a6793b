"""Parses a plan's JSON, and finds the line that a field is on."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from shardplan.config.problems import KeyPath, format_key, is_nested_deeper
from shardplan.errors import InputError

MAX_NESTING = 100
REPAIR = "restore the file, or make it again with `shardplan plan`"

_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep, which is the limit"
_MAX_DIGITS = 40
_TOKEN = re.compile(r'(?P<key>"(?:[^"\\]|\\.)*")\s*:|"(?:[^"\\]|\\.)*"|[{}\[\]]|[^\s{}\[\],"]+')


def parse_json(text: str, name: str) -> Any:
    has_duplicates = False

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_duplicates
        fields = dict(pairs)
        has_duplicates |= len(fields) < len(pairs)
        return fields

    try:
        document = json.loads(text, object_pairs_hook=make_object, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        raise InputError(_describe_syntax_error(error, name)) from None
    except RecursionError:
        raise InputError(f"{name}: {_TOO_DEEP}") from None
    if is_nested_deeper(document, MAX_NESTING):
        raise InputError(f"{name}: {_TOO_DEEP}")
    if has_duplicates:
        _refuse_duplicate(text, name)
    return document


def line_of(key: KeyPath, text: str) -> int:
    """The line on which `key` starts, or else the nearest field around it."""
    offsets = (offset for path, offset in _values(text) if path == key[: len(path)])
    return _line_at(max(offsets), text)


def _parse_int(digits: str) -> int | float:
    # Validation then refuses an absurd number by its field's name.
    return int(digits) if len(digits) <= _MAX_DIGITS else math.inf


def _describe_syntax_error(error: json.JSONDecodeError, name: str) -> str:
    text = error.doc.strip()
    if not text:
        return f"{name}: the file is empty; {REPAIR}"
    if not text.startswith("{"):
        return f"{name}: not a plan, which is a JSON file; make one with `shardplan plan CONFIG`"
    rest = error.doc[error.pos :].strip()
    ends_inside_value = "\n" not in rest and not rest.endswith("}") and error.msg != "Extra data"
    if not rest or ends_inside_value or error.msg.startswith("Unterminated"):
        return f"{name}, line {error.lineno}: the plan is truncated; {REPAIR}"
    reason = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    return (
        f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({reason}); check the "
        f"commas and quotes here and on the line before, or {REPAIR}"
    )


def _refuse_duplicate(text: str, name: str) -> None:
    offsets: dict[KeyPath, int] = {}
    for path, offset in _values(text):
        if path in offsets:
            raise InputError(
                f"{name}, line {_line_at(offset, text)}: {format_key(path)} is given twice "
                f"(first on line {_line_at(offsets[path], text)}); keep one"
            )
        offsets[path] = offset


def _line_at(offset: int, text: str) -> int:
    return text.count("\n", 0, offset) + 1


def _values(text: str) -> Iterator[tuple[KeyPath, int]]:
    """The path and offset of each value in valid JSON."""
    path: list[str | int] = []
    for token in _TOKEN.finditer(text):
        if token["key"]:
            path[-1] = json.loads(token["key"])
        elif token[0] in ("}", "]"):
            path.pop()
        else:
            if path and isinstance(path[-1], int):
                path[-1] += 1
            yield tuple(path), token.start()
            if token[0] in ("{", "["):
                path.append("" if token[0] == "{" else -1)
