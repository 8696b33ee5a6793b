"""Our schedules against `torch.utils.checkpoint` on every block, at measured peaks, on one rank."""

import copy
import operator
import statistics
import sys
import time

import torch
from harness import on_mesh, plan_for, sharded, with_limit

from shardplan.jobs.meter import peak_bytes, training_state

MODEL = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
ROUNDS = 21


class Contender:
    def __init__(self, model, batch, backward):
        self.backward, self.times = backward, []
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        self.step()
        self.peak = peak_bytes(self.step, [*training_state(model, self.optimizer), *batch.values()])

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def over(self, other):
        """Round by round, so that a change in the machine's speed falls on both alike."""
        return statistics.median(map(operator.truediv, self.times, other.times))


def main():
    sections = {"batch": {"seq_len": 256, "micro_batches": 1}, "train": {"optimizer": "sgd"}}
    config = on_mesh("llama", (1,), 8, search={"offload": False}, **sections)
    model = config.model.model_copy(update={"args": {**config.model.args, **MODEL}})
    config = config.model_copy(update={"model": model})
    _, plain, source = sharded(plan_for(config))
    batch = source.make_batch(8, 256)
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})

    def eager(model):
        def backward():
            loss = model(**batch).loss  # The logits are freed before backward.
            loss.backward()

        return Contender(model, batch, backward)

    def ours(limit):
        model = sharded(plan_for(with_limit(config, limit)))[0]
        return Contender(model, batch, lambda: model.forward_backward(**batch))

    none, full = eager(plain), eager(checkpointed)
    equal, halfway = ours(full.peak), ours((full.peak + none.peak) // 2)
    rows = {
        "eager, no checkpointing": none,
        "`torch.utils.checkpoint` on every block": full,
        "ours, limited to that peak": equal,
        "ours, limited to halfway": halfway,
    }
    for number in range(ROUNDS):
        for each in list(rows.values())[:: (-1) ** number]:
            start = time.perf_counter()
            each.step()
            each.times.append(time.perf_counter() - start)
    print("| step | measured peak, MiB | time over no checkpointing |\n|---|---|---|")
    for name, each in rows.items():
        print(f"| {name} | {each.peak / 2**20:.0f} | {each.over(none):.2f}× |")
    won = (full.over(none) - halfway.over(none)) / (full.over(none) - 1)
    print(f"\nHalfway, {won:.0%} of the time that checkpointing adds is won back.")
    print(f"At equal memory, our step takes {equal.over(full):.2f} times as long.")
    return 0 if equal.peak <= full.peak and equal.over(full) <= 1 and won >= 0.6 else 1


if __name__ == "__main__":
    sys.exit(main())
