"""Writes the names of repeated blocks once.

A name is a module path, optionally followed by `:` and an op, as in `layers.3.mlp:mul#2`. Only a
part of the path that is wholly a number can be replaced, by `*` or by a range such as `{0..55}`.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from shardplan.errors import InputError

T = TypeVar("T")

MAX_EXPANDED_NAMES = 2_000_000

_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_PATH_PART = re.compile(rf"(?<![^.])({_NUMBER.pattern}|\*|\{{[0-9]+\.\.[0-9]+\}})(?![^.])")

_Template = tuple[str, ...]
"""The text around a name's slots."""
_Slots = tuple[str, ...]
"""A name's numbers, or the `*` and ranges that stand for them."""


def _split(name: str) -> tuple[_Template, _Slots]:
    path, colon, op = name.partition(":")
    pieces = _PATH_PART.split(path)
    pieces[-1] += colon + op
    return tuple(pieces[0::2]), tuple(pieces[1::2])


def _join(template: _Template, slots: Iterable[str]) -> str:
    return template[0] + "".join(map(str.__add__, slots, template[1:]))


def family(name: str) -> str:
    """`name` with every number of its path as `*`."""
    return "*".join(_split(name)[0])


def compress(values: Mapping[str, T | None]) -> dict[str, T]:
    """Merges names that differ only in their numbers and have equal values.

    Each name matches exactly one key of the result, except that a name whose value is None
    matches none.
    """
    families: dict[_Template, dict[_Slots, str]] = defaultdict(dict)
    for name in values:
        template, slots = _split(name)
        families[template][slots] = name

    key_of = {}
    for template, names in families.items():
        for group in _uniform_groups({slots: values[name] for slots, name in names.items()}):
            columns = zip(*group, strict=True)
            key = _join(template, ("*" if len(set(col)) > 1 else col[0] for col in columns))
            key_of.update({names[slots]: key for slots in group})
    return {key_of[name]: value for name, value in values.items() if value is not None}


def _uniform_groups(members: Mapping[_Slots, object]) -> list[list[_Slots]]:
    """Splits a family by one slot after another, until each group has one value."""
    first_slots, first_value = next(iter(members.items()))
    if all(value == first_value for value in members.values()):
        return [list(members)]
    splits = []
    for position in range(len(first_slots)):
        parts: dict[str, dict[_Slots, object]] = defaultdict(dict)
        for slots, value in members.items():
            parts[slots[position]][slots] = value
        if len(parts) > 1:
            splits.append(list(parts.values()))
    best = min(splits, key=lambda parts: sum(map(_keys_at_most, parts)))
    return [group for part in best for group in _uniform_groups(part)]


def _keys_at_most(members: Mapping[_Slots, object]) -> int:
    first, *others = members.values()
    return 1 if all(value == first for value in others) else len(members)


class Lookup(Generic[T]):
    """Finds a name's value among keys with `*`. Of keys that overlap, the narrowest wins."""

    def __init__(self, entries: Mapping[str, T]) -> None:
        self._entries = dict(entries)
        masks: dict[_Template, set[tuple[bool, ...]]] = defaultdict(set)
        for template, slots in map(_split, entries):
            masks[template].add(tuple(slot == "*" for slot in slots))
        self._masks = {
            template: sorted(found, key=lambda mask: (sum(mask), mask))
            for template, found in masks.items()
        }

    def get(self, name: str) -> T | None:
        template, slots = _split(name)
        for mask in self._masks.get(template, ()):
            masked = ("*" if wild else slot for slot, wild in zip(slots, mask, strict=True))
            if (key := _join(template, masked)) in self._entries:
                return self._entries[key]
        return None


def compress_ranges(names: Iterable[str]) -> list[str]:
    """Writes runs of consecutive numbers as `{first..last}`.

    Families come in the order of their first name, and each family's names in numeric order.
    """
    families: dict[_Template, set[tuple[range, ...]]] = defaultdict(set)
    for template, slots in map(_split, names):
        families[template].add(tuple(range(int(slot), int(slot) + 1) for slot in slots))

    compressed = []
    for template, members in families.items():
        boxes = list(members)
        for position in reversed(range(len(template) - 1)):
            boxes = list(_merge_runs(boxes, position))
        for box in sorted(boxes, key=lambda box: [span.start for span in box]):
            spans = (f"{{{s[0]}..{s[-1]}}}" if len(s) > 1 else str(s[0]) for s in box)
            compressed.append(_join(template, spans))
    return compressed


def _merge_runs(boxes: Sequence[tuple[range, ...]], position: int) -> Iterator[tuple[range, ...]]:
    """Joins boxes that are neighbours at `position` and equal everywhere else."""
    numbers = defaultdict(list)
    for box in boxes:
        numbers[box[:position], box[position + 1 :]].append(box[position].start)
    for (before, after), found in numbers.items():
        for _, run in itertools.groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0]):
            consecutive = [number for _, number in run]
            yield (*before, range(consecutive[0], consecutive[-1] + 1), *after)


def expand_ranges(entries: Iterable[str]) -> list[str]:
    """Every name that `entries` stand for: the inverse of `compress_ranges`."""
    return [
        _join(template, map(str, numbers))
        for template, spans in _parse_ranges(entries)
        for numbers in itertools.product(*spans)
    ]


def check_ranges(entries: Iterable[str]) -> None:
    """Raises what `expand_ranges` would, without the work of expanding."""
    _parse_ranges(entries)


def _parse_ranges(entries: Iterable[str]) -> list[tuple[_Template, list[range]]]:
    parsed, total = [], 0
    for entry in entries:
        template, slots = _split(entry)
        spans = [_parse_span(slot, entry) for slot in slots]
        total += math.prod(map(len, spans))
        if total > MAX_EXPANDED_NAMES:
            raise InputError(
                f"{entry}: the ranges stand for more than {MAX_EXPANDED_NAMES:,} names, which is "
                "the limit; check the numbers"
            )
        parsed.append((template, spans))
    return parsed


def _parse_span(slot: str, entry: str) -> range:
    if _NUMBER.fullmatch(slot):
        return range(int(slot), int(slot) + 1)
    bounds = _RANGE.fullmatch(slot)
    if bounds is None or int(bounds[1]) > int(bounds[2]):
        raise InputError(f"{entry}: {slot} is not a range; write {{first..last}}, such as {{0..3}}")
    return range(int(bounds[1]), int(bounds[2]) + 1)
