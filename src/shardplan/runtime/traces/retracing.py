"""Traces a sharded model again, on all ranks at once, when none of its traces serves a call."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from shardplan.checkpoint.materialize import Absent
from shardplan.errors import InputError, TraceError
from shardplan.ir.fingerprint import graph_digest
from shardplan.ir.sizes import STEP_BATCH, Sizes
from shardplan.plan import Plan
from shardplan.program.binding import training_graph
from shardplan.program.chunking import chunks_of
from shardplan.runtime.batches import Batch
from shardplan.runtime.distributed.agreement import gathered, together
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.distributed.readback import checksums
from shardplan.runtime.traces.changes import PlannedMembers
from shardplan.runtime.traces.rebinding import rebind
from shardplan.runtime.traces.variants import MOST_VARIANTS, Form, Variant, Variants, numbers_in
from shardplan.trace.assumptions import Assumptions, Variable
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.numbers import pinned, stands_for
from shardplan.trace.result import Trace
from shardplan.trace.tracer import LossFunction
from shardplan.trace.trees import map_tree

_ARGUMENTS = "forward's argument"
_MOST_NAMED = 3


def warn(message: str) -> None:
    """Of something that is the same on all ranks."""
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)


class Retracer:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        planned: Variant,
        loss: LossFunction | None,
        ranks: Ranks,
        absent: Absent,
        trace: Callable[..., Trace],
    ) -> None:
        """The model must be sharded, and in the state that `planned` was traced in."""
        self._model, self._plan, self._planned, self._loss = model, plan, planned, loss
        self._ranks, self._absent, self._trace = ranks, absent, trace
        self._held = dict(model.named_parameters())
        with absent.on_meta():
            self._members = PlannedMembers(model, planned.trace.graph)
        self._arguments = numbers_in(planned.trace.inputs.arguments)
        """The numbers among this call's arguments, which are watched as attributes are."""
        self._causes: Counter[str] = Counter()
        """How many traces each variable has caused."""
        self._needed_as_numbers: set[str] = set()
        """The variables that could not be made inputs of a graph."""
        planned.assumptions = self._assumptions_of(planned.trace)
        planned.trainable = self.trainable()

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._held.values()]

    def note_arguments(self, arguments: Mapping[str, Any]) -> None:
        self._arguments.clear()
        self._arguments.update(numbers_in(arguments))

    def retrace(
        self, known: Variants, batch: Batch, sizes: Sequence[Sizes], with_loss: bool
    ) -> Variant:
        """Every rank calls this, and all get the same variant or the same error."""
        form = Form.of(batch.arguments)
        changes = self._changes(known.with_names(form.names))
        causes = self._share_state(changes)
        descriptions = _some([change.describe_change() for change in changes])
        is_new = not known.slots_for(batch.usable, form, with_loss)
        with together(self._ranks):
            try:
                variant = self._traced_for(batch, sizes, with_loss, is_new)
            except TraceError as error:
                if not descriptions:
                    raise
                raise TraceError(f"Since the last trace, {descriptions}. {error}") from error
        self._confirm_alike(variant, descriptions)
        self._causes.update(causes)
        moving = {label for label, count in self._causes.items() if count > 1}
        general = self._with_inputs_for(variant, moving - self._needed_as_numbers, with_loss)
        if general and all(map(general.holds_for, sizes)):
            variant = general
        for label in self._needed_as_numbers.intersection(causes):
            if self._causes[label] == MOST_VARIANTS:
                warn(
                    f"{label} keeps changing, and the model is traced again each time, which is "
                    "slow. Keep it in a buffer, pass it in as a tensor, or change it less often."
                )
        return variant

    def _changes(self, candidates: list[Variant]) -> list[Variable]:
        """What sets the model apart from the trace that it is most like."""
        watched = [each.assumptions for each in candidates if each.assumptions]
        found = [(list(each.changes()), each.free.values()) for each in watched]
        changes, free = min(found, key=lambda pair: len(pair[0]), default=([], ()))
        return [*changes, *(number for number in free if number.read() != number.traced)]

    def _share_state(self, changes: list[Variable]) -> list[str]:
        """Learn what other pipeline stages have frozen. Returns what changed on every rank."""
        planned = zip(self._held.items(), self._planned.trainable, strict=True)
        flipped = [name for (name, p), trainable in planned if p.requires_grad != trainable]
        reports = gathered(self._ranks, (flipped, {change.label for change in changes}))
        anywhere = {name for names, _ in reports for name in names}
        graph = self._planned.trace.graph
        for name, parameter in self._members.parameters.items():
            if name not in self._held:
                was_trainable = graph.types[graph.parameters[name]].differentiable
                parameter.requires_grad_(was_trainable != (name in anywhere))
        return sorted(set.intersection(*(labels for _, labels in reports)))

    def _traced_for(
        self, batch: Batch, sizes: Sequence[Sizes], with_loss: bool, is_new: bool
    ) -> Variant:
        example = {name: int(size) for name, size in sizes[-1].items() if name != STEP_BATCH}
        planned = self._planned.trace.inputs.sizes
        longest = {name: planned.get(name, size) for name, size in example.items()}
        is_one_row = sum(batch.shares) == 1
        # Tracing at the planned sizes gives a graph that serves the most batches.
        for attempt in (longest, example) if is_new and longest != example else (example,):
            inputs, is_whole_step = (
                Inputs(batch.arguments, attempt),
                attempt is example and is_one_row,
            )
            traced = self._traced(inputs, with_loss, is_whole_step=is_whole_step)
            variant = self._variant(traced, Form.of(batch.arguments), with_loss)
            if all(map(variant.holds_for, sizes)):
                return variant
        return replace(variant, made_for=sizes)

    def _traced(self, inputs: Inputs, with_loss: bool, **options: Any) -> Trace:
        with self._absent.on_meta(), self._members.refusing_idle_hooks():
            self._members.refuse_new_parameters()
            traced = self._trace(inputs, loss=self._loss if with_loss else None, **options)
            return replace(traced, graph=self._members.under_planned_names(traced.graph))

    def _variant(self, traced: Trace, form: Form, with_loss: bool) -> Variant:
        graph = training_graph(self._plan, traced.graph, strict=False)
        decisions, has_own_loss = (
            rebind(self._plan, self._planned.decisions, graph, traced.inputs.batched),
            with_loss or not self._loss,
        )
        assumptions = self._assumptions_of(traced)
        return Variant(traced, decisions, form, has_own_loss, assumptions, self.trainable())

    def _assumptions_of(self, traced: Trace) -> Assumptions:
        roots = {_ARGUMENTS: self._arguments, "model.loss": self._loss}
        return Assumptions(self._model, roots, traced.reads, traced.constants)

    def _confirm_alike(self, variant: Variant, changes: str) -> None:
        graph, planned = variant.trace.graph, self._planned.trace.graph
        added = {n: self._model.get_buffer(n) for n in graph.buffers if n not in planned.buffers}
        values = checksums({**variant.constants, **added})
        facts = graph_digest(graph), graph.loss, graph.outputs, repr(graph.guards), values
        (expected, first), *others = gathered(self._ranks, (facts, changes or "no change"))
        for rank, (found, theirs) in enumerate(others, 1):
            if found != expected:
                raise InputError(
                    f"The ranks' models now compute different things. On rank 0, {first}; on rank "
                    f"{rank}, {theirs}. Change settings, frozen parameters and plain tensors alike "
                    "on all ranks."
                )

    def _with_inputs_for(self, plain: Variant, labels: set[str], with_loss: bool) -> Variant | None:
        """A variant that takes the numbers with these labels as inputs, if the code allows it."""
        assert plain.assumptions is not None
        if not labels:
            return None
        found = [v for v in plain.assumptions.numbers_among(labels) if math.isfinite(v.read())]
        free = {f"number{i}": variable for i, variable in enumerate(found)}
        general = self._traced_with(plain, free, with_loss) if free else None
        inputs = free.keys() - pinned(general.trace.graph, free) if general else set()
        fixed = labels - {free[symbol].label for symbol in inputs}
        outcome = general and graph_digest(general.trace.graph), fixed
        outcomes = gathered(self._ranks, outcome)
        self._needed_as_numbers.update(label for _, needed in outcomes for label in needed)
        return general if all(digest == outcome[0] for digest, _ in outcomes) else None

    def _traced_with(
        self, plain: Variant, free: dict[str, Variable], with_loss: bool
    ) -> Variant | None:
        by_label = {variable.label: variable for variable in free.values()}

        def as_variable(path: str, leaf: Any) -> Any:
            return by_label.get(f"{_ARGUMENTS}[{path!r}]", leaf)

        given = plain.trace.inputs
        arguments = map_tree(given.arguments, Placeholder | int | float, as_variable)
        try:
            traced = self._traced(Inputs(arguments, given.sizes), with_loss, numbers=free)
        except TraceError:
            return None  # Some code takes nothing but a real number.
        values = {symbol: variable.read() for symbol, variable in free.items()}
        if not stands_for(traced, plain.trace, given.sizes, values):
            return None
        general = self._variant(traced, plain.form, with_loss)
        assert general.assumptions is not None
        again = general.assumptions.numbers_among(by_label)
        chunks = {chunks_of(each.decisions.factored.graph) for each in (plain, general)}
        if [v.label for v in again] != [v.label for v in free.values()] or len(chunks) > 1:
            return None
        general.assumptions.release(dict(zip(free, again, strict=True)))
        return general


def _some(texts: list[str]) -> str:
    listed, more = ", ".join(texts[:_MOST_NAMED]), len(texts) - _MOST_NAMED
    return f"{listed}, and {more} more" if more > 0 else listed
