"""Parses a plan's JSON, and says what is wrong with one that is damaged."""

import json
import math
from collections import Counter
from typing import Any

from shardplan.config.problems import is_nested_deeper
from shardplan.errors import InputError

MAX_NESTING = 100
REPAIR = "restore the file, or make it again with `shardplan plan`"

_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep, which is the limit"
_MAX_DIGITS = 40


def parse_json(text: str, name: str) -> Any:
    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{name}: {json.dumps(key)} is given twice in one table; keep one")
        return fields

    try:
        document = json.loads(text, object_pairs_hook=make_object, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        raise InputError(_describe_syntax_error(error, name)) from None
    except RecursionError:
        raise InputError(f"{name}: {_TOO_DEEP}") from None
    if is_nested_deeper(document, MAX_NESTING):
        raise InputError(f"{name}: {_TOO_DEEP}")
    return document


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
