"""Estimated against measured peak memory under context and expert parallelism, on gloo ranks."""

import math
import sys

import torch
from harness import on_mesh, plan_for
from memory_accuracy import MODELS, measured_peak
from pool import on_ranks
from training import source_of

from shardplan.plan import Plan

_ARGS = {**MODELS["llama"][0], "num_hidden_layers": 3, "max_position_embeddings": 512}
_EXPERTS = {"qwen3-moe": {"num_experts": 8, "moe_intermediate_size": 192}}
_GATHER = {"cp_attention": "gather"}
CASES = [
    ("llama", {"cp": 2}, "none", "fp32"),
    ("llama", {"cp": 4, **_GATHER}, "none", "fp32"),
    ("llama", {"cp": 2, "dp_shard": 2, **_GATHER}, "full", "bf16-mixed"),
    ("llama", {"cp": 2, "tp": 2, "sequence_parallel": True}, "selective", "bf16-mixed"),
    ("llama-packed", {"cp": 2, "tp": 2, **_GATHER}, "none", "fp32"),
    ("mixtral", {"dp_shard": 2, "ep": 2}, "none", "fp32"),
    ("mixtral", {"dp_shard": 2, "tp": 2, "ep": 4, "sequence_parallel": True}, "none", "fp32"),
    ("qwen3-moe", {"dp_shard": 4, "ep": 4}, "none", "bf16-mixed"),
    ("qwen3-moe", {"dp_shard": 2, "cp": 2, "ep": 4}, "full", "fp32"),
]


def make_plan(name: str, recipe: dict, recompute: str, precision: str, **train: float) -> Plan:
    ranks = math.prod(recipe.get(degree, 1) for degree in ("dp_shard", "cp", "tp"))
    config = on_mesh(
        name,
        (ranks,),
        recipe=recipe,
        batch={"seq_len": 512, "micro_batches": 1},
        search={"recompute": recompute, "offload": False},
        train={"precision": precision, **train},
    )
    args = {**config.model.args, **_ARGS, **_EXPERTS.get(name, {})}
    model = config.model.model_copy(update={"args": args})
    return plan_for(config.model_copy(update={"model": model}))


@torch.no_grad()
def imbalance(plan: Plan) -> float:
    """The busiest rank's tokens over an even share: over all layers, or in the worst one if
    each is recomputed alone."""
    source, batch = source_of(plan), plan.config.batch
    model, ranks = source.build_random(0), plan.config.recipe.ep
    output = model(**source.make_batch(batch.global_size, batch.seq_len), output_router_logits=True)
    loads = []
    for logits in output.router_logits:
        picks = logits.topk(model.config.num_experts_per_tok).indices.flatten()
        counts = picks.bincount(minlength=logits.shape[1]).view(ranks, -1).sum(1)
        loads.append(counts * ranks / len(picks))
    by_layer = torch.stack(loads)
    return round(float((by_layer if plan.schedule.recompute else by_layer.mean(0)).max()), 2)


def main() -> int:
    print("| model | recipe | recompute | precision | imbalance | estimated ÷ measured |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for case in CASES:
        name, recipe, recompute, precision = case
        plan, stated = make_plan(*case), ""
        if "ep" in recipe:
            stated = imbalance(plan)
            plan = make_plan(*case, expert_imbalance=stated)
        measured = max(on_ranks(plan.config.cluster.devices, measured_peak, plan))
        ratios.append(plan.estimate.peak_memory_bytes / measured)
        degrees = ", ".join(f"{key} {n}" for key, n in recipe.items() if type(n) is int)
        degrees += ", gather" * ("cp_attention" in recipe)
        cells = name, degrees, recompute, precision, stated, f"{ratios[-1]:.3f}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return 0 if min(ratios) >= 0.95 and max(ratios) <= 1.05 else 1


if __name__ == "__main__":
    sys.exit(main())
