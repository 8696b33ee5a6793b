"""Records which attributes a model's code reads while it is traced.

A graph holds only while they keep their values; see `assumptions.py`. What the script keeps on a
model for itself, such as a step counter, is never read, and so never forces a new trace.
"""

import dis
import enum
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from shardplan.trace.blame import is_users
from shardplan.trace.python_state import cell_content, is_own_code, is_own_file

EVERY_ATTRIBUTE = "__dict__"
MOST_ITEMS = 10_000
"""Of a longer container, only the length is watched."""
VALUES = (bool, int, float, complex, str, bytes, range, type(None), enum.Enum, np.generic)
CONTAINERS = dict, list, tuple, set, frozenset, deque
_METHODS = MethodType, BuiltinMethodType
_GENERATORS = random.Random, np.random.RandomState
_WITHOUT_SETTINGS = {"builtins", "logging", "numpy", "shardplan", "sympy", "threading", "torch"}
"""Packages whose objects, other than modules, hold nothing that a script would set."""


@dataclass
class Reads:
    in_eval_mode: frozenset[str] = frozenset()
    """The modules that were in eval mode."""
    attributes: dict[type, set[str]] = field(default_factory=dict)
    """By class and not by object, so that they describe a copy of the model too."""
    asks_for_grad_mode: bool = False
    may_draw: bool = False

    @staticmethod
    def of(model: nn.Module) -> "Reads":
        return Reads(frozenset(path for path, each in model.named_modules() if not each.training))

    def names_for(self, cls: type) -> set[str]:
        return {name for base in cls.__mro__ for name in self.attributes.get(base, ())}


