"""The plan's JSON Schema, with each field's docstring as its description.

pydantic can read those itself, but then does so at every import, which slows each command's start.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardplan.files import write_atomically
from shardplan.plan.model import Plan


def json_schema() -> dict[str, Any]:
    schema = Plan.model_json_schema()
    described = {**schema["$defs"], Plan.__name__: schema}
    for model in _own_models(BaseModel):
        fields = described.get(model.__name__, {}).get("properties", {})
        if not fields:
            continue
        for name, text in _docstrings(model):
            fields[name] = dict(sorted({**fields[name], "description": text}.items()))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def write_schema(path: str | Path) -> None:
    write_atomically(path, json.dumps(json_schema(), indent=2) + "\n")


def _own_models(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        if model.__module__.startswith("shardplan."):
            yield model
            yield from _own_models(model)


def _docstrings(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    definition: Any = ast.parse(inspect.getsource(model)).body[0]
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, inspect.cleandoc(text)
