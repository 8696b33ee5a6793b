"""Finds the flags in a file of flags, or in a launch script, without running it."""

import ast
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardplan.integrations.targets.reading import Table, Unresolved

_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_ASSIGNMENT = re.compile(r"""(?<![\w$./{-])(\w+)=("[^"]*"|'[^']*'|\$\(.*\)|[^\s("']*(?![("']))""")
_REDIRECTION = re.compile(r"\d?[<>]|[|&]+$")
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=]([^{}]*))?\}|(\w+))")
_ARITHMETIC = re.compile(r"\$\(\(([\w\s$+*/()-]{1,200}?)\)\)(?!\))")
_BRANCH = re.compile(r"(?m)(^|;)\s*(if|case)\b|(&&|\|\|)\s*\w+=")
# A quoted string with spaces is a list of flags, so its quotes are passed over.
_WORD = re.compile(r"""(?:'[^'\s]*'|"[^"\s]*"|[^\s"'])+""")
_ARRAY_START = re.compile(r"^\w+\+?=\(?")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_LONGEST_VALUE = 10_000


def read_flags(path: Path, text: str) -> Table:
    return Table(path, flags_of(text))


def flags_of(text: str) -> dict[str, Any]:
    """Keys are the flags with `-` for `_`. A flag without a value is True."""
    text = _COMMENT.sub("", text)
    has_branches = bool(_BRANCH.search(text))
    variables: dict[str, str | None] = {}
    flags: dict[str, Any] = {}
    for line in re.split(r"[\n;]", re.sub(r"\\[ \t]*\n", " ", text)):
        line = _expanded(line, variables)
        for assignment in _ASSIGNMENT.finditer(line):
            name, value = assignment[1], assignment[2].strip("\"'")
            is_ambiguous = has_branches and variables.get(name, value) != value
            is_flags = "--" in value or len(value) > _LONGEST_VALUE
            variables[name] = None if is_ambiguous or is_flags else value
        for flag, found in _flags_in(line):
            if has_branches and flags.get(flag, found) != found:
                found = Unresolved("it has several values, and the script chooses among them")
            flags[flag] = found
    # torchtitan's run_train.sh takes these two from the environment.
    for name in ("MODULE", "CONFIG"):
        if variables.get(name) and "run_train.sh" in text:
            flags.setdefault(f"--{name.lower()}", variables[name])
    return flags


def _expanded(line: str, variables: dict[str, str | None]) -> str:
    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        value = variables.get(name, match[2])
        return match[0] if value is None else value.strip("\"'")

    def arithmetic(match: re.Match[str]) -> str:
        try:
            return str(_value(ast.parse(match[1].strip(), mode="eval").body, variables))
        except (SyntaxError, ValueError, LookupError, TypeError, ZeroDivisionError):
            return "$((" + "".join(match[1].split()) + "))"

    return _ARITHMETIC.sub(arithmetic, _VARIABLE.sub(variable, line))


def _value(node: ast.expr, variables: dict[str, str | None]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](
            _value(node.left, variables), _value(node.right, variables)
        )
    if isinstance(node, ast.Name):
        return int(variables[node.id] or "")
    return int(ast.literal_eval(node))


def _flags_in(line: str) -> Iterator[tuple[str, Any]]:
    groups: list[list[str]] = [[]]
    for raw in _WORD.findall(line):
        word = re.sub("[\"']", "", _ARRAY_START.sub("", raw))
        if word.count(")") > word.count("("):
            word = word.removesuffix(")")
        if re.match(r"--[A-Za-z]", word):
            groups.append(word.split("=", 1))
        elif subcommand := re.fullmatch(r"(activation[-_]checkpoint):([\w-]+)", word):
            groups.append([subcommand[1], subcommand[2]])
        elif _REDIRECTION.match(word):
            break
        elif word:
            groups[-1].append(word)
    for flag, *values in groups[1:]:
        yield flag.replace("_", "-"), _as_value(values)


def _as_value(words: list[str]) -> Any:
    # What follows on a command line may be the script's name, or a variable with more flags.
    if words and "$" in words[0] and not re.search(r"\[[@*]\]|\$\{?@", words[0]):
        return Unresolved(f"the shell's {words[0]} has no one value in this file")
    values = [word for word in words if "$" not in word]
    if len(values) > 1 and all("," in word or "." in word for word in values):
        return values
    return values[0] if values else True
