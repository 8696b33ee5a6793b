"""Turns what pydantic found wrong with a config or a plan into one plain sentence."""

import difflib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

KeyPath = tuple[str | int, ...]

_EXPECTED_BY_ERROR_TYPE = {
    "model_type": "a table of keys",
    "dict_type": "a table of keys",
    "list_type": "a list",
    "string_type": "a string in quotes",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


class KeyProblem(ValueError):
    """Raised by a validator that checks several keys together, to blame one of them."""

    def __init__(self, key: KeyPath, message: str) -> None:
        super().__init__(message)
        self.key = key


def first_problem(error: ValidationError, root: type[BaseModel]) -> tuple[KeyPath, str]:
    """The key to fix first, and a sentence that names it, the cause and the fix."""
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key, kind = detail["loc"], detail["type"]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        key += cause.key
    if kind == "extra_forbidden":
        message = f"unknown key; {_advice_for_unknown(key, root)}"
    elif kind == "missing":
        message = "missing; add it"
    elif cause is not None:
        message = str(cause)
    else:
        expected = _EXPECTED_BY_ERROR_TYPE.get(kind)
        wanted = f"expected {expected}" if expected else detail["msg"]
        wanted = wanted.replace("Input should be", "expected")
        message = f"{wanted[0].lower()}{wanted[1:]}, got {reprlib.repr(detail['input'])}"
    return key, f"{format_key(key)}: {message}" if key else message


def format_key(key: KeyPath) -> str:
    """Such as `parameters["wte.weight"].shape[0]`."""
    return "".join(
        f".{part}" if re.fullmatch(r"[A-Za-z_][\w-]*", str(part)) else f"[{json.dumps(part)}]"
        for part in key
    ).removeprefix(".")


def leaves(value: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value in nested tables that is not None, with its key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, (*key, name))
    elif value is not None:
        yield key, value


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def is_nested_deeper(document: object, levels: int) -> bool:
    level = [document]
    for _ in range(levels + 1):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    return bool(level)


def _advice_for_unknown(key: KeyPath, root: type[BaseModel]) -> str:
    word = str(key[-1])
    siblings = list(_model_at(key[:-1], root).model_fields)
    elsewhere = {path[-1]: path for path in reversed(list(_all_keys(root)))}
    if word in elsewhere and not nearest(word, siblings, cutoff=0.85):
        return f"it belongs at {format_key(elsewhere[word])}"
    if sibling := nearest(word, siblings):
        return f"did you mean {format_key((*key[:-1], sibling))}?"
    if other := nearest(word, elsewhere, cutoff=0.75):
        return f"did you mean {format_key(elsewhere[other])}?"
    return f"the keys here are {', '.join(siblings)}"


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The model in `Model`, `Model | None`, `list[Model]` and the like."""
    if inner := get_args(annotation):
        return next(filter(None, map(_model_in, inner)), None)
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_model else None


def _model_at(key: KeyPath, model: type[BaseModel]) -> type[BaseModel]:
    for part in key:
        # A part that is no field is a list's index or a dict's key.
        if field := model.model_fields.get(str(part)):
            model = _model_in(field.annotation) or model
    return model


def _all_keys(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (name,)
        if inner := _model_in(field.annotation):
            yield from ((name, *rest) for rest in _all_keys(inner))
