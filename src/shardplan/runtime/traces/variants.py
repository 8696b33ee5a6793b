"""The traces that a sharded model has, and which of them serve a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardplan.ir.sizes import BATCH, STEP_BATCH, Sizes, evaluate
from shardplan.program.decisions import Decisions
from shardplan.runtime.batches import Usable
from shardplan.runtime.distributed.readback import checksums
from shardplan.runtime.execution.executable import Executable
from shardplan.trace.assumptions import Assumptions
from shardplan.trace.inputs import Placeholder
from shardplan.trace.result import Trace
from shardplan.trace.trees import map_tree, tree_leaves

MOST_VARIANTS = 32
"""Beyond this, the one that has gone unused for longest is dropped."""


@dataclass(frozen=True)
class Form:
    """A call's arguments, but for their sizes and numbers."""

    names: frozenset[str]
    text: str

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "Form":
        def without_number(_: str, leaf: Any) -> Any:
            return leaf if isinstance(leaf, Placeholder) else type(leaf)

        masked = map_tree(arguments, Placeholder | int | float, without_number)
        return Form(frozenset(arguments), repr(masked))


def numbers_in(arguments: Mapping[str, Any]) -> dict[str, float]:
    found = tree_leaves(arguments, Placeholder | int | float)
    return {path: leaf for path, leaf in found.items() if not isinstance(leaf, Placeholder)}


@dataclass(eq=False)
class Variant:
    """The model traced in one state, for one form of call."""

    trace: Trace
    decisions: Decisions
    form: Form
    has_own_loss: bool = True
    """False if it was traced for a call of the model, without the config's `model.loss`."""
    assumptions: Assumptions | None = None
    trainable: Sequence[bool] = ()
    """`requires_grad` of each parameter on this rank."""
    made_for: object = None
    """The sizes that it was traced for. If it fails them, no other trace would do better."""
    executables: dict[bool, Executable] = field(default_factory=dict, init=False)
    relatives: "dict[str, Variant | None]" = field(default_factory=dict, init=False)
    """The same trace, bound to give outputs and not a loss."""

    @property
    def numbers(self) -> dict[str, float]:
        """The present value of each Python number that the graph takes as an input."""
        free = self.assumptions.free if self.assumptions else {}
        return {symbol: variable.read() for symbol, variable in free.items()}

    @property
    def constants(self) -> Mapping[str, Tensor]:
        return (self.assumptions or self.trace).constants

    @property
    def is_separable(self) -> bool:
        return self.decisions.factored.batching.cross_sample_op is None

    @property
    def has_fixed_rows(self) -> bool:
        graph, batched = self.trace.graph, self.decisions.factored.batched
        return any(isinstance(graph.types[graph.inputs[name]].shape[0], int) for name in batched)

    def holds_for(self, sizes: Sizes) -> bool:
        at = {**sizes, **self.numbers}
        of_step = {**at, BATCH: at[STEP_BATCH]}
        is_squeezed_alike = all(evaluate(guard, of_step) for guard in self.trace.step_guards)
        return is_squeezed_alike and self.trace.graph.holds_for(at)


class Variants:
    """Every rank keeps the same variants in the same slots, since all choose and trace together."""

    def __init__(self, planned: Variant) -> None:
        self._slots: dict[int, Variant] = {0: planned}
        """From the least to the most recently used. The planned one is never dropped."""

    def usable(self, names: frozenset[str], trainable: Sequence[bool]) -> Usable:
        """Those whose assumptions hold on this rank, for a call with these arguments."""
        slots, settings = 0, []
        for slot, variant in self._slots.items():
            if variant.form.names != names or variant.trainable != trainable:
                continue
            if variant.assumptions and variant.assumptions.hold():
                slots |= 1 << slot
                settings.append((variant.numbers, _replaced_constants(variant)))
        return Usable(slots, settings)

    def find(
        self, usable: int, form: Form, sizes: Sequence[Sizes], with_loss: bool
    ) -> Variant | None:
        """`usable` has a bit for each slot whose variant is usable on all ranks."""
        for slot in sorted(self.slots_for(usable, form, with_loss)):
            variant = self._slots[slot]
            if variant.made_for == sizes or all(map(variant.holds_for, sizes)):
                self._slots[slot] = self._slots.pop(slot)
                return variant
        return None

    def slots_for(self, usable: int, form: Form, with_loss: bool) -> list[int]:
        return [
            slot
            for slot, variant in self._slots.items()
            if usable >> slot & 1 and variant.form == form
            if variant.has_own_loss or not with_loss
        ]

    def with_names(self, names: frozenset[str]) -> list[Variant]:
        """The most recently used comes first."""
        return [each for each in reversed(self._slots.values()) if each.form.names == names]

    def add(self, variant: Variant) -> None:
        slot = len(self._slots)
        if slot == MOST_VARIANTS:
            slot = next(slot for slot in self._slots if slot)
            del self._slots[slot]
        self._slots[slot] = variant


def _replaced_constants(variant: Variant) -> dict[str, int]:
    """Checksums of the constants that the script has replaced, where that needs no device."""
    traced, now = variant.trace.constants, variant.constants
    replaced = {name: t for name, t in now.items() if t is not traced[name] and t.is_cpu}
    return checksums(replaced) if replaced else {}
