"""Loads the functions that a config names, and reports their faults as the user's own."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from shardplan.config.problems import nearest
from shardplan.errors import InputError, ShardplanError
from shardplan.trace.blame import describe, source_line

_SOURCES: dict[Path, bytes] = {}
"""Each file as it was loaded, so that an edited one is loaded again."""


@dataclass(frozen=True)
class UserFunction:
    label: str
    """The config line that names it."""
    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _blaming(self.label):
            return self.function(*args, **kwargs)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        try:
            return dict(inspect.signature(self.function).parameters)
        except ValueError:  # A built-in has no signature.
            return {}

    def check_keywords(self, names: list[str], key: str) -> None:
        declared = self.parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            return
        for name in names:
            if name not in declared:
                close = nearest(name, declared)
                taken = f"it takes {', '.join(declared) or 'none'}"
                advice = f"did you mean {close}?" if close else taken
                raise InputError(f"{key}.{name}: {self.label} has no such argument; {advice}")


def load_function(key: str, reference: str, directory: Path) -> UserFunction:
    """`reference` is `file.py:name`, relative to `directory`, or `package.module:name`."""
    label = f'{key} = "{reference}"'
    location, _, name = reference.rpartition(":")
    with _blaming(label):
        found: Any = _load_module(label, location, directory)
    for part in name.split("."):
        if not hasattr(found, part):
            close = nearest(part, dir(found))
            advice = f"; did you mean {close}?" if close else ""
            raise InputError(f"{label}: {location} defines no {part}{advice}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{label}: {name} is of type {type(found).__name__}, not a function")
    return UserFunction(label, found)


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except ShardplanError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{label} failed with {describe(error)}{source_line(error)}") from error


def _load_module(label: str, location: str, directory: Path) -> ModuleType:
    if location.endswith(".py"):
        path = (directory / location).resolve()
        if not path.is_file():
            raise InputError(f"{label}: there is no {path}; the path is relative to the config")
        return _load_file(path)
    _make_importable(directory)
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{label}: there is no module {location}; install it, or name a file that ends in .py"
        ) from None


def _load_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that a script which imports the file gets the
    same classes, and pickles of them load in other processes."""
    _make_importable(path.parent)
    name = path.stem
    if not name.isidentifier() or _file_of(name) != path:
        name = f"_shardplan_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    source = path.read_bytes()
    if _SOURCES.setdefault(path, source) != source or name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Cached bytecode misses an edit that keeps the size, within the same second.
            exec(compile(source, path, "exec", dont_inherit=True), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
        _SOURCES[path] = source
    return sys.modules[name]


def _file_of(name: str) -> Path | None:
    """The file that `import name` gives."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(file).resolve() if file else None


def _make_importable(folder: Path) -> None:
    # Last, so that a user's `tokenizers.py` or `types.py` hides no library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