class Walker:
    """Follows a value to the variables, items and attributes that code can read through it."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._open: set[int] = set()
        self.may_draw = False
        """Whether some function refers to Python's or NumPy's global random generator."""

    def on_entry(self, label: str, holder: Any, key: Any) -> None:
        """An item of a container or a namespace, which may be missing."""

    def on_container(self, label: str, container: Any) -> None: ...

    def on_cell(self, label: str, cell: CellType) -> None: ...

    def on_object(self, label: str, thing: Any) -> None: ...

    def visit_model(self, model: nn.Module, label: str) -> None:
        """Each module is met under its own path, before any other module's attribute."""
        modules = [pair for pair in model.named_modules(prefix=label) if self._is_new(pair[1])]
        for path, module in modules:
            self._object(module, path)

    def visit(self, thing: Any, label: str) -> None:
        kind = type(thing)
        if issubclass(kind, (*VALUES, Tensor)):
            return
        if issubclass(kind, CONTAINERS):
            self._container(thing, label)
        elif kind is MethodType:
            self.visit(thing.__func__, label)
            self.visit(thing.__self__, f"{label}.__self__")
        elif issubclass(kind, nn.Module):
            if id(thing) not in self._seen:
                self.visit_model(thing, label)
        elif not self._is_new(thing):
            return
        elif kind is FunctionType:
            self._function(thing)
        elif kind is partial:
            self.visit((thing.func, thing.args, thing.keywords), label)
        elif issubclass(kind, staticmethod | classmethod | property | cached_property):
            for name in ("__func__", "fget", "func"):
                self.visit(getattr(thing, name, None), label)
        elif issubclass(kind, type):
            self._class(thing)
        elif kind is not ModuleType and _has_settings(kind):
            self._object(thing, label)

    def follow(self, label: str, holder: Any, key: Any) -> None:
        self.on_entry(label, holder, key)
        self.visit(item_of(holder, key), label)

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return is_new

    def _object(self, thing: object, label: str) -> None:
        self.on_object(label, thing)
        self.visit(type(thing), label)

    def _container(self, container: Any, label: str) -> None:
        if id(container) in self._open:
            return
        self.on_container(label, container)
        if len(container) > MOST_ITEMS or isinstance(container, set | frozenset):
            return
        self._open.add(id(container))
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            self.follow(f"{label}[{key!r}]", container, key)
        self._open.remove(id(container))

    def _class(self, cls: type) -> None:
        """Reads from a class cannot be recorded, nor calls of its special methods."""
        for base in filter(is_own_code, cls.__mro__):
            for name, value in list(vars(base).items()):
                is_special = name.startswith("__") and name.endswith("__")
                is_setting = isinstance(value, (*VALUES, *CONTAINERS)) and not is_special
                is_called = isinstance(value, FunctionType) and is_special and name != "__init__"
                if is_setting or is_called or isinstance(value, staticmethod | classmethod):
                    self.follow(f"{base.__name__}.{name}", vars(base), name)

    def _function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self.visit(getattr(function, "__wrapped__", None), function.__name__)
        is_watched, is_own = is_users(code.co_filename), is_own_file(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_watched:
                self.on_cell(name, cell)
            if is_watched or callable(cell_content(cell)):
                self.visit(cell_content(cell), name)
        if not is_watched:
            return
        variables, names = _names_in(code)
        methods = (scope[name] for name in variables if isinstance(scope.get(name), _METHODS))
        owners = (method.__self__ for method in methods)
        self.may_draw |= "random" in names or any(isinstance(o, _GENERATORS) for o in owners)
        if not is_own:
            # A library's globals may be patched, but what lies behind them is its own business.
            for name in variables:
                self.on_entry(name, scope, name)
            return
        self.visit((function.__defaults__, function.__kwdefaults__), f"{code.co_name}'s defaults")
        for name in variables:
            self.follow(name, scope, name)
            if isinstance(scope.get(name), ModuleType):
                self._python_module(scope[name], name, names)

    def _python_module(self, module: ModuleType, label: str, names: list[str]) -> None:
        """As in `settings.TEMPERATURE`."""
        is_own = is_own_file(getattr(module, "__file__", None) or "<built-in>")
        if not is_own or id(module) in self._open:
            return
        self._open.add(id(module))
        for name in filter(vars(module).__contains__, names):
            self.follow(f"{label}.{name}", vars(module), name)
            if isinstance(vars(module)[name], ModuleType):
                self._python_module(vars(module)[name], f"{label}.{name}", names)
        self._open.remove(id(module))


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()


def item_of(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    if isinstance(holder, list | tuple | deque):
        return holder[key] if key < len(holder) else MISSING
    return holder.get(key, MISSING)


def attributes_of(thing: object) -> dict[str, Any]:
    """`vars`, unseen by the recording."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def _has_settings(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] not in _WITHOUT_SETTINGS


@cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that a function loads, and all the names that it mentions."""
    variables = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables.update(_names_in(inner)[0])
            names.update(_names_in(inner)[1])
    return sorted(variables), sorted(names)


class _Recording(Walker):
    """Gives each class that it meets a `__getattribute__` that notes the names, and the objects
    that are reached through them."""

    def __init__(self, reads: Reads, undo: ExitStack) -> None:
        super().__init__()
        self._reads, self._undo = reads, undo
        self._spies: dict[type, bool] = {}
        self._thread = threading.get_ident()

        def spy(thing: object, name: str) -> Any:
            if self._thread == threading.get_ident() and type(thing) in self._spies:
                self._note(thing, name)
            return object.__getattribute__(thing, name)

        self._spy: Any = spy

    def on_object(self, label: str, thing: Any) -> None:
        cls = type(thing)
        if cls not in self._spies:
            self._reads.attributes.setdefault(cls, set())
            self._spies[cls] = self._install(cls)
        if not self._spies[cls]:
            self._reads.attributes[cls].add(EVERY_ATTRIBUTE)
            self.visit(attributes_of(thing), label)

    def _install(self, cls: type) -> bool:
        """A built-in class cannot be patched, and one with a lookup of its own may rename."""
        lookup: Any = cls.__getattribute__
        if lookup not in (object.__getattribute__, self._spy):
            return False
        try:
            type.__setattr__(cls, "__getattribute__", self._spy)
        except TypeError:
            return False
        self._undo.callback(type.__delattr__, cls, "__getattribute__")
        return True

    def _note(self, thing: object, name: str) -> None:
        cls, attributes = type(thing), attributes_of(thing)
        # A module reads its own `__dict__` to find each parameter and submodule.
        if name == "__class__" or (name == EVERY_ATTRIBUTE and issubclass(cls, nn.Module)):
            return
        self._reads.attributes[cls].add(name)
        for base in cls.__mro__:
            self.visit(vars(base).get(name), name)
        self.visit(attributes if name == EVERY_ATTRIBUTE else attributes.get(name), name)


@contextmanager
def recording(
    reads: Reads, model: nn.Module, loss: Callable[..., Any] | None, wants_grad: bool
) -> Iterator[None]:
    """Add to `reads` what the body reads. The tracer always turns gradients on, so code that asks
    whether they are is given the caller's answer, `wants_grad`."""
    is_grad_enabled, thread = torch.is_grad_enabled, threading.get_ident()

    def answer() -> bool:
        if thread != threading.get_ident() or not is_users(sys._getframe(1).f_code.co_filename):
            return is_grad_enabled()
        reads.asks_for_grad_mode = True
        return is_grad_enabled() and wants_grad

    with ExitStack() as undo:
        walker = _Recording(reads, undo)
        walker.visit_model(model, "model")
        walker.visit(loss, "model.loss")
        undo.enter_context(mock.patch.object(torch, "is_grad_enabled", answer))
        try:
            yield
        finally:
            reads.may_draw |= walker.may_draw
            thread = 0  # A module that was first imported meanwhile may have kept `answer`.
