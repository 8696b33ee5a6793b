"""Runs one rank's lowered step on fake tensors and a fake process group, at any cluster size."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import (
    NEEDS_VALUES,
    FakeTensorMode,
    FreeingFakeMode,
    fake_process_group,
    without_dispatch_modes,
)
from shardplan.errors import InputError
from shardplan.hf.config import silenced
from shardplan.ir.sizes import BATCH
from shardplan.jobs.lone_rank import LoneRank, fullest_rank, give_shards
from shardplan.jobs.meter import local, peak_bytes, training_state
from shardplan.jobs.steps import PlannedOptimizer
from shardplan.models import ModelSource
from shardplan.plan import Plan
from shardplan.runtime.apply import trace_as_planned
from shardplan.runtime.batches import Batch
from shardplan.runtime.engine import Engine
from shardplan.runtime.execution.offload import HostMemory, Wait
from shardplan.runtime.optim.state_offload import offload_state_of
from shardplan.search.repricing import up_to_date
from shardplan.sharding.kernels.as_declared import DeclaredKernels
from shardplan.sharding.layout import Axes

Tally = Counter[tuple[str, Axes]]


def dry_run(plan: Plan, path: Path, progress: Callable[[str], None]) -> dict[str, Any]:
    source, cluster = ModelSource(plan.config, plan.source.directory(path)), plan.config.cluster
    progress("Tracing")
    model = source.build_meta()
    with silenced():
        traced = trace_as_planned(model, plan, source.loss)
    progress("Running one step")
    plan = up_to_date(plan, traced)
    rank = fullest_rank(plan)
    with fake_process_group(cluster.devices, rank):
        ranks = LoneRank(plan, torch.device("cpu"))
        engine = Engine(model, plan, traced, source.loss, ranks)
        mode = FreeingFakeMode(allow_non_fake_inputs=True)
        try:
            peak = _metered_step(engine, mode)
            calls, sizes = ranks.calls, ranks.bytes
            label_calls, label_bytes = _label_collectives(engine, mode)
        except NEEDS_VALUES as error:
            raise InputError(
                f"The step needs the values of tensors ({error}), which a dry run does not have. "
                "Use `shardplan verify` on a smaller plan."
            ) from None
    collectives = _beside_the_plan(plan, calls - label_calls, sizes - label_bytes)
    pairs = [each[key] for each in collectives for key in ("count", "bytes")]
    return {
        "rank": rank,
        "ranks": cluster.devices,
        "peak_memory_bytes": {"measured": peak, "estimated": plan.estimate.peak_memory_bytes},
        "collectives_match": all(pair["measured"] == pair["estimated"] for pair in pairs),
        "collectives": collectives,
        "label_counts": [
            {"kind": kind, "axes": [*axes], "count": count, "bytes": label_bytes[kind, axes]}
            for (kind, axes), count in label_calls.items()
        ],
    }


def _label_collectives(engine: Engine, mode: FakeTensorMode) -> tuple[Tally, Tally]:
    """The calls and bytes that count a step's labels. They are no part of the program."""
    ranks = engine.ranks
    ranks.calls, ranks.bytes = Counter(), Counter()
    with mode:
        engine.cutter.step_counts(engine.planned, _fake_batch(engine))
    return ranks.calls, ranks.bytes


def _metered_step(engine: Engine, mode: FakeTensorMode) -> int:
    engine.link = lambda: _FakeLink(mode)
    with mode:
        give_shards(engine, _empty, _empty)
        batch = _fake_batch(engine)
        trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        weights = list(trained.values())
        # On plain shards, the optimizer is spared DTensor's own trial runs on whole fake tensors.
        # Muon needs the mesh, to gather each update.
        is_muon = engine.plan.config.train.optimizer == "muon"
        shards = weights if is_muon else [local(weight).requires_grad_() for weight in weights]
        optimizer = PlannedOptimizer(engine, dict(zip(trained, shards, strict=True)), lr=1e-4)
        host = HostMemory(engine.link())
        for name, shard in zip(trained, shards, strict=True):
            shard.grad = torch.empty_like(shard)
            if name in engine.planned.decisions.offloaded_state:
                offload_state_of(shard, host)
        optimizer.step()

        def step() -> None:
            with DeclaredKernels(engine.ranks.backend):
                engine.run_as_planned(batch)
            for shard, weight in zip(shards, weights, strict=True):
                if shard is not weight and weight.grad is not None:
                    shard.grad = local(weight.grad)
            optimizer.step()

        return peak_bytes(step, [*training_state(engine.model, optimizer), *batch.tensors.values()])


def _empty(shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def _fake_batch(engine: Engine) -> Batch:
    """What the ranks would agree on for a full batch of the planned length."""
    inputs = engine.planned.trace.inputs
    lengths = {name: size for name, size in inputs.sizes.items() if name != BATCH}
    sizes: dict[Any, int] = {**lengths, BATCH: engine.cutter.step_rows}
    tensors = {
        name: torch.empty([sizes.get(dim) or int(dim) for dim in each.shape], dtype=each.dtype)
        for name, each in inputs.tensors.items()
    }
    shares = [engine.cutter.step_rows] * engine.cutter.replicas
    return Batch(inputs.arguments, tensors, lengths, lengths, shares, seed=0)


class _FakeLink:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode

    def allocate(self, size: int) -> Tensor:
        # The meter must not take the host's memory for the device's.
        with without_dispatch_modes():
            return self._mode.from_tensor(torch.empty(size, dtype=torch.uint8, device="meta"))

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        return lambda: None


def _beside_the_plan(plan: Plan, calls: Tally, sizes: Tally) -> list[dict[str, Any]]:
    planned = {(each.kind, tuple(each.axes)): each for each in plan.estimate.collectives}
    rows = []
    for key in sorted({*calls, *planned}):
        each = planned.get(key)  # type: ignore[arg-type]
        rows.append(
            {
                "kind": key[0],
                "axes": list(key[1]),
                "count": {"measured": calls[key], "estimated": each.count if each else 0},
                "bytes": {"measured": sizes[key], "estimated": each.bytes if each else 0},
            }
        )
    return rows
