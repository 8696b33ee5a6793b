"""Walks the nested containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace, UnionType
from typing import Any

Kind = type | UnionType


def map_tree(tree: Any, kind: Kind, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """A copy of `tree` with `function(path, leaf)` in place of each leaf of type `kind`."""

    def mapped(key: object, item: Any) -> Any:
        return map_tree(item, kind, function, f"{path}.{key}" if path else str(key))

    if isinstance(tree, kind):
        return function(path, tree)
    if isinstance(tree, list | tuple):
        items = [mapped(i, item) for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        result = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            result[key] = mapped(key, item)
        return result
    if isinstance(tree, SimpleNamespace) or (
        dataclasses.is_dataclass(tree) and not isinstance(tree, type)
    ):
        record = copy.copy(tree)
        names = (
            [f.name for f in dataclasses.fields(tree)]
            if dataclasses.is_dataclass(tree)
            else vars(tree)
        )
        for name in names:
            object.__setattr__(record, name, mapped(name, getattr(tree, name)))
        return record
    return tree


def tree_leaves(tree: Any, kind: Kind) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if type(tree) is dict and all(isinstance(item, kind) for item in tree.values()):
        return {str(key): item for key, item in tree.items()}  # As most batches are.
    map_tree(tree, kind, found.setdefault)
    return found
