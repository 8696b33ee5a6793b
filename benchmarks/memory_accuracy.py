"""Estimated against measured peak memory, over whole steps on real gloo ranks."""

import sys

import torch
from harness import least_memory, on_mesh, plan_for, sharded, with_limit
from pool import on_ranks

from shardplan.jobs.compare import rows_of
from shardplan.jobs.meter import peak_bytes, training_state
from shardplan.plan import Plan

_TEXT = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 2048}
_LONG = {"max_position_embeddings": 128}
_MLP = {**_TEXT, "intermediate_size": 704}
MODELS = {
    "llama": ({**_MLP, **_LONG}, 128),
    "gpt2": ({**_TEXT, "n_positions": 128, "resid_pdrop": 0.1}, 128),
    "qwen3": ({**_MLP, **_LONG, "head_dim": 64}, 128),
    "opt": ({**_TEXT, **_LONG, "ffn_dim": 1024, "word_embed_proj_dim": 256}, 128),
    "bert": ({**_MLP, **_LONG}, 128),
    "t5": ({"d_model": 256, "d_ff": 704, "d_kv": 64, "vocab_size": 2048}, 96),
    "vit": (
        {"hidden_size": 256, "intermediate_size": 704, "image_size": 40, "patch_size": 4},
        None,
    ),
    "unet": ({}, None),
}
PLANS = {
    "data": {"recipe": {"dp_replicate": 2}},
    "sharded": {"recipe": {"dp_shard": 2}, "batch": {"micro_batches": 2}},
    "tensor": {"recipe": {"tp": 2, "sequence_parallel": True}},
    "recomputing": {"recipe": {"dp_shard": 2}, "search": {"recompute": "full"}},
    "offloading": {"recipe": {"dp_shard": 2}, "search": {"recompute": "none"}},
    "random": {},
}
RUNS_PER_MODEL = 4


def make_plan(name: str, kind: str, precision: str) -> Plan:
    args, seq_len = MODELS[name]
    sections = {key: dict(value) for key, value in PLANS[kind].items()}
    whole = {"micro_batches": 1} if name == "unet" or "batch" not in sections else sections["batch"]
    sections["batch"] = {**whole, "seq_len": seq_len}
    rows = 256 if name == "unet" else 8
    config = on_mesh(name, (2,), rows, train={"precision": precision}, **sections)
    model = config.model.model_copy(update={"args": {**config.model.args, **args}})
    config = config.model_copy(update={"model": model})
    if kind == "offloading":
        config = with_limit(config, least_memory(config))
    return plan_for(config, 0 if kind == "random" else None)


def measured_peak(plan: Plan) -> int:
    model, _, source = sharded(plan)
    # The weights stay as they are, so that a router sends tokens alike in both steps.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    share = model.data_shard
    whole = source.make_batch(plan.config.batch.global_size, plan.config.batch.seq_len)
    rows = torch.arange(share.batch_size) + share.rank * share.batch_size

    def step() -> None:
        model.forward_backward(**rows_of(model, whole, rows))
        optimizer.step()
        optimizer.zero_grad()

    step()
    return peak_bytes(step, training_state(model, optimizer))


def main(names: list[str]) -> int:
    print("| model | plan | precision | estimated MiB | measured MiB | ratio |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for number, name in enumerate(MODELS):
        for run in range(RUNS_PER_MODEL if name in (names or MODELS) else 0):
            kind = list(PLANS)[(number * RUNS_PER_MODEL + run) % len(PLANS)]
            precision = ("fp32", "bf16-mixed")[(run // 2 + number // 3) % 2]
            plan = make_plan(name, kind, precision)
            estimated, measured = (
                plan.estimate.peak_memory_bytes,
                max(on_ranks(2, measured_peak, plan)),
            )
            ratios.append(estimated / measured)
            figures = f"{estimated / 2**20:.1f} | {measured / 2**20:.1f} | {ratios[-1]:.3f}"
            print(f"| {name} | {kind} | {precision} | {figures} |", flush=True)
    print(f"\n{len(ratios)} runs, with ratios from {min(ratios):.3f} to {max(ratios):.3f}.")
    return 0 if min(ratios) >= 0.98 and max(ratios) <= 1.05 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
