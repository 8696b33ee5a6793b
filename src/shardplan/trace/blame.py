"""Finds the line of a user's code that an error came from."""

import linecache
import os
import sysconfig
import traceback
from pathlib import Path

import numpy
import sympy  # type: ignore[import-untyped]
import torch

_FOLDERS = [Path(file).parent for file in (torch.__file__, numpy.__file__, sympy.__file__)]
_LIBRARIES = (*(f"{folder}{os.sep}" for folder in (*_FOLDERS, Path(__file__).parents[1])), "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def describe(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    first_line = next(iter(text.strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def source_line(error: BaseException) -> str:
    """The innermost line outside torch and shardplan, to append to a message."""
    if isinstance(error, SyntaxError) and error.filename:
        return quote(error.filename, error.lineno or 1)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users(frame.filename):
            return quote(frame.filename, frame.lineno or 1)
    return ""


def quote(filename: str, line: int) -> str:
    return f"\n  at {filename}:{line}\n    {linecache.getline(filename, line).strip()}".rstrip()


def is_users(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not is_standard and not filename.startswith(_LIBRARIES)
