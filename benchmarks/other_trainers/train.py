"""Trains a small Llama under a stock Trainer with each emitted folder's settings, and measures it.

It runs on every rank. `really_train.py` starts it.
"""

import gc
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from shardplan.jobs.meter import local, metering

STEPS = 3


class MeasuresLastStep(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == STEPS - 1:
            gc.collect()
            alive = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
            alive += [each.grad for each in alive if each.is_leaf and each.grad is not None]
            alive = [local(each) for each in alive if not each.is_meta]
            self.stack = ExitStack()
            self.meter = self.stack.enter_context(metering(alive))

    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEPS:
            self.stack.close()


class Trainer(hf.Trainer):
    def create_accelerator_and_postprocess(self):
        """Accelerate turns FSDP off without a GPU, and says nothing."""
        super().create_accelerator_and_postprocess()
        if self.args.fsdp:
            state = self.accelerator.state
            state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision.replace("no", "fp32"))

    def save_model(self, *args, **kwargs):
        """Nothing is kept."""


def is_sharded(trainer):
    weight = max(
        trainer.model.parameters(), key=lambda each: getattr(each, "ds_numel", each.numel())
    )
    if isinstance(weight, DTensor):
        return weight.to_local().numel() < weight.numel()
    if hasattr(weight, "ds_tensor"):
        return weight.ds_tensor.numel() < weight.ds_numel
    # ZeRO-1 and ZeRO-2 shard only the optimizer's copy.
    shards = trainer.model_wrapped.optimizer.single_partition_of_fp32_groups
    return sum(map(torch.numel, shards)) < 0.6 * sum(map(torch.numel, trainer.model.parameters()))


def train(folder):
    arguments = json.loads((folder / "training_arguments.json").read_text())
    config = json.loads((folder / "plan.json").read_text())["config"]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    args = hf.TrainingArguments(
        folder / "out", max_steps=STEPS, learning_rate=1e-3, **arguments, **quiet
    )
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**config["model"]["args"], use_cache=False))
    shape = STEPS * config["batch"]["global_size"], config["batch"]["seq_len"]
    rows = torch.randint(64, shape, generator=torch.Generator().manual_seed(1)).tolist()
    data, callback = [{"input_ids": row, "labels": row} for row in rows], MeasuresLastStep()
    trainer = Trainer(model, args, train_dataset=data, callbacks=[callback])
    trainer.train()
    result = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "peak": callback.meter.peak,
        "sharded": dist.is_initialized() and is_sharded(trainer),
    }
    (folder / f"result{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    if os.environ.get("DS_ACCELERATOR"):
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: (
            None
        )  # It takes minutes to compile.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    train(Path(sys.argv[1]))
