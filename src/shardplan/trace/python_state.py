"""The Python state that a model's code can reach, which a graph cannot hold or change."""

import inspect
import logging
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardplan.compat import torch_private
from shardplan.trace.blame import is_users

_DEEPEST = 6
_MOST_ITEMS_FOLLOWED = 1000
_ABSENT = object()
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(None))
_LEAVES = (*_PLAIN, Tensor)
_CONTAINERS = dict, list, tuple, set, deque


@dataclass(eq=False)
class Place:
    """Something mutable, with its content from before the trace."""

    label: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_generator: bool = False

    def __post_init__(self) -> None:
        self.original = self.read()

    def differences(self, earlier: Any, later: Any) -> list[str]:
        """The names of what differs between two of its contents, or two outlines of them."""
        if not self.label.endswith("."):
            return [] if _is_same(earlier, later) else [self.label]
        keys = (key for key in later | earlier if not _is_same(earlier.get(key), later.get(key)))
        return [self.label + key for key in keys]


class PythonState:
    """Modules' attributes, the containers and objects in them, the globals and closures of the
    user's own functions, and random generators."""

    def __init__(self, model: nn.Module, functions: Iterable[object]) -> None:
        self._shared_generators = [
            Place("Python's random generator", random.getstate, random.setstate, True),
            Place("NumPy's random generator", np.random.get_state, np.random.set_state, True),
        ]
        self.places = list(self._shared_generators)
        self._caches: list[Any] = []
        self._seen: dict[int, object] = {}
        modules = list(model.modules())
        # The fake tensors look after parameters and buffers.
        for module in modules:
            self._seen.update({id(x): x for x in (module, *torch_private.own_tensors(module))})
        for module in modules:
            self._visit_object(module, "self", 0)
        for function in functions:
            self._visit(function, "", 0)

    def leave_shared_generators(self) -> None:
        """Other threads' draws are neither the model's nor to be undone."""
        self.places = [place for place in self.places if place not in self._shared_generators]

    def changed(self) -> list[Place]:
        return [place for place in self.places if not _is_same(place.read(), place.original)]

    def restore(self) -> None:
        for place in self.changed():
            place.write(place.original)
        # They may now hold traced tensors.
        for function in self._caches:
            function.cache_clear()

    def _visit(self, thing: Any, label: str, depth: int) -> None:
        if isinstance(thing, _LEAVES) or id(thing) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, _CONTAINERS):
            if not isinstance(thing, tuple):
                self._add_container(thing, label)
            if not isinstance(thing, set) and 0 < len(thing) <= _MOST_ITEMS_FOLLOWED:
                for key, item in _items(_shallow_copy(thing)):
                    self._visit(item, f"{label}[{key!r}]", depth + 1)
        elif isinstance(thing, FunctionType):
            self._visit_function(thing, depth)
        elif isinstance(thing, MethodType):
            self._visit((thing.__func__, thing.__self__), label, depth)
        elif isinstance(thing, partial):
            self._visit((thing.func, thing.args, thing.keywords), label, depth)
        elif isinstance(thing, staticmethod | classmethod):
            self._visit(thing.__func__, label, depth)
        elif isinstance(thing, type):
            self._visit_class(thing)
        elif generator := _generator(thing, label):
            self.places.append(generator)
        elif isinstance(thing, np.ndarray) and thing.size <= _MOST_ITEMS_FOLLOWED:
            self.places.append(Place(label, thing.copy, partial(np.copyto, thing)))
        elif hasattr(type(thing), "cache_clear"):
            self._caches.append(thing)
        elif _holds_users_state(thing):
            self._visit_object(thing, label, depth)

    def _visit_object(self, thing: object, label: str, depth: int) -> None:
        self._add_container(vars(thing), f"{label}.")
        for name, value in list(vars(thing).items()):
            self._visit(value, f"{label}.{name}", depth + 1)
        self._visit(type(thing), label, 0)

    def _visit_class(self, cls: type) -> None:
        for base in filter(is_own_code, cls.__mro__):
            for name, value in list(vars(base).items()):
                if isinstance(value, FunctionType) or not name.startswith("__"):
                    label = f"{base.__name__}.{name}"
                    read, write = partial(vars(base).get, name), partial(setattr, base, name)
                    self.places.append(Place(label, read, write))
                    self._visit(value, label, 1)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        self._visit(getattr(function, "__wrapped__", None), "", depth)
        if not is_own_file(function.__code__.co_filename):
            return
        scope, code = function.__globals__, function.__code__
        for name in filter(scope.__contains__, code.co_names):
            self.places.append(
                Place(name, partial(scope.get, name), partial(scope.__setitem__, name))
            )
            self._visit(scope[name], name, depth + 1)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            write = partial(setattr, cell, "cell_contents")
            self.places.append(Place(name, partial(cell_content, cell), write))
            self._visit(cell_content(cell), name, depth + 1)
        self._visit(function.__defaults__, f"a default argument of {function.__name__}", depth)

    def _add_container(self, container: Any, label: str) -> None:
        def refill(content: Any) -> None:
            container.clear()
            if isinstance(container, dict):
                for key, value in content.items():
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(content)

        self.places.append(Place(label, partial(_shallow_copy, container), refill))


def _shallow_copy(container: Any) -> Any:
    if type(container) in (dict, OrderedDict):
        return dict(container)
    if isinstance(container, dict):
        # A lazy subclass may list keys that it does not store, and build new values when asked.
        stored = dict(dict.items(container))
        return {key: stored[key] for key in container if key in stored}
    return set(container) if isinstance(container, set) else list(container)


def _generator(thing: Any, label: str) -> Place | None:
    label = f"the random generator {label}"
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return Place(label, thing.getstate, thing.setstate, True)
    if isinstance(thing, np.random.RandomState):
        return Place(label, thing.get_state, thing.set_state, True)
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return Place(label, lambda: bits.state, partial(setattr, bits, "state"), True)
    return None


def cell_content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _holds_users_state(thing: object) -> bool:
    if isinstance(thing, logging.Logger) or not isinstance(getattr(thing, "__dict__", 0), dict):
        return False
    cls: Any = type(thing)
    return isinstance(thing, SimpleNamespace | nn.Module) or is_own_code(cls)


@cache
def is_own_code(cls: type) -> bool:
    try:
        return is_own_file(inspect.getfile(cls))
    except (TypeError, OSError):
        return cls.__module__ == "__main__"


def is_own_file(filename: str) -> bool:
    return is_users(filename) and "-packages" not in filename


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(map(_is_same, a.values(), map(b.get, a)))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, torch_private.SYMBOLIC_TYPES):
        return bool(torch_private.size_key(a) == torch_private.size_key(b))
    return isinstance(a, (*_PLAIN, set, np.generic)) and bool(a == b)


def outline(content: Any, identify: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """`content` in a form in which what one call stashed can equal what the next one did."""
    if isinstance(content, Tensor):
        return identify(content)
    if isinstance(content, (*_PLAIN, set, np.ndarray, np.generic)):
        return content
    if isinstance(content, torch_private.SYMBOLIC_TYPES):
        return str(torch_private.size_key(content))
    if isinstance(content, nn.Module) or depth == _DEEPEST:
        return type(content).__name__
    if isinstance(content, dict | list | tuple | deque):
        return {str(key): outline(item, identify, depth + 1) for key, item in _items(content)}
    if _holds_users_state(content):
        return outline(vars(content), identify, depth + 1)
    return type(content).__name__


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)
