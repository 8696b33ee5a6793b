"""The built-in training loop of `shardplan apply`. Rank 0 prints each step."""

import os
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardplan.errors import InputError
from shardplan.hf.config import silenced
from shardplan.hf.quantization_config import unreadable
from shardplan.jobs.data import synthetic_batches, text_batches
from shardplan.jobs.machine import LARGEST_WHOLE_MODEL, weight_bytes
from shardplan.jobs.profiling import profiled
from shardplan.jobs.step_log import PROFILED_STEP, StepLog
from shardplan.jobs.steps import Trainer, measured_costs
from shardplan.models import ModelSource
from shardplan.plan import read_plan
from shardplan.runtime.apply import ranks_for, shard, trace_as_planned
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.search.repricing import up_to_date


def run(
    path: str, steps: int, data: str | None, learning_rate: float, seed: int, log: str | None
) -> dict[str, Any] | None:
    plan = read_plan(path)
    ranks = ranks_for(plan)
    source = ModelSource(plan.config, plan.source.directory(path))
    speaks = dist.get_rank() == 0
    with _one_download_per_node(ranks):
        weights = source.pretrained_weights()
        # The plan has no say in this, so that a seed gives the same weights under every plan.
        in_shards = weight_bytes(plan) > LARGEST_WHOLE_MODEL
        if weights and source.quantization:
            if reason := unreadable(source.quantization):
                raise InputError(f"{weights} is {reason}")
            in_shards = True  # from_pretrained would keep the weights quantised on a GPU.
        if in_shards:
            model = source.build_meta()
        else:
            model = source.build_pretrained(seed) if weights else source.build_random(seed)
        batches = (
            text_batches(source, model, data, seed) if data else synthetic_batches(source, seed)
        )
    with silenced():
        traced = trace_as_planned(model, plan, source.loss)
    plan = up_to_date(plan, traced)
    torch.manual_seed(seed)
    sharded = shard(model, plan, traced, source.loss, weights=weights if in_shards else None)
    trainer = Trainer(sharded, learning_rate)
    times, peak = [], 0
    with ExitStack() as stack:
        lines = stack.enter_context(closing(StepLog(log, path, False))) if log and speaks else None
        if speaks:
            origin = f"the weights of {weights}" if weights else f"random weights (seed {seed})"
            print(f"Training from {origin} on {data or 'synthetic batches'}.")
            if not traced.has_loss:
                print("The model returns no loss, so the mean square of its outputs stands in.")
        for step in range(1, steps + 1):
            batch, parts = batches(step - 1), None
            # The optimizer's state exists from the second step on.
            if step == min(2, steps):
                peak = trainer.metered_step(batch)
            elif log and step == PROFILED_STEP < steps:
                parts = profiled(partial(trainer.step, batch), ranks.backend.is_cuda, speaks)
            else:
                trainer.step(batch)
            if parts is None:
                times.append(trainer.seconds)
            if speaks:
                progress = f"step {step:>{len(str(steps))}}/{steps}"
                print(f"{progress}  loss {trainer.loss:.4f}  {trainer.seconds:.3f} s", flush=True)
            if lines:
                lines.write(step, trainer.loss, trainer.seconds, parts)
            if parts is not None:
                dist.barrier(ranks.host_group)  # Reading the profile must not count as a step.
    costs = measured_costs(plan, ranks, statistics.median(times[2:] or times[:1]), peak)
    dist.barrier()
    dist.destroy_process_group()
    return costs if speaks else None


@contextmanager
def _one_download_per_node(ranks: Ranks) -> Iterator[None]:
    """A node's first rank goes first, and the others find what it fetched in the cache."""
    goes_first = os.environ.get("LOCAL_RANK", "0") == "0"
    if not goes_first:
        dist.barrier(ranks.host_group)
    yield
    if goes_first:
        dist.barrier(ranks.host_group)
