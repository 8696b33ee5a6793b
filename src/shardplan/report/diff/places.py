"""Finds the plans to compare, in files, folders and git revisions."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self

from shardplan.errors import InputError
from shardplan.files import read_text
from shardplan.plan.io import MAX_PLAN_BYTES, is_meant_as_plan, loads
from shardplan.plan.model import Plan
from shardplan.report.diff.renames import find_renames

if TYPE_CHECKING:
    from shardplan.report.diff.git import Revision


@dataclass(frozen=True)
class OnDisk:
    path: Path

    def __str__(self) -> str:
        return self.path.as_posix()

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    @property
    def full_path(self) -> Path:
        return Path(os.path.abspath(self.path))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def files(self) -> list[str]:
        return [path.relative_to(self.path).as_posix() for path in self.path.rglob("*.json")]

    def read(self, what: str, max_bytes: int) -> str:
        return read_text(self.path, what, max_bytes)

    def enclosing(self) -> Iterator["OnDisk"]:
        """This and the folders around it, then those around the working folder."""
        for start in (self.full_path, Path.cwd()):
            for folder in (start, *start.parents):
                yield OnDisk(folder)
                if os.path.exists(folder / ".git"):
                    break


@dataclass(frozen=True)
class InRevision:
    revision: "Revision"
    path: PurePosixPath

    def __str__(self) -> str:
        return f"{self.revision.name}:{self.path}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.revision, self.path / name)

    @property
    def full_path(self) -> Path:
        return self.revision.root / self.path

    def exists(self) -> bool:
        return self.revision.kind(self.path) is not None

    def is_folder(self) -> bool:
        return self.revision.kind(self.path) == "tree"

    def files(self) -> list[str]:
        return [name for name in self.revision.files_under(self.path) if name.endswith(".json")]

    def read(self, what: str, max_bytes: int) -> str:
        return self.revision.read_text(self.path, what, max_bytes)

    def enclosing(self) -> Iterator["InRevision"]:
        for start in filter(None, (self.path, self.revision.path_of(Path.cwd()))):
            yield from (InRevision(self.revision, folder) for folder in (start, *start.parents))


Place = OnDisk | InRevision


@dataclass(frozen=True)
class Pair:
    """One plan on both sides. A side that lacks it has None."""

    old_place: Place
    new_place: Place
    old: Plan | None
    new: Plan | None
    is_renamed: bool = False


def parse_place(text: str) -> Place:
    """A path, or `REVISION:PATH`. As in git, that path starts at the root unless it has `./`."""
    name, colon, rest = text.partition(":")
    if not colon or os.path.exists(text) or os.path.isabs(text):
        if not os.path.exists(text):
            raise InputError(f"{text}: no such plan file or folder")
        return OnDisk(Path(text))
    revision = _find_revision(name, Path.cwd())
    rest = rest.replace(os.sep, "/")
    start = Path.cwd() if rest.partition("/")[0] in (".", "..") else revision.root
    place = _in_revision(revision, start / rest)
    if not place.exists():
        raise InputError(
            f"{text}: the revision has no such file or folder; the path starts at the "
            "repository's root, or at the working folder if it begins with ./"
        )
    return place


def against_base(base: str, path: Path) -> tuple[Place, Place]:
    """`path` in the revision `base`, and as it is now. It may be missing from one of them."""
    new = OnDisk(path)
    folder = next(filter(os.path.isdir, (new.full_path, *new.full_path.parents)))
    old = _in_revision(_find_revision(base, folder), path)
    if not new.exists() and not old.exists():
        raise InputError(f"{path}: no such plan file or folder, here or in {base}")
    return old, new


def _find_revision(name: str, folder: Path) -> "Revision":
    # Comparing two files should not pay for importing subprocess.
    from shardplan.report.diff.git import Revision

    return Revision.find(name, folder)


def _in_revision(revision: "Revision", path: Path) -> InRevision:
    inside = revision.path_of(path)
    if inside is None:
        raise InputError(f"{path}: outside the repository {revision.root}")
    return InRevision(revision, inside)


def read_pairs(old: Place, new: Place) -> list[Pair]:
    """Two files make one pair. The plans of two folders pair up by name, or else by likeness."""
    are_folders = {side.is_folder() for side in (old, new) if side.exists()}
    if len(are_folders) > 1:
        raise InputError(f"of {old} and {new}, only one is a folder; give two files or two folders")
    if are_folders == {False}:
        return [_pair(old, new, *(_text(side) if side.exists() else None for side in (old, new)))]
    before, after = plan_texts(old), plan_texts(new)
    if not before and not after:
        raise InputError(f"there are no plans in {old} or {new}; check the folders")
    pairs = {
        name: _pair(old / name, new / name, before.get(name), after.get(name))
        for name in sorted(before | after)
    }
    removed = {name: pair.old for name, pair in pairs.items() if pair.old and not pair.new}
    added = {name: pair.new for name, pair in pairs.items() if pair.new and not pair.old}
    for name, old_name in find_renames(removed, added).items():
        pairs[name] = Pair(old / old_name, new / name, removed[old_name], added[name], True)
        del pairs[old_name]
    return list(pairs.values())


def _pair(old: Place, new: Place, old_text: str | None, new_text: str | None) -> Pair:
    after = None if new_text is None else loads(new_text, str(new))
    if old_text == new_text:
        return Pair(old, new, after, after)
    return Pair(old, new, None if old_text is None else loads(old_text, str(old)), after)


def _text(place: Place) -> str:
    return place.read("plan", MAX_PLAN_BYTES)


def plan_texts(folder: Place) -> dict[str, str]:
    """The plans in a folder and its subfolders, but for hidden ones."""
    names = [name for name in folder.files() if "/." not in f"/{name}"]
    texts = {name: _text(folder / name) for name in sorted(names)}
    return {name: text for name, text in texts.items() if not _is_other_json(text)}


def _is_other_json(text: str) -> bool:
    """Only sound JSON is passed over, so that a broken plan cannot slip through the gate."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return not is_meant_as_plan(document)
