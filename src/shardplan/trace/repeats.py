"""Checks that a second call of `forward` does what the first did.

A graph is one call, run again at every step. Whatever a model carries from one call to the next
in Python would be frozen into it.
"""

import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from shardplan.compat import torch_private
from shardplan.compat.storage import as_bytes
from shardplan.ir.graph import Operand, map_arguments
from shardplan.trace.blame import is_users
from shardplan.trace.calls import SAME_IF_SAME_SHAPE, Call, Record, Verbatim
from shardplan.trace.python_state import Place, PythonState, outline
from shardplan.trace.recorder import Recorder
from shardplan.trace.traced import Traced, Untraceable

_ADVICE = "keep that state in a buffer, or pass it in as an input"


@dataclass(frozen=True)
class RecordedCall:
    """One call of `forward`, as values of the recorder."""

    inputs: dict[str, int]
    parameters: dict[str, int]
    buffers: dict[str, int]
    loss: int | None
    has_loss: bool
    output: Any
    outputs: list[int]
    updates: dict[str, int]

    @property
    def sources(self) -> list[int]:
        return [*self.inputs.values(), *self.parameters.values(), *self.buffers.values()]

    @property
    def results(self) -> list[int]:
        return [*([] if self.loss is None else [self.loss]), *self.outputs, *self.updates.values()]


def check_repeats(
    recorder: Recorder, state: PythonState, first: RecordedCall, call: Callable[[], RecordedCall]
) -> None:
    """Call the model again, from the state that `first` left, and refuse any difference."""
    refuse = partial(_refuse_at_change, recorder, state, call)
    changed = state.changed()
    for place in changed:
        if place.is_generator:
            reason = (
                f"it draws from {place.label}, and the draw would be frozen into every step; use "
                "torch's random ops, and choose with torch.where"
            )
            refuse(place, place.label, reason)
    recipes = _Recipes(recorder)
    expected = recipes.follow(first)
    outlines = {place: outline(place.read(), recipes.identify) for place in changed}
    is_repeated = recipes.follow(call()) == expected
    drifting = [
        (place, name)
        for place in dict.fromkeys([*changed, *state.changed()])
        for name in place.differences(
            outlines.get(place, outline(place.original, recipes.identify)),
            outline(place.read(), recipes.identify),
        )
    ]
    if is_repeated and drifting:
        place, name = drifting[0]
        refuse(
            place, name, f"it changes {name} on every call, and a plan runs no Python; {_ADVICE}"
        )
    if is_repeated:
        return
    settled = [(p, name) for p in changed for name in p.differences(p.original, p.read())]
    for place, name in (*drifting, *settled):
        refuse(
            place, name, f"it sets {name}, and its second call computes something else; {_ADVICE}"
        )
    raise Untraceable(
        "two calls on the same batch compute different things, so it depends on a clock, a "
        f"counter or a random number from outside torch; {_ADVICE}"
    )


class _Recipes:
    """Numbers values so that those computed alike, each from its own step's sources, are equal."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers: dict[Hashable, int] = {}
        self._texts: dict[Call, str] = {}
        self._earlier: list[Record] = []
        self._of_value: dict[int, int] = {}

    def follow(self, step: RecordedCall) -> object:
        """Take over the step's records, and return what it computed."""
        recorder = self._recorder
        recipes = self._of_value = {value: self._number(i) for i, value in enumerate(step.sources)}
        for value, tensor in recorder.constants.items():
            is_literal = value in recorder.literals and not tensor.is_meta
            recipes[value] = self._number(_bytes(tensor) if is_literal else ("constant", value))
        for call, inputs, outputs, _ in (*self._earlier, *recorder.records):
            operands = tuple(recipes.get(value) for value in inputs)
            if _changes_nothing(call):
                recipes[outputs[0]] = recipes.get(inputs[0], -1)
                continue
            for position, value in enumerate(outputs):
                recipes[value] = self._number((self._text(call), operands, position))
        # What a cache keeps for the next call is the same only if it was made of sizes alone.
        self._earlier = [record for record in recorder.records if not record.call.random]
        recorder.records = []
        return [recipes.get(value) for value in step.results], list(step.updates)

    def identify(self, tensor: torch.Tensor) -> object:
        if isinstance(tensor, Traced):
            return "traced", self._of_value.get(tensor.slot.value)
        return "real", id(tensor)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _text(self, call: Call) -> str:
        if call not in self._texts:
            self._texts[call] = f"{call.name}{map_arguments([*call.args.values()], _stable)}"
        return self._texts[call]


def _changes_nothing(call: Call) -> bool:
    """Once a guard has fixed a size, such calls are left out of the record."""
    if call.kind not in SAME_IF_SAME_SHAPE:
        return False
    before, after = (metas[0] for metas in (call.inputs, call.outputs))
    shapes = [[str(torch_private.size_key(n)) for n in meta.fake.shape] for meta in (before, after)]
    return shapes[0] == shapes[1] and before.differentiable == after.differentiable


def _stable(leaf: Any) -> str:
    if isinstance(leaf, torch_private.SYMBOLIC_TYPES):
        # Each call makes new symbols for the sizes that depend on its data.
        return re.sub(r"\bu\d+", "u", str(torch_private.size_key(leaf)))
    is_plain = isinstance(leaf, int | float | complex | str | torch.dtype | Operand | Verbatim)
    return repr(leaf) if is_plain else type(leaf).__name__


def _bytes(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, as_bytes(tensor.contiguous()).numpy().tobytes()


def _refuse_at_change(
    recorder: Recorder,
    state: PythonState,
    call: Callable[[], RecordedCall],
    place: Place,
    name: str,
    reason: str,
) -> NoReturn:
    """Call the model once more from its first state, line by line, to see where `name` changes."""
    state.restore()
    module, line, before, is_found = "", None, None, False

    def watch(frame: FrameType, event: str, _: object) -> Any:
        nonlocal module, line, before, is_found
        if is_found or not is_users(frame.f_code.co_filename):
            return None
        now = place.read()
        is_found = line is not None and name in place.differences(before, now)
        if not is_found and event == "line":
            module, line = recorder.modules[-1], (frame.f_code.co_filename, frame.f_lineno)
            before = now
        return watch

    outer = sys.gettrace()
    sys.settrace(watch)
    try:
        call()
    finally:
        sys.settrace(outer)
    recorder.modules.append(module if is_found else "")
    raise Untraceable(reason, line if is_found else None)
