"""Step time and peak memory over PyTorch's own, on gloo: python benchmarks/step_speed.py

Arguments, if any, pick the rivals by name. Run it on an idle machine with two cores or more.
"""

import os
import statistics
import sys
import time

import torch.distributed as dist
from pool import on_ranks
from rivals import ddp, eager, fsdp2, llama_plan, race, tensor_parallel, trainers

from shardplan.plan import Plan

# Per rival: the same layout as a recipe, and the most time allowed at each width.
RIVALS = {
    "eager": (eager, {}, {256: 1.03, 1024: 1.03}),
    "DDP": (ddp, {"dp_replicate": 2}, {256: 1.05, 1024: 1.05}),
    "FSDP2": (fsdp2, {"dp_shard": 2}, {256: 1.0, 1024: 1.0}),
    "DTensor": (tensor_parallel, {"tp": 2}, {256: 0.9, 1024: 1.0}),
}
MOST_MEMORY = 1.05
MOST_FOR_CHECKS = 0.01
# Per width: layers, rows of 128 tokens, and pairs of steps.
SIZES = {256: (4, 8, 40), 1024: (4, 4, 10)}


def share_of_checks(plan: Plan, steps: int) -> float:
    """On every rank: the part of a step spent checking the model and the batch, in which the ranks
    also agree on what to run. The barrier keeps one rank's lateness out of it."""
    trainer, _ = trainers(plan, eager)
    engine, shares, spent = trainer.model._shardplan, [], []
    agree = engine.agree

    def timed(*args):
        start = time.perf_counter()
        batch = agree(*args)
        spent.append(time.perf_counter() - start)
        return batch

    engine.agree = timed
    for _ in range(steps):
        dist.barrier()
        start = time.perf_counter()
        trainer.step()
        shares.append(spent[-1] / (time.perf_counter() - start))
    return statistics.median(shares)


def main(names: list[str]) -> int:
    print(
        "| against | width | ours, ms | theirs, ms | time | target | CPU time | peak memory "
        "| checks |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    missed = False
    for name in names or RIVALS:
        rival, recipe, targets = RIVALS[name]
        ranks = max(recipe.values(), default=1)
        for width, target in targets.items():
            layers, rows, steps = SIZES[width]
            plan = llama_plan(
                width,
                layers,
                rows,
                128,
                batch={"micro_batches": 1},
                cluster={"device": "cpu", "devices_per_node": ranks},
                search={"recompute": "none", "offload": False},
                recipe=recipe,
            )
            steps = int(os.environ.get("STEPS", steps))
            found = on_ranks(ranks, race, plan, rival, steps)[0]
            checks = max(on_ranks(ranks, share_of_checks, plan, min(steps, 9)))
            missed |= checks > MOST_FOR_CHECKS
            missed |= found["time"] > target or found["memory"] > MOST_MEMORY
            print(
                f"| {name} | {width} | {found['our_s'] * 1e3:.0f} | {found['their_s'] * 1e3:.0f} "
                f"| {found['time']:.2f} | {target:.2f} | {found['cpu']:.2f} "
                f"| {found['memory']:.2f} | {checks:.2%} |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
