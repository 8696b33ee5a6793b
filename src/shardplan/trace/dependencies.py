"""Notes what a model's code depends on while it runs, and tells later whether any has changed."""

import hashlib
import os
import stat
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any
from unittest import mock

Dependencies = dict[tuple[str, str], object]
"""Per kind and name of a dependency, its state."""

_STARTED_NS = time.time_ns()
_OWN_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_IMPORTABLE = (".py", ".so", ".pyd", ".pth", ".dist-info", ".egg-info")
_LARGEST_HASHED = 2**24
_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})


@dataclass(eq=False)
class Watch:
    files: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)

    def dependencies(self) -> Dependencies | None:
        """None if code was edited after it may have been loaded."""
        loaded = {file for module in list(sys.modules.values()) if (file := _file_of(module))}
        files = {*loaded, *map(_source_of, self.files), *map(str, _OWN_PACKAGE.rglob("*.py"))}
        files = {file for file in files if not file.startswith(_NOT_FILES)}
        if any(_was_just_edited(file) for file in files if file.endswith(".py")):
            return None
        # A new module can hide another, or be found where an import failed before.
        packages = {os.path.dirname(file) for file in loaded if not _is_installed(file)}
        searched = {*map(os.path.abspath, sys.path), *packages}
        listed = {folder for folder in self.folders - searched if not _is_installed(folder)}
        names = {"file": files, "modules": searched, "folder": listed, "variable": self.variables}
        return {(kind, name): _STATES[kind](name) for kind in names for name in names[kind]}


def are_unchanged(dependencies: Dependencies) -> bool:
    return all(_STATES[kind](name) == state for (kind, name), state in dependencies.items())


_WATCHES: list[Watch] = []


@contextmanager
def watching() -> Iterator[Watch]:
    """Notes the files read, the folders listed, and the variables that the user's code reads."""
    _install_hook()
    watch, read = Watch(), type(os.environ).__getitem__

    def noting(environment: Any, name: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
            frame = frame.f_back
        if not _is_installed(frame.f_code.co_filename):
            watch.variables.add(os.fsdecode(name))
        return read(environment, name)

    _WATCHES.append(watch)
    try:
        with mock.patch.object(type(os.environ), "__getitem__", noting):
            yield watch
    finally:
        _WATCHES.remove(watch)


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _WATCHES and event in _EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if event != "open":
                _WATCHES[-1].folders.add(path)
            elif not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                _WATCHES[-1].files.add(path)

    sys.addaudithook(hook)


def _file_of(module: object) -> str | None:
    # Asking a lazy module for an attribute could import more.
    with suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) and os.path.isabs(file) else None
    return None


def _source_of(file: str) -> str:
    with suppress(ValueError):
        return source_from_cache(file) if file.endswith(".pyc") else file
    return file


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in path


def _was_just_edited(file: str) -> bool:
    with suppress(OSError, ValueError):
        return os.stat(file).st_ctime_ns >= _STARTED_NS
    return False


def _file_state(file: str) -> object:
    """The user's files by content. Libraries have thousands, so theirs go by size and times."""
    try:
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode):
            return None
        if _is_installed(file) or status.st_size > _LARGEST_HASHED:
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _digest(Path(file).read_bytes())
    except (OSError, ValueError):
        return None


def _entries(folder: str) -> list[str]:
    try:
        return sorted(set(os.listdir(folder)) - {"__pycache__"})
    except OSError:
        return []


def _modules(folder: str) -> list[str]:
    """The names of libraries' metadata hold their versions."""
    return [
        name
        for name in _entries(folder)
        if name.endswith(_IMPORTABLE) or os.path.exists(os.path.join(folder, name, "__init__.py"))
    ]


def _variable_state(name: str) -> str:
    return _digest(ascii(os.environ.get(name)).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


_STATES: dict[str, Callable[[str], object]] = {
    "file": _file_state,
    "modules": _modules,
    "folder": _entries,
    "variable": _variable_state,
}
