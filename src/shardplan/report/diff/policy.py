"""The gate's thresholds, severities and waivers, from `[tool.shardplan]` and from flags."""

import contextlib
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from shardplan.config.problems import KeyPath, format_key, nearest
from shardplan.config.toml import MAX_CONFIG_BYTES, TomlFile, parse_toml
from shardplan.config.units import parse_bytes
from shardplan.errors import InputError
from shardplan.report.diff.places import InRevision, OnDisk, Place
from shardplan.report.diff.rules import RULES, Severity, Threshold

_TABLE = ("tool", "shardplan")
_SHARE = re.compile(r"\+?(\d{1,9}(?:\.\d*)?|\.\d+)\s*%")


class Waiver(NamedTuple):
    rule: str
    plan: str
    """The end of the plan's path, or a glob."""
    reason: str

    def names(self, path: Path) -> bool:
        pattern = self.plan.replace("\\", "/").removeprefix("./")
        endings = [path.as_posix(), *("/".join(path.parts[n:]) for n in range(1, len(path.parts)))]
        return any(end == pattern or fnmatch.fnmatchcase(end, pattern) for end in endings)


class Policy:
    """What was set. A rule that is not named keeps its defaults."""

    def __init__(self, source: str | None = None) -> None:
        self.source = source
        self.thresholds: dict[str, Threshold] = {}
        self.severities: dict[str, Severity] = {}
        self.waivers: list[Waiver] = []
        self.notes: list[str] = []

    def threshold(self, rule: str) -> Threshold | None:
        return self.thresholds.get(rule, RULES[rule].threshold)

    def severity(self, rule: str) -> Severity:
        # Whoever sets a threshold means it to hold.
        usual = "error" if rule in self.thresholds else RULES[rule].severity
        return self.severities.get(rule, usual)

    def add_flags(
        self, thresholds: Sequence[str], severities: Sequence[str], waivers: Sequence[str]
    ) -> None:
        for text in thresholds:
            with _blaming(f"--threshold {text}"):
                rule, value = _assignment(text, "step-time=5%")
                self.thresholds[rule] = _parse_threshold(rule, value)
        for text in severities:
            with _blaming(f"--severity {text}"):
                rule, value = _assignment(text, "headroom=error")
                self.severities[rule] = _parse_severity(value)
        for text in waivers:
            with _blaming(f"--waive {text}"):
                fields = dict(zip(Waiver._fields, text.split(":", 2), strict=False))
                self.waivers.append(_parse_waiver(fields))


def find_policy(old: Place, new: Place, file: Path | None = None) -> Policy:
    """Rules come from `old` if it is a revision, so that a change cannot loosen its own gate.

    Waivers come from `new`, because the change that needs one brings it.
    """
    if file is not None:
        policy = _read_policy(OnDisk(file))
        if policy is None:
            raise InputError(f"{file}: there is no [tool.shardplan] table")
        return policy
    current = _nearest_policy(new)
    if not isinstance(old, InRevision):
        return current
    base = _nearest_policy(old)
    base.waivers = current.waivers
    if (base.thresholds, base.severities) != (current.thresholds, current.severities):
        base.notes.append(
            f"The rules of {old.revision.name} apply. The change to them counts once it is merged."
        )
    return base


def _nearest_policy(place: Place) -> Policy:
    folders: Iterator[Place] = place.enclosing()
    for folder in dict.fromkeys(folders):
        file = folder / "pyproject.toml"
        if file.exists() and (policy := _read_policy(file)):
            return policy
    return Policy()


def _read_policy(place: Place) -> Policy | None:
    text = place.read("TOML", MAX_CONFIG_BYTES)
    if "shardplan" not in text:
        return None
    file = parse_toml(text, Path(str(place)))
    tools = file.data.get("tool")
    if not isinstance(tools, dict) or "shardplan" not in tools:
        return None
    policy = Policy(str(place))
    settings = _table(file, _TABLE, tools["shardplan"], ["rules", "waivers"])
    for name, setting in _table(file, (*_TABLE, "rules"), settings.get("rules", {})).items():
        _read_rule(policy, file, name, setting)
    waivers = settings.get("waivers", [])
    with _blaming_key(file, (*_TABLE, "waivers")):
        if not isinstance(waivers, list):
            raise ValueError("expected a list; start each waiver with [[tool.shardplan.waivers]]")
    for index, waiver in enumerate(waivers):
        fields = _table(file, (*_TABLE, "waivers", index), waiver, Waiver._fields)
        with _blaming_key(file, (*_TABLE, "waivers", index)):
            policy.waivers.append(_parse_waiver(fields))
    return policy


def _read_rule(policy: Policy, file: TomlFile, name: str, setting: object) -> None:
    key = (*_TABLE, "rules", name)
    if not isinstance(setting, dict):
        is_word = isinstance(setting, str) and setting.strip().isalpha()
        setting = {"severity" if is_word else "threshold": setting}
    fields = _table(file, key, setting, ["threshold", "severity"])
    with _blaming_key(file, key):
        rule = _parse_rule(name)
        if "threshold" in fields:
            policy.thresholds[rule] = _parse_threshold(rule, fields["threshold"])
        if "severity" in fields:
            policy.severities[rule] = _parse_severity(fields["severity"])


def _table(
    file: TomlFile, key: KeyPath, value: object, known: Collection[str] | None = None
) -> dict[str, Any]:
    with _blaming_key(file, key):
        if not isinstance(value, dict):
            raise ValueError(f"expected a table of keys, got {value!r}")
    if known:
        for name in value:
            with _blaming_key(file, (*key, name)):
                _one_of(name, known, "key")
    return value


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None


@contextlib.contextmanager
def _blaming_key(file: TomlFile, key: KeyPath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{file.path}: {format_key(key)}: {error}") from None


def _one_of(word: str, choices: Collection[str], what: str) -> str:
    if word not in choices:
        guess = nearest(word, choices)
        advice = f"did you mean {guess}?" if guess else f"use one of {', '.join(choices)}"
        raise ValueError(f"unknown {what} {word!r}; {advice}")
    return word


def _assignment(text: str, example: str) -> tuple[str, str]:
    rule, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"expected RULE=VALUE, such as {example}")
    return _parse_rule(rule), value


def _parse_rule(name: str) -> str:
    return _one_of(name.strip().lower().replace("_", "-"), RULES, "rule")


def _parse_severity(value: object) -> Severity:
    word = str(value).strip().lower()
    word = "warning" if word == "warn" else word
    return cast(Severity, _one_of(word, get_args(Severity), "severity"))


def _parse_threshold(rule: str, value: object) -> Threshold:
    if RULES[rule].threshold is None:
        raise ValueError(f"{rule} takes no threshold; set its severity to error, warning or off")
    text = str(value).strip()
    if share := _SHARE.fullmatch(text):
        return Threshold(float(share[1]) / 100)
    if text == "0":
        return Threshold(0)
    if RULES[rule].takes_bytes and text[-1:].isalpha():
        return Threshold(parse_bytes(text), is_share=False)
    sizes = ' or a size such as "2 GiB"' if RULES[rule].takes_bytes else ""
    raise ValueError(f'expected a share such as "5%"{sizes}, got {value!r}')


def _parse_waiver(fields: dict[str, Any]) -> Waiver:
    for name in Waiver._fields:
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise ValueError(f"a waiver gives a rule, a plan and a reason, and this has no {name}")
    return Waiver(_parse_rule(fields["rule"]), fields["plan"].strip(), fields["reason"].strip())
