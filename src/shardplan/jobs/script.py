"""Runs a user's script as `python SCRIPT ARGS` would."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

from shardplan.checkpoint.background import wait_for_saves
from shardplan.errors import InputError


def python_command(words: list[str]) -> list[str]:
    """`SCRIPT ARGS` or `-m MODULE ARGS`, checked, and without a leading `python`."""
    if re.fullmatch(r"python[\d.]*", Path(words[0]).name) and words[1:]:
        words = words[2:] if words[1] == "-u" and words[2:] else words[1:]
    if words[0] == "-m" and words[1:]:
        return words
    if not os.path.isfile(words[0]):
        hint = " It must be a Python file, not a program." if shutil.which(words[0]) else ""
        raise InputError(
            f"There is no script {words[0]}.{hint} Write `shardplan apply PLAN -- train.py ARGS`, "
            "or `-- -m MODULE ARGS`."
        )
    return words


def run(command: list[str]) -> None:
    """A save that the script leaves running is part of the job, and so is its failure."""
    try:
        _execute(command)
    except SystemExit:
        wait_for_saves()
        raise
    wait_for_saves()


def _execute(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        runpy.run_path(command[0], run_name="__main__")
