"""Says beforehand when a call that the plan did not price may not fit its memory limit."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from shardplan.backend import Backend
from shardplan.compat.torch_private import shard_of
from shardplan.config.units import format_bytes
from shardplan.ir.graph import Graph
from shardplan.ir.sizes import Sizes, evaluate
from shardplan.plan import Plan
from shardplan.program.buckets import Bucket, buckets_of
from shardplan.program.lower import Program
from shardplan.runtime.execution.executable import Executable
from shardplan.runtime.execution.gradients import can_add_as_it_goes

_FP32_BYTES = 4


def _unreduced_bytes(buckets: Iterable[Bucket]) -> int:
    """At most."""
    members = (member for bucket in buckets if bucket.trainable for member in bucket.members)
    return _FP32_BYTES * sum(math.prod(member.shape) for member in members)


def _scattered_bytes(program: Program, stage: int, backend: Backend) -> int:
    segments = (program.segments[k] for k in program.segments_on(stage))
    buckets = (bucket for each in segments for bucket in buckets_of(program, each, backend))
    return _unreduced_bytes(bucket for bucket in buckets if bucket.reduces_every_time)


class MemoryWarnings:
    """Each is given once. The figures are upper bounds, built on the plan's estimate."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._peak = plan, plan.estimate.peak_memory_bytes
        self._said: set[str] = set()
        self._has_seen_gradients = False
        self._unreduced: WeakKeyDictionary[Program, int] = WeakKeyDictionary()

    def check_kept_gradients(
        self, executable: Executable, parameters: Mapping[str, Any], are_put_off: bool
    ) -> None:
        """The plan's step starts with no gradients. Those that `no_sync` keeps are the ones that
        it counts from its second micro-batch on."""
        if self._has_seen_gradients or (are_put_off and self._plan.micro_batches > 1):
            return
        if not are_put_off and all(p.grad is None for p in parameters.values()):
            return
        self._has_seen_gradients = True
        kept = sum(shard_of(p).nbytes for p in parameters.values() if p.requires_grad)
        packings = [p for each in executable.packings.values() for p in each if p.bucket.trainable]
        # Where gradients go straight into `.grad`, those that the plan counts are not made twice.
        # But it also counts the unreduced gradients of this segment and of the one before.
        is_direct = all(can_add_as_it_goes(packing.bucket) for packing in packings)
        by_segment = ([p.bucket for p in each] for each in executable.packings.values())
        in_flight = 2 * max(map(_unreduced_bytes, by_segment), default=0)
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

    def has_room_for_unreduced(self, executable: Executable) -> bool:
        """Whether gradients that the plan scatters at once could wait whole. All stages agree."""
        program, backend = executable.program, executable.ranks.backend
        if program not in self._unreduced:
            self._unreduced[program] = max(
                _scattered_bytes(program, stage, backend)
                for stage in range(executable.ranks.pipeline_degree)
            )
        extra, limit = self._unreduced[program], self._plan.config.cluster.memory_limit
        if extra and self._peak + extra > limit:
            self._say(
                f"Under no_sync, whole gradients would take {format_bytes(extra)} more than the "
                "plan has room for. They are still reduce-scattered after each backward pass."
            )
            return False
        return True

    def check_length(self, lengths: Sizes) -> None:
        if any(size > self._plan.graph.sizes.get(name, size) for name, size in lengths.items()):
            self._say(
                "generate has passed the plan's batch.seq_len, and may need more memory than the "
                "plan's estimate. To stay within it, generate fewer tokens."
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
