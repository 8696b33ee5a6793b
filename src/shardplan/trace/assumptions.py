"""The Python values that a trace rests on, checked at each call as `torch.compile`'s guards are."""

import operator
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat
from types import CellType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardplan.compat.modules import MEMBER_TABLES
from shardplan.trace.python_state import cell_content
from shardplan.trace.reads import (
    CONTAINERS,
    EVERY_ATTRIBUTE,
    MISSING,
    MOST_ITEMS,
    VALUES,
    Reads,
    Walker,
    attributes_of,
    item_of,
)


@dataclass(eq=False, slots=True)
class Variable:
    """Something that code can read: an attribute, an item, a global or a closure's cell."""

    label: str
    read: Callable[[], Any]
    traced: Any
    """Its value at the time of the trace."""
    write: Callable[[Any], object] | None = None
    entry: tuple[dict[Any, Any], Any] | None = None
    """Its dict and its key, if it lies in one. Those are read in bulk."""

    @property
    def holds_number(self) -> bool:
        value = self.read()
        return type(value) is type(self.traced) and is_number(value) and self.write is not None

    def describe_change(self) -> str:
        before, now = _brief(self.traced), _brief(self.read())
        return f"{self.label} changed" + ("" if before == now else f" from {before} to {now}")


class Assumptions:
    """What one trace read from one model."""

    def __init__(
        self,
        model: nn.Module,
        roots: Mapping[str, object],
        reads: Reads | None,
        constants: Mapping[str, Tensor],
    ) -> None:
        """`roots` are what the trace was given beside the model. Without `reads`, every attribute
        of every module counts as read."""
        self._model, self._roots, self._reads = model, roots, reads
        self.constants = dict(constants)
        """The trace's constants, with any that the script has since replaced by a like tensor."""
        self.free: dict[str, Variable] = {}
        """By symbol, the numbers that the graph takes as inputs."""
        self._adopt(self._survey())

    def numbers_among(self, labels: Collection[str]) -> list[Variable]:
        return [v for v in self._found.variables if v.label in labels and v.holds_number]

    def release(self, free: Mapping[str, Variable]) -> None:
        """From now on these may be any number of their type."""
        self.free = dict(free)
        self._adopt(self._found)

    def hold(self) -> bool:
        if not all(variable.holds_number for variable in self.free.values()):
            return False
        if self._is_untouched():
            return True
        is_replaced = False
        for variable in self.changes():
            if not _may_stand_for(variable.read(), variable.traced):
                return False
            is_replaced = True
        return not is_replaced or self._follow_replacements()

    def changes(self) -> Iterator[Variable]:
        for variable in compress(self._fixed, map(operator.is_not, self._now(), self._values)):
            if not _is_equal(variable.read(), variable.traced):
                yield variable
        yield from (each for each in self._found.summaries if each.read() != each.traced)

    def _is_untouched(self) -> bool:
        """Nearly always each variable still is the very same object, which is seen without running
        a line of Python for it."""
        return (
            all(map(operator.is_, self._now(), self._values))
            and not any(map(len, self._found.empty))
            and list(map(operator.call, self._summarisers)) == self._summaries
        )

    def _now(self) -> Iterator[Any]:
        entries = map(dict.get, self._dicts, self._keys, repeat(MISSING))
        return chain(entries, map(operator.call, self._readers))

    def _survey(self) -> "_Survey":
        survey = _Survey(self._reads)
        survey.visit_model(self._model, "model")
        for label, root in self._roots.items():
            survey.visit(root, label)
        survey.add("torch's default dtype", torch.get_default_dtype)
        if self._reads and self._reads.asks_for_grad_mode:
            survey.add("torch.is_grad_enabled()", torch.is_grad_enabled)
        return survey

    def _adopt(self, found: "_Survey") -> None:
        self._found, self._buffers = found, set(map(id, self._model.buffers()))
        free = set(self.free.values())
        entries = [v for v in found.variables if v.entry and v not in free]
        others = [v for v in found.variables if not v.entry and v not in free]
        self._fixed = [*entries, *others]
        self._values = [variable.traced for variable in self._fixed]
        self._dicts = [variable.entry[0] for variable in entries if variable.entry]
        self._keys = [variable.entry[1] for variable in entries if variable.entry]
        self._readers = [variable.read for variable in others]
        filled = [summary for summary in found.summaries if summary.traced]
        self._summarisers = [summary.read for summary in filled]
        self._summaries = [summary.traced for summary in filled]

    def _follow_replacements(self) -> bool:
        """Watch the new containers and tensors instead, if they are like those that they replace.

        An adapter that is switched off and on again leaves new lists with the old content.
        """
        old, new, free = self._found, self._survey(), set(self.free.values())
        if [v.label for v in old.variables] != [v.label for v in new.variables]:
            return False
        if [s.traced for s in old.summaries] != [s.traced for s in new.summaries]:
            return False
        successors = dict(zip(old.variables, new.variables, strict=True))
        rebindable = self._buffers | set(map(id, self.constants.values()))
        tensors: dict[int, Tensor] = {}
        for variable, successor in successors.items():
            before, now = variable.traced, successor.traced
            if isinstance(before, Tensor) and id(before) in rebindable:
                # A tensor that was in two places must still be one tensor.
                is_like = now is before or _may_stand_for(now, before)
                is_like = is_like and tensors.setdefault(id(before), now) is now
            elif variable in free:
                is_like = type(now) is type(before)
            else:
                is_container = isinstance(before, CONTAINERS) and _may_stand_for(now, before)
                is_like = is_container or _is_equal(now, before)
            if not is_like:
                return False
        self.constants = {name: tensors.get(id(t), t) for name, t in self.constants.items()}
        self.free = {symbol: successors[variable] for symbol, variable in self.free.items()}
        self._adopt(new)
        return True


