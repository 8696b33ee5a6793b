"""Says beforehand when a call that the plan did not price may not fit its memory limit."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from shardplan.compat.torch_private import shard_of
from shardplan.config.units import format_bytes
from shardplan.ir.graph import Graph
from shardplan.ir.sizes import Sizes, evaluate
from shardplan.plan import Plan
from shardplan.runtime.execution.executable import Executable
from shardplan.runtime.execution.gradients import can_add_as_it_goes
from shardplan.runtime.execution.parameters import Packing

_FP32_BYTES = 4


def _unreduced_bytes(packings: Sequence[Packing]) -> int:
    """At most, for one segment."""
    buckets = (packing.bucket for packing in packings if packing.bucket.trainable)
    return _FP32_BYTES * sum(math.prod(m.shape) for bucket in buckets for m in bucket.members)


class MemoryWarnings:
    """Each is given once. The figures are upper bounds, built on the plan's estimate."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._peak = plan, plan.estimate.peak_memory_bytes
        self._said: set[str] = set()
        self._has_seen_gradients = False

    def check_kept_gradients(self, executable: Executable, parameters: Mapping[str, Any]) -> None:
        """The plan's step starts with no gradients."""
        if self._has_seen_gradients or all(p.grad is None for p in parameters.values()):
            return
        self._has_seen_gradients = True
        kept = sum(shard_of(p).nbytes for p in parameters.values() if p.requires_grad)
        packings = [p for each in executable.packings.values() for p in each if p.bucket.trainable]
        # Where gradients go straight into `.grad`, those that the plan counts are not made twice.
        # But it also counts the unreduced gradients of this segment and of the one before.
        is_direct = all(can_add_as_it_goes(packing.bucket) for packing in packings)
        in_flight = 2 * max(map(_unreduced_bytes, executable.packings.values()), default=0)
        phases = [phase for phase in self._plan.estimate.timeline if phase.kind != "optimizer"]
        peaks = [self._peak if is_direct and self._plan.pipeline is None else self._peak + kept]
        for memory in (peak for phase in phases for peak in (phase.first_peak, phase.last_peak)):
            counted = min(max(memory.gradients - in_flight, 0), kept)
            peaks.append(sum(memory.model_dump().values()) + kept - counted)
        self._warn(
            max(peaks),
            "A backward pass that adds to earlier gradients",
            "Call zero_grad() with set_to_none=True, and plan with a larger batch.global_size "
            "instead of accumulating.",
        )

    def check_unfrozen(self, parameters: Mapping[str, Any], planned: Graph) -> None:
        unfrozen = sum(
            shard_of(parameter).nbytes
            for name, parameter in parameters.items()
            if parameter.requires_grad
            and not planned.types[planned.parameters[name]].differentiable
        )
        if unfrozen:
            # What is saved for their backward cannot be bounded from here.
            self._say(
                "Parameters that the plan has as frozen are now trained. Their gradients, "
                "optimizer state and activations are not in its estimate, and may exceed its "
                "memory limit. Plan with them trainable, and freeze them after apply."
            )

    def check_outputs(self, graph: Graph, own_sizes: Sizes, is_chunked: bool) -> None:
        """A step keeps no outputs. In `own_sizes`, `batch` is this rank's rows."""
        sizes, extra = graph.with_bounds(own_sizes), 0
        for kind in (graph.types[value] for value in set(graph.outputs) - {graph.loss}):
            count = math.prod(evaluate(size, sizes) for size in kind.shape)
            extra += count * kind.item_size
            if self._plan.loss_chunks > 1 and not is_chunked:
                extra += 2 * count * _FP32_BYTES  # The loss's own copies of the logits.
        self._warn(
            self._peak + extra,
            "Calling the model, which keeps whole outputs such as logits,",
            "Pass fewer rows at a time, or train with forward_backward.",
        )

    def check_uncut(self, micro_batches: int) -> None:
        state = self._plan.estimate.memory
        resident = state.parameters + state.optimizer
        self._warn(
            resident + micro_batches * (self._peak - resident),
            "This evaluation, whose samples interact so that it cannot be cut into micro-batches,",
            "Pass at most data_shard.micro_batch_size rows at a time.",
        )

    def _warn(self, needed: int, what: str, advice: str) -> None:
        limit = self._plan.config.cluster.memory_limit
        if needed > max(limit, self._peak) and what not in self._said:
            self._said.add(what)
            self._say(
                f"{what} may need up to {format_bytes(needed)}, which is over the plan's memory "
                f"limit of {format_bytes(limit)}. {advice}"
            )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)
