"""The `TrainingArguments` that the transformers and the DeepSpeed targets share."""

from shardplan.integrations.targets.job import Job
from shardplan.integrations.targets.reading import Imported, Table

FILE = "training_arguments.json"
USAGE = (
    "Usage: launch.sh train.py [its arguments]",
    'There: TrainingArguments(output_dir, **json.load(open(os.environ["TRAINING_ARGUMENTS"])))',
)
EXPORT = f'export TRAINING_ARGUMENTS="$here/{FILE}"'
_OPTIMIZERS = {
    "adamw-fused": "adamw_torch_fused",
    "adamw": "adamw_torch",
    "sgd": "sgd",
    "adagrad": "adagrad",
    "rmsprop": "rmsprop",
}


def arguments(job: Job) -> dict[str, object]:
    config = job.plan.config
    found: dict[str, object] = {
        "per_device_train_batch_size": job.micro_batch_size,
        "gradient_accumulation_steps": job.plan.micro_batches,
        "bf16": job.is_bf16,
        "optim": _OPTIMIZERS[config.train.optimizer],
        "activation_checkpointing": job.recompute == "full",
        "torch_compile": config.train.compile,
    }
    if config.cluster.is_cpu:
        found["use_cpu"] = True
    return found


def read_arguments(table: Table, found: Imported, recomputes: bool | None = None) -> None:
    """These fill in what the launcher's own file leaves open, such as DeepSpeed's `"auto"`."""
    size, steps = map(table.count, ("per_device_train_batch_size", "gradient_accumulation_steps"))
    found.micro_batch_size = found.micro_batch_size or size
    found.micro_batches = found.micro_batches or steps
    if found.micro_batch_size and not found.micro_batches and size:
        found.micro_batches = 1
    stated = table.switch("activation_checkpointing", "gradient_checkpointing")
    if recomputes or stated is not None:
        found.keys["search.recompute"] = "full" if recomputes or stated else "none"
    elif size:
        found.keys["search.recompute"] = "none"
    if optimizer := table.word("optim"):
        ours = next((name for name, theirs in _OPTIMIZERS.items() if theirs == optimizer), None)
        if ours is None:
            found.assumed.append(f"the optimizer {optimizer} is priced as fused AdamW")
        found.keys["train.optimizer"] = ours or "adamw-fused"
    if (compiles := table.switch("torch_compile")) is not None:
        found.keys["train.compile"] = compiles
    table.get("use_cpu", "deepspeed")
