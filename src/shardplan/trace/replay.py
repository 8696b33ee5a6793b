"""Checks that a second call of `forward` does what the first did.

A graph is one call, run again at every step. Whatever a model carries from one call to the next
in Python would be frozen into it.
"""

import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from shardplan import torch_private
from shardplan.graph.ir import Operand, map_arguments
from shardplan.trace.blame import is_users
from shardplan.trace.calls import Call, Verbatim
from shardplan.trace.python_state import Place, PythonState, outline
from shardplan.trace.recorder import Recorder
from shardplan.trace.traced import Untraceable

_ADVICE = "keep that state in a buffer, or pass it in as an input"


@dataclass(frozen=True)
class Step:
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
    recorder: Recorder, state: PythonState, first: Step, call: Callable[[], Step]
) -> None:
    """Call the model again, from the state that `first` left, and refuse any difference."""
    changed = state.changed()
    for place in changed:
        if place.is_generator:
            _refuse_at_change(
                recorder,
                state,
                call,
                place,
                "it draws from {}, and the draw would be frozen into every step; use torch's "
                "random ops, and choose with torch.where",
            )
    outlines = {place: outline(place.read()) for place in changed}
    recipes = _Recipes(recorder)
    expected = recipes.of(first)
    second = call()
    for place in state.changed():
        earlier = outlines.get(place, outline(place.original))
        if name := place.change_since(earlier):
            reason = f"it changes {name} on every call, and a plan runs no Python; {_ADVICE}"
            _refuse_at_change(recorder, state, call, place, reason, name)
    if recipes.of(second) == expected and first.updates.keys() == second.updates.keys():
        return
    if changed:
        reason = f"it sets {{}}, and its second call computes something else; {_ADVICE}"
        _refuse_at_change(recorder, state, call, changed[0], reason)
    raise Untraceable(
        f"two calls on the same batch compute different things, so it depends on a clock, a "
        f"counter or a random number from outside torch; {_ADVICE}"
    )


class _Recipes:
    """Numbers values so that those computed alike, from the same step's sources, are equal."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers: dict[Hashable, int] = {}
        self._texts: dict[Call, str] = {}
        self._records: list[Any] = []

    def of(self, step: Step) -> list[int]:
        recorder = self._recorder
        # What a cache kept from an earlier call is the same only if it was made of sizes alone.
        earlier = len(self._records)
        self._records += recorder.records
        recorder.records = []
        recipes = {value: self._number(i) for i, value in enumerate(step.sources)}
        for value, tensor in recorder.constants.items():
            is_literal = value in recorder.literals and not tensor.is_meta
            recipes[value] = self._number(_bytes(tensor) if is_literal else ("constant", value))
        for index, (call, inputs, outputs, _) in enumerate(self._records):
            if index >= earlier or not call.random:
                operands = tuple(recipes.get(value) for value in inputs)
                for position, value in enumerate(outputs):
                    recipes[value] = self._number((self._text(call), operands, position))
        return [recipes.get(value, -1) for value in step.results]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _text(self, call: Call) -> str:
        if call not in self._texts:
            self._texts[call] = f"{call.name}{map_arguments([*call.args.values()], _stable)}"
        return self._texts[call]


def _stable(leaf: Any) -> str:
    if isinstance(leaf, torch_private.SYMBOLIC_TYPES):
        # Each call makes new symbols for the sizes that depend on its data.
        return re.sub(r"\bu\d+", "u", str(torch_private.size_key(leaf)))
    is_plain = isinstance(leaf, int | float | complex | str | torch.dtype | Operand | Verbatim)
    return repr(leaf) if is_plain else type(leaf).__name__


def _bytes(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def _refuse_at_change(
    recorder: Recorder,
    state: PythonState,
    call: Callable[[], Step],
    place: Place,
    reason: str,
    name: str | None = None,
) -> None:
    """Call the model once more from its first state, line by line, to find where `place` changes."""
    state.restore()
    original = outline(place.original)
    last: list[Any] = []
    found: list[Any] = []

    def watch(frame: FrameType, event: str, _: object) -> Any:
        if found or not is_users(frame.f_code.co_filename):
            return None
        if last and (changed := place.change_since(original, name)):
            found.extend([changed, *last])
        elif event == "line":
            last[:] = recorder.modules[-1], (frame.f_code.co_filename, frame.f_lineno)
        return watch

    outer = sys.gettrace()
    sys.settrace(watch)
    try:
        call()
    finally:
        sys.settrace(outer)
    changed, module, line = found or (name or place.label, "", None)
    recorder.modules.append(module)
    raise Untraceable(reason.replace("{}", changed), line)
