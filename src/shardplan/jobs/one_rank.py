"""`apply --one-rank`: really runs the fullest rank's steps on one device, at any cluster size."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import fake_process_group
from shardplan.config.units import format_bytes
from shardplan.cost.parts import without_network
from shardplan.cost.simulator import Simulation
from shardplan.hf.config import silenced
from shardplan.ir.sizes import BATCH
from shardplan.jobs.kernel_checks import check_kernels
from shardplan.jobs.lone_rank import LoneRank, fill_with_noise, fullest_rank, give_shards
from shardplan.jobs.machine import check_one_rank, this_machine
from shardplan.jobs.meter import peak_bytes, training_state
from shardplan.jobs.outcome import JobFailedError
from shardplan.jobs.profiling import profiled
from shardplan.jobs.step_log import PROFILED_STEP, StepLog
from shardplan.jobs.steps import PlannedOptimizer
from shardplan.models import ModelSource
from shardplan.plan import Plan
from shardplan.runtime.apply import trace_as_planned
from shardplan.runtime.batches import Batch
from shardplan.runtime.engine import Engine
from shardplan.runtime.execution.offload import HostMemory
from shardplan.runtime.optim.state_offload import offload_state_of
from shardplan.search.problem import Problem
from shardplan.search.repricing import up_to_date
from shardplan.trace.inputs import MEDIA
from shardplan.trace.result import Trace
from shardplan.trace.trees import tree_leaves

_WEIGHT_SCALE = 0.02


@dataclass(frozen=True)
class _Timing:
    step_s: float
    host_s: float
    """Until the host has launched the last kernel."""
    device_s: float
    """From the device's first kernel to its last."""


def one_rank(
    plan: Plan, path: Path, steps: int, progress: Callable[[str], None], log: Path | None = None
) -> dict[str, Any]:
    """Two steps warm up and measure memory, and then `steps` more are timed."""
    cluster = plan.config.cluster
    notes = check_one_rank(plan, path, this_machine())
    device = torch.device("cpu") if cluster.is_cpu else torch.device("cuda", 0)
    progress("Tracing")
    source = ModelSource(plan.config, plan.source.directory(path))
    model = source.build_meta()
    with silenced():
        traced = trace_as_planned(model, plan, source.loss)
    plan = up_to_date(plan, traced)
    rank = fullest_rank(plan)
    progress("Comparing kernels with their references")
    kernels = [] if cluster.is_cpu else check_kernels(traced, device)
    progress("Running steps")
    opened = closing(StepLog(log, path, is_alone=True)) if log else nullcontext()
    with opened as lines, fake_process_group(cluster.devices, rank):
        engine = Engine(model, plan, traced, source.loss, LoneRank(plan, device))
        try:
            measured = _measure(engine, _own_batch(engine, source), steps, lines)
        except torch.OutOfMemoryError as error:
            estimate = format_bytes(plan.estimate.peak_memory_bytes)
            message = f"Rank {rank} ran out of memory, at an estimated peak of {estimate}. {error}"
            raise JobFailedError(message, 1) from None
    simulated = _simulated_without_network(plan, traced).stages[engine.ranks.stage]
    if simulated.peak.peak != plan.estimate.peak_memory_bytes:
        notes.append("The plan's own estimate is not that of its decisions. Run `shardplan check`.")
    return {
        "rank": rank,
        "ranks": cluster.devices,
        "device": "cpu" if cluster.is_cpu else torch.cuda.get_device_name(device),
        "memory_limit_bytes": cluster.memory_limit,
        "measured": measured,
        "estimated": {"peak_memory_bytes": simulated.peak.peak, "step_time_s": simulated.busy_s},
        "kernels": kernels,
        "notes": notes,
    }


def _measure(engine: Engine, batch: Batch, steps: int, log: StepLog | None) -> dict[str, Any]:
    device = engine.ranks.device
    optimizer = _ready_to_train(engine)

    def step() -> None:
        engine.run_as_planned(batch)
        optimizer.step()

    step()  # It makes the optimizer's state, and compiles.
    peak = peak_bytes(step, [*training_state(engine.model, optimizer), *batch.tensors.values()])
    gc.collect()
    on_gpu = device.type == "cuda"
    if log:
        took: list[_Timing] = []
        parts = profiled(lambda: took.append(_timed(step, device)), on_gpu)
        log.write(PROFILED_STEP, math.nan, took[0].step_s, parts)
    timings = [_timed(step, device) for _ in range(steps)]
    if log:
        for number, timing in enumerate(timings, PROFILED_STEP + 1):
            log.write(number, math.nan, timing.step_s)
    return {
        "peak_memory_bytes": peak,
        "reserved_memory_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"] if on_gpu else None,
        "step_time_s": statistics.median(each.step_s for each in timings),
        "device_time_s": statistics.median(each.device_s for each in timings),
        "host_time_s": statistics.median(each.host_s for each in timings),
    }


def _ready_to_train(engine: Engine) -> PlannedOptimizer:
    def empty(shape: list[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=engine.ranks.device)

    def weight(shape: list[int], dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return empty(shape, dtype).normal_(0, _WEIGHT_SCALE)
        return fill_with_noise(empty(shape, dtype))

    torch.manual_seed(0)
    give_shards(engine, weight, lambda shape, dtype: fill_with_noise(empty(shape, dtype)))
    host = HostMemory(engine.link())
    for name, parameter in engine.model.named_parameters():
        if name in engine.planned.decisions.offloaded_state:
            offload_state_of(parameter, host)
    # The gradients are not the model's, so the weights are kept where they are.
    return PlannedOptimizer(engine, engine.parameters, lr=0.0)


def _own_batch(engine: Engine, source: ModelSource) -> Batch:
    """What the ranks would agree on for a full batch of the planned length."""
    inputs = engine.planned.trace.inputs
    given = source.make_batch(engine.cutter.step_rows, engine.plan.config.batch.seq_len)
    lengths = {name: size for name, size in inputs.sizes.items() if name != BATCH}
    if engine.rules.media:
        given = engine.rules.media.packed(given)
        lengths[MEDIA] = given[MEDIA]["bytes"].shape[1]
    shares = [engine.cutter.step_rows] * engine.cutter.replicas
    return Batch(inputs.arguments, tree_leaves(given, Tensor), lengths, lengths, shares, seed=0)


def _timed(step: Callable[[], None], device: torch.device) -> _Timing:
    if device.type != "cuda":
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        return _Timing(seconds, seconds, seconds)
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start = time.perf_counter()
    first.record()
    step()
    last.record()
    host_s = time.perf_counter() - start
    torch.cuda.synchronize()
    return _Timing(time.perf_counter() - start, host_s, first.elapsed_time(last) / 1000)


def _simulated_without_network(plan: Plan, traced: Trace) -> Simulation:
    config = plan.config.model_copy(update={"cluster": without_network(plan.config.cluster)})
    return Problem(config, traced).repriced(plan).simulation