class _Survey(Walker):
    """Finds the variables behind the attributes that were read, and notes their values."""

    def __init__(self, reads: Reads | None) -> None:
        super().__init__()
        self._reads = reads
        self.variables: list[Variable] = []
        self.summaries: list[Variable] = []
        """Each container's keys or length, and each array's bytes, compared by value."""
        self.empty: list[Any] = []
        """The containers among them that are empty, as most tables of hooks are."""
        self._class_attributes: set[tuple[type, str]] = set()

    def add(
        self, label: str, read: Callable[[], Any], write: Any = None, entry: Any = None
    ) -> None:
        value = read()
        self.variables.append(Variable(label, read, value, write, entry))
        if isinstance(value, np.ndarray) and value.size <= MOST_ITEMS:
            self._summarise(label, value.tobytes)

    def on_entry(self, label: str, holder: Any, key: Any) -> None:
        if isinstance(holder, dict):
            write = partial(dict.__setitem__, holder, key)
            self.add(label, partial(dict.get, holder, key, MISSING), write, (holder, key))
        elif isinstance(holder, list):
            self.add(label, partial(item_of, holder, key), partial(holder.__setitem__, key))
        else:
            self.add(label, partial(item_of, holder, key))

    def on_container(self, label: str, container: Any) -> None:
        summary: Any = len
        if len(container) <= MOST_ITEMS and isinstance(container, dict | set | frozenset):
            summary = list if isinstance(container, dict) else set
        self._summarise(label, partial(summary, container))
        if not len(container):
            self.empty.append(container)

    def on_cell(self, label: str, cell: CellType) -> None:
        self.add(label, partial(cell_content, cell), partial(setattr, cell, "cell_contents"))

    def on_object(self, label: str, thing: Any) -> None:
        attributes, cls = attributes_of(thing), type(thing)
        names = self._reads.names_for(cls) if self._reads else {"forward", *attributes}
        if EVERY_ATTRIBUTE in names:
            self.on_container(f"the set of {label}'s attributes", attributes)
            names = names - {EVERY_ATTRIBUTE} | attributes.keys()
        self.add(f"the class of {label}", partial(type, thing))
        if isinstance(thing, nn.Module):
            # Members count whether or not they are read: each parameter must be a planned one.
            names = names - set(MEMBER_TABLES)
            for table in MEMBER_TABLES:
                self.on_entry(f"{label}'s members", attributes, table)
                self.on_container(f"{label}'s members", attributes[table])
                for name in attributes[table]:
                    self.on_entry(f"{label}.{name}", attributes[table], name)
        for name in sorted(names):
            if isinstance(getattr(cls, name, None), MemberDescriptorType):
                self.add(f"{label}.{name}", partial(getattr, thing, name, MISSING))
                self.visit(getattr(thing, name, None), f"{label}.{name}")
                continue
            self.follow(f"{label}.{name}", attributes, name)
            if name not in attributes:
                self._on_class_attribute(cls, name)

    def _on_class_attribute(self, cls: type, name: str) -> None:
        """Every definition counts, since `super()` reaches those of the bases unrecorded."""
        for base in cls.__mro__[:-1]:
            is_relevant = name in vars(base) or base is cls
            if is_relevant and (base, name) not in self._class_attributes:
                self._class_attributes.add((base, name))
                label = f"{base.__name__}.{name}"
                self.add(label, partial(vars(base).get, name), partial(setattr, base, name))
                self.visit(vars(base).get(name), label)

    def _summarise(self, label: str, read: Callable[[], Any]) -> None:
        self.summaries.append(Variable(label, read, read()))


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_equal(a: Any, b: Any) -> bool:
    by_value = (*VALUES, torch.dtype, torch.device, MethodType)
    return a is b or (type(a) is type(b) and isinstance(a, by_value) and bool(a == b))


def _may_stand_for(now: Any, before: Any) -> bool:
    if type(now) is not type(before):
        return False
    if type(before) is Tensor:
        return (now.shape, now.dtype, now.requires_grad) == (before.shape, before.dtype, False)
    return isinstance(before, CONTAINERS) and len(now) == len(before) <= MOST_ITEMS


def _brief(value: object) -> str:
    """Printing a sharded tensor, or a module that holds one, could need the other ranks."""
    is_plain = value is MISSING or isinstance(value, VALUES)
    return reprlib.repr(value) if is_plain else f"a {type(value).__name__}"
