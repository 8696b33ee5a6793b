"""Restates a simulated step as another trainer would run it, from that trainer's profile.

The ops, their activations and their collectives are the same as under our own runtime. What differs
is how weights, gradients and optimizer state are held, and which traffic is hidden.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardplan.config import Config
from shardplan.config.targets import FlatBuffers, Target
from shardplan.cost.buckets import bucket_costs
from shardplan.cost.device import Span
from shardplan.cost.memory import MemoryKind
from shardplan.cost.model import CostModel
from shardplan.cost.weights import OPTIMIZERS, WeightCost, optimizer_temporaries
from shardplan.ir.graph import Graph
from shardplan.ir.sizes import evaluate
from shardplan.program.lower import Program

_FP32 = 4
_LARGEST_BUCKET = 50_000_000
_BUCKETS_IN_A_MODEL = 8
_SUB_GROUP = 1_000_000_000
"""The elements that DeepSpeed's ZeRO-3 updates at a time, by default."""
_HOST_UPDATES_PER_S = 4e9
"""Parameters that all the cores of one node take through Adam. This is an assumption."""


def bucket_size(config: Config, graph: Graph) -> int:
    """In elements. DeepSpeed allocates all of it, so a small model is given a small one."""
    if config.recipe and config.recipe.bucket_size:
        return config.recipe.bucket_size
    kinds = [graph.types[value] for value in graph.parameters.values()]
    sizes = [
        math.prod(evaluate(n, {}) for n in kind.shape) for kind in kinds if kind.differentiable
    ]
    return min(math.ceil(sum(sizes) / _BUCKETS_IN_A_MODEL), _LARGEST_BUCKET)


class Restated(NamedTuple):
    extra_s: float
    host_bytes: int


def restate(
    program: Program,
    cost_model: CostModel,
    stage: int,
    weights: Mapping[str, WeightCost],
    spans: Sequence[Span],
) -> Restated:
    """Changes the spans' memory and times in place. The last span is the optimizer's."""
    target = cost_model.config.train.other_trainer
    assert target is not None
    run = _Run(program, cost_model, stage, weights, spans)
    if target.flat_buffers:
        restated = run.with_flat_buffers(target.flat_buffers)
    else:
        restated = run.under_fsdp2(target)
    for span in spans:
        span.peak = sum(span.memory.values())
    return restated


class _Run:
    def __init__(
        self,
        program: Program,
        cost_model: CostModel,
        stage: int,
        weights: Mapping[str, WeightCost],
        spans: Sequence[Span],
    ) -> None:
        self._program, self._cost_model, self._config = program, cost_model, cost_model.config
        self._weights, self._spans = weights.values(), spans
        self._buckets = {
            k: bucket_costs(program, program.segments[k], cost_model)
            for k in program.segments_on(stage)
        }
        buckets = [bucket for each in self._buckets.values() for bucket in each]
        self._gather_s = sum(transfer.seconds for each in buckets for transfer in each.gather)
        residencies = {each.bucket.residency for each in buckets if each.gather}
        self._zero_stage = max(map(_ZERO_STAGES.__getitem__, residencies), default=0)

    def under_fsdp2(self, target: Target) -> Restated:
        recipe, decisions = self._config.recipe, self._program.decisions
        whole_gradients = sum(weight.unreduced for weight in self._weights)
        defers = decisions.pipeline_stages > 1 or bool(recipe and recipe.defer_reduction)
        defers &= self._zero_stage > 0
        for span in self._spans:
            if self._zero_stage == 0 and target.copies_ddp_gradients:
                span.memory["gradients"] += whole_gradients
            elif defers and decisions.micro_batches > 1 and span.kind != "optimizer":
                span.memory["gradients"] = max(span.memory["gradients"], whole_gradients)
        if self._zero_stage != 2:
            return Restated(0, 0)
        # FSDP2 frees its gathered weights after each backward, so every micro-batch gathers them.
        first = self._spans[0]
        forward_s = sum(
            span.compute_s
            for span in self._spans
            if (span.kind, span.turn) == ("forward", first.turn)
        )
        hidden_s = forward_s if self._cost_model.backend.overlaps else 0
        exposed_s = max(self._gather_s - hidden_s, 0) * (decisions.micro_batches - 1)
        first.time_s += exposed_s
        first.network_s += exposed_s
        return Restated(exposed_s, 0)

    def with_flat_buffers(self, buffers: FlatBuffers) -> Restated:
        config, stage, decisions = self._config, self._zero_stage, self._program.decisions
        item = _FP32 if config.train.precision == "fp32" else 2
        trained = [weight for weight in self._weights if weight.gradient]
        own = sum(weight.gradient for weight in trained) // _FP32
        whole = sum(weight.unreduced for weight in trained) // _FP32
        every = sum(
            weight.elements * (1 if stage == 3 else weight.shards) for weight in self._weights
        )
        has_master = item != _FP32 or (stage > 0 and not buffers.fp32_gradients)
        states = OPTIMIZERS[config.train.optimizer].states + has_master
        is_offloaded = bool(decisions.offloaded_state)
        others = self._spans[-1].memory["parameters"] - sum(each.shard for each in self._weights)
        resident: dict[MemoryKind, int] = {
            "parameters": item * every + others,
            "optimizer": 0 if is_offloaded else _FP32 * states * own,
        }
        bucket = item * bucket_size(config, decisions.factored.graph)
        live = item * min(config.recipe.live_parameters if config.recipe else 0, whole)
        done = 0.0
        for span in self._spans:
            memory = span.memory
            memory |= resident
            if stage < 3 or span.kind == "optimizer":
                memory["gathered"] = 0
            else:
                memory["gathered"] = max(memory["gathered"], live)
            if span.kind == "backward":
                done += sum(each.unreduced for each in self._buckets[span.segment]) / _FP32 / whole
            if buffers.fp32_gradients:
                memory["gradients"] = _FP32 * whole
            elif stage == 3:
                memory["gradients"] = bucket + (0 if is_offloaded else item * own)
            else:
                kept = whole if stage < 2 else 0 if is_offloaded else own
                memory["gradients"] = int(item * kept * min(done, 1))
                if span.kind == "backward" and stage > 0:
                    memory["gradients"] += bucket
        step, extra_s = self._spans[-1], 0.0
        step.memory["temporary"] = 0
        if not is_offloaded and not buffers.fp32_gradients:
            at_once = min(own, _SUB_GROUP) if stage == 3 else own
            scratch = optimizer_temporaries(self._cost_model, [_FP32 * at_once])
            step.memory["temporary"] = _FP32 * at_once * has_master + scratch
        if is_offloaded:
            copies = decisions.micro_batches + 1 if stage > 1 else 2
            step.host_s = step.host_wait_s = copies * item * own / config.cluster.host_bandwidth
            step.compute_s = own * config.cluster.devices_per_node / _HOST_UPDATES_PER_S
            extra_s = step.host_s + step.compute_s - step.time_s
            step.time_s += extra_s
        if stage < 3 and not buffers.overlaps_gather and self._cost_model.backend.overlaps:
            self._spans[0].time_s += self._gather_s
            extra_s += self._gather_s
        return Restated(extra_s, _FP32 * (states + 1) * own if is_offloaded else 0)


_ZERO_STAGES = {"accumulated": 1, "held": 2, "per_use": 3}
