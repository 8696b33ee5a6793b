"""Keeps traces on disk, so that planning the same model again needs neither it nor torch."""

import hashlib
import io
import os
import pickle
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardplan.config import Config
from shardplan.errors import InputError
from shardplan.files import write_atomically
from shardplan.spmd.registry import FROM_USERS
from shardplan.trace.dependencies import Dependencies, are_unchanged
from shardplan.trace.result import Trace

_MOST_ENTRIES = 64
_STORED_MODULES = (
    "shardplan.cost.profile",
    "shardplan.graph.ir",
    "shardplan.graph.sizes",
    "shardplan.trace.inputs",
    "shardplan.trace.result",
)
_BUILT_IN_OPS = ("aten.", "prims.", "shardplan.")


@dataclass(frozen=True)
class Entry:
    trace: Trace
    aliases: dict[str, str]
    """For every name of a parameter, tied ones too, the name that the graph knows it by."""
    dependencies: Dependencies | None
    """None if they are not known for sure."""


def what_is_traced(config: Config) -> str:
    """Equal for two configs in one folder that have the same trace."""
    sections: Any = {"model": True, "batch": True, "train": {"precision"}}
    return f"{config.model_dump_json(include=sections)} on_cpu={config.cluster.is_cpu}"


class TraceCache:
    """The place of one config's trace. No fault of the disk is an error: it only costs time."""

    def __init__(self, config: Config, directory: Path) -> None:
        interpreter = sys.executable, sys.version, list(map(os.path.abspath, sys.path))
        key = ascii((what_is_traced(config), directory, interpreter))
        self._path = _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.trace"
        # A hub repository's code can change with no sign on this machine.
        self._is_remote = bool(
            config.model.trust_remote_code and not (directory / (config.model.hf or "")).exists()
        )

    def read(self) -> Entry | None:
        try:
            stream = io.BytesIO(zlib.decompress(self._path.read_bytes()))
            dependencies = _Unpickler(stream).load()
            if not are_unchanged(dependencies):
                return None
            trace, aliases = _Unpickler(stream).load()
        except Exception:
            return None
        with suppress(OSError):
            self._path.touch()
        return Entry(trace, aliases, dependencies)

    def write(self, entry: Entry) -> None:
        with suppress(OSError, InputError):
            if entry.dependencies is None or self._is_remote or _needs_users_code(entry.trace):
                self._path.unlink(missing_ok=True)
                return
            # Copying the graph leaves out all that has been worked out from it.
            trace = replace(
                entry.trace, graph=replace(entry.trace.graph), output=None, constants={}
            )
            data = pickle.dumps(entry.dependencies) + pickle.dumps((trace, entry.aliases))
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path, zlib.compress(data, level=1))
            by_age = sorted(self._path.parent.glob("*.trace"), key=os.path.getmtime)
            for path in by_age[:-_MOST_ENTRIES]:
                path.unlink()


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "shardplan")


def _needs_users_code(trace: Trace) -> bool:
    """Custom ops and rules are live objects, which only running the user's code brings back."""
    custom = any(not node.op.name.startswith(_BUILT_IN_OPS) for node in trace.graph.nodes)
    return bool(custom or trace.objects or FROM_USERS)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in _STORED_MODULES and (module, name) != ("builtins", "complex"):
            raise pickle.UnpicklingError(f"a trace holds no {module}.{name}")
        return super().find_class(module, name)
