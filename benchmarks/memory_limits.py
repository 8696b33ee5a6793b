"""At five limits down to the least: does the run fit, and does the schedule change any bit?"""

import sys

from harness import least_memory, on_mesh, plan_for, with_limit
from memory_accuracy import measured_peak
from pool import on_ranks
from test_schedules import same_as_keeping_everything

LLAMA = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 6, "vocab_size": 2048}
MODELS = {
    "llama": ({**LLAMA, "attention_dropout": 0.1, "max_position_embeddings": 128}, 16, 128),
    "resnet": ({}, 256, None),
    "unet": ({"dropout": 0.1}, 256, None),
}
LIMITS = 5


def main(names):
    print("| model | limit, MiB | measured | recomputed | offloaded | nested runs | loss chunks |")
    print("|---|---|---|---|---|---|---|")
    all_fit = True
    for name in names or MODELS:
        args, rows, length = MODELS[name]
        config = on_mesh(name, (2,), rows, batch={"micro_batches": 1, "seq_len": length})
        model = config.model.model_copy(update={"args": {**config.model.args, **args}})
        config = config.model_copy(update={"model": model})
        least, most = least_memory(config), plan_for(config).estimate.peak_memory_bytes
        for step in range(LIMITS):
            limit = most - (most - least) * step // (LIMITS - 1)
            plan = plan_for(with_limit(config, limit))
            peak = max(on_ranks(2, measured_peak, plan))
            on_ranks(2, same_as_keeping_everything, [plan])
            all_fit &= peak <= limit
            counts = [
                len(getattr(plan.schedule, f)) for f in ("recompute", "offload", "checkpoints")
            ]
            figures = [
                name,
                f"{limit / 2**20:.2f}",
                f"{peak / 2**20:.2f}",
                *counts,
                plan.loss_chunks,
            ]
            print(f"| {' | '.join(map(str, figures))} |", flush=True)
    print("\nAll gradients were bit-identical to those with nothing recomputed or offloaded.")
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
