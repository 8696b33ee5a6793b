"""Refuses the `TrainingArguments` that contradict a plan, and overrides those that it replaces."""

from typing import Any

from torch import nn

from shardplan.errors import InputError
from shardplan.hf.adapters import base_of
from shardplan.integrations.plan_checks import Setting, check_global_batch, check_precision
from shardplan.plan import Plan
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.traces.retracing import warn

_PRECISIONS = {
    "fp32": ("bf16=False",),
    "bf16-mixed": ("bf16=True",),
    "bf16": ("bf16=True", "bf16=False"),
}
_RIVALS = ("fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size", "fp16_full_eval")
_MEMORY = "the plan decides what is recomputed and offloaded"
_KERNELS = "train.compile decides what is fused"
_REPLACED = {
    "activation_checkpointing": _MEMORY,
    "gradient_checkpointing": _MEMORY,
    "activation_offloading": _MEMORY,
    "torch_compile": _KERNELS,
    "use_liger_kernel": _KERNELS,
    "bf16_full_eval": "evaluation runs in the plan's precision",
}


def check_arguments(args: Any, plan: Plan, ranks: Ranks, rows_each: int) -> None:
    if plan.config.train.forward_only and args.do_train:
        raise InputError("The plan has train.forward_only = true. Remove the key to train.")
    rivals = [name for name in _RIVALS if getattr(args, name, None)]
    if args.accelerator_config.split_batches:
        rivals.append("split_batches")
    if rivals:
        raise InputError(
            f"{rivals[0]} cannot be used with a plan, which decides how the model and its batches "
            "are split. Remove it from the arguments."
        )
    if (args.world_size, args.device.type) != (ranks.world_size, ranks.device.type):
        raise InputError(
            f"The plan runs {ranks.world_size} ranks on {ranks.device.type}, and the Trainer sees "
            f"{args.world_size} on {args.device.type}. Set use_cpu={ranks.device.type == 'cpu'}."
        )
    check_precision(plan, "fp16=True" if args.fp16 else f"bf16={bool(args.bf16)}", _PRECISIONS)
    if not plan.config.train.forward_only:
        names = "per_device_train_batch_size", "gradient_accumulation_steps"
        size, steps = (Setting(name, getattr(args, name)) for name in names)
        check_global_batch(plan, size, steps, rows_each)


def override_arguments(args: Any) -> None:
    for reason in dict.fromkeys(_REPLACED.values()):
        names = [n for n in _REPLACED if _REPLACED[n] == reason and getattr(args, n, False)]
        if names:
            warn(f"{names[0]}=True is turned off, because {reason}.")
        for name in names:
            setattr(args, name, False)
    args.torch_compile_backend = None
    args.average_tokens_across_devices = True  # A sharded model's loss is that of all data ranks.
    args._n_gpu = min(args.n_gpu, 1)  # One rank that sees several GPUs must not use DataParallel.


def stop_checkpointing(model: nn.Module) -> None:
    base = base_of(model)[1]
    if getattr(base, "is_gradient_checkpointing", False):
        warn(f"The model's own gradient checkpointing is turned off, because {_MEMORY}.")
        base.gradient_checkpointing_disable()
    if getattr(base, "_require_grads_hook", None) or getattr(base, "_require_grads_hooks", None):
        base.disable_input_require_grads()  # Only reentrant checkpointing needs it.
