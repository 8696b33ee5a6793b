"""Reads files as they are in a git revision, without checking it out."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from shardplan.errors import InputError
from shardplan.files import decode_text


class _Entry(NamedTuple):
    object_id: str
    kind: str
    size: int


@dataclass(frozen=True)
class Revision:
    """A commit. Its paths are relative to the repository's root."""

    name: str
    root: Path
    commit: str

    @classmethod
    def find(cls, name: str, folder: Path) -> Self:
        """The revision `name` of the repository that `folder` is in."""
        found = _git(folder, "rev-parse", "--show-toplevel")
        if found.returncode:
            raise InputError(f"cannot read the revision {name!r} in {folder}: {_reason(found)}")
        root = Path(os.fsdecode(found.stdout.rstrip(b"\r\n"))).resolve()
        found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if found.returncode:
            raise InputError(
                f"{root} has no revision {name!r}; check the name, or fetch it (a CI job's "
                "checkout is usually shallow, and has `origin/main` but not `main`)"
            )
        return cls(name, root, found.stdout.decode().strip())

    def path_of(self, path: Path) -> PurePosixPath | None:
        """Where a path of the working tree is in the repository, or None if it is outside."""
        path = Path(os.path.realpath(path))
        if not path.is_relative_to(self.root):
            return None
        return PurePosixPath(path.relative_to(self.root).as_posix())

    def kind(self, path: PurePosixPath) -> str | None:
        """`blob`, `tree` or None."""
        entry = self._entry(path)
        return entry.kind if entry else None

    def files_under(self, folder: PurePosixPath) -> list[str]:
        entry = self._entry(folder)
        listing = self._output("ls-tree", "-rz", "--name-only", entry.object_id) if entry else b""
        return os.fsdecode(listing).split("\0")[:-1]

    def read_text(self, path: PurePosixPath, what: str, max_bytes: int) -> str:
        label, entry = f"{self.name}:{path}", self._entry(path)
        if entry is None or entry.kind != "blob":
            raise InputError(f"{label}: no such {what} file in that revision")
        if entry.size > max_bytes:
            raise InputError(
                f"{label}: too large for a {what} file (the limit is {max_bytes:,} bytes)"
            )
        return decode_text(self._output("cat-file", "blob", entry.object_id), label)

    def _entry(self, path: PurePosixPath) -> _Entry | None:
        request = os.fsencode(f"{self.commit}:{'/'.join(path.parts)}\n")
        answer = self._output("cat-file", "--batch-check", "--follow-symlinks", stdin=request)
        match os.fsdecode(answer).split():
            case [object_id, "blob" | "tree" as kind, size] if size.isdigit():
                return _Entry(object_id, kind, int(size))
        return None

    def _output(self, *arguments: str, stdin: bytes = b"") -> bytes:
        result = _git(self.root, *arguments, stdin=stdin)
        if result.returncode:
            raise InputError(f"cannot read the revision {self.name!r}: {_reason(result)}")
        return result.stdout


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # A hook in a linked worktree gets GIT_DIR, with which git takes any folder for the root.
    environment = {name: value for name, value in os.environ.items() if name != "GIT_DIR"}
    command = ["git", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, input=stdin, capture_output=True, env=environment)
    except OSError as error:
        raise InputError(f"reading a revision needs git, which did not start: {error}") from None


def _reason(result: subprocess.CompletedProcess[bytes]) -> str:
    return result.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
