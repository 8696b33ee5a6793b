"""Reads text as people and their tools save it, and writes files without risking the old ones."""

import contextlib
import json
import os
import re
import secrets
import shutil
from pathlib import Path

from shardplan.errors import InputError

_CONFLICT_MARKER = re.compile(r"^(?:<{7}|>{7}|\|{7}|={7}$)(?: |$)", re.MULTILINE)


def read_text(path: str | Path, what: str, max_bytes: int) -> str:
    """The text of a config or a plan. `what` names its kind in errors, such as "config"."""
    return decode_text(_read_bytes(path, what, max_bytes), str(path))


def read_prose(path: str | Path, max_bytes: int) -> str:
    """Text to train on, in which any line may look like a merge-conflict marker."""
    return _with_plain_lines(_decode(_read_bytes(path, "text", max_bytes), str(path)))


def _read_bytes(path: str | Path, what: str, max_bytes: int) -> bytes:
    if os.path.isdir(path):
        raise InputError(f"{path}: this is a folder; give the path of a {what} file")
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such {what} file") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the {what} file: {_reason(error)}") from None
    if len(data) > max_bytes:
        raise InputError(
            f"{path}: too large for a {what} file (the limit is {max_bytes:,} bytes); "
            "check that it is the right file"
        )
    return data


def decode_text(data: bytes, name: str) -> str:
    """`data` as text with LF line ends and no byte order mark."""
    return normalize_text(_decode(data, name), name)


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: not valid {error.encoding.upper()} text; check the path, or "
            "save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{name}: this is a binary file, not text; check the path")
    return text


def normalize_text(text: str, name: str) -> str:
    """Drops a byte order mark, makes line ends LF, and refuses an unresolved merge."""
    text = _with_plain_lines(text)
    if marker := _CONFLICT_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise InputError(
            f"{name}, line {line}: a merge-conflict marker ({marker[0].strip()}); "
            "resolve the conflict, or make the file again"
        )
    return text


def _with_plain_lines(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: str | Path, text: str | bytes) -> None:
    """Writes text as UTF-8 with LF line ends. On any failure, an existing file stays as it was."""
    if os.path.isdir(path):
        raise InputError(f"{path}: this is a folder; give the path of a file to write")
    try:
        data = text.encode() if isinstance(text, str) else text
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device such as /dev/stdout must be written to, not replaced.
            Path(path).write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot write the file: {_reason(error)}") from None


def _replace(target: Path, data: bytes) -> None:
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".shardplan-{secrets.token_hex(6)}.tmp")
    try:
        with open(scratch, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
