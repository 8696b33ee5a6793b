"""DeepSpeed's ZeRO, under the Trainer."""

from shardplan.integrations.targets import trainer_arguments
from shardplan.integrations.targets.job import Job, json_text
from shardplan.integrations.targets.reading import Imported, Table
from shardplan.integrations.targets.transformers import read_launcher

_FILE = "ds_config.json"
_ZERO = "zero_optimization."
_DEFAULT_BUCKET, _DEFAULT_LIVE = 500_000_000, 1_000_000_000
_OTHER_DEGREES = (
    "tensor_parallel.autotp_size",
    "tensor_parallel.tp_size",
    "sequence_parallel_size",
    "expert_parallel.autoep_size",
    "pipeline.stages",
    f"{_ZERO}mics_shard_size",
)


def files(job: Job) -> dict[str, str]:
    recipe = job.recipe
    stage = recipe.zero_stage if recipe.dp_shard > 1 else 0
    zero: dict[str, object] = {"stage": stage, "reduce_bucket_size": recipe.bucket_size}
    if stage in (1, 2):
        zero |= {"overlap_comm": True, "allgather_bucket_size": recipe.bucket_size}
    if stage == 3:
        zero |= {
            "overlap_comm": True,
            "stage3_prefetch_bucket_size": recipe.bucket_size,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_live_parameters": recipe.live_parameters,
            "stage3_max_reuse_distance": recipe.live_parameters,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    settings: dict[str, object] = {
        "train_batch_size": job.plan.config.batch.global_size,
        "train_micro_batch_size_per_gpu": job.micro_batch_size,
        "gradient_accumulation_steps": job.plan.micro_batches,
        "gradient_clipping": "auto",
        "bf16": {"enabled": job.is_bf16},
        "zero_optimization": zero,
    }
    if recipe.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        # DeepSpeed insists on its own AdamW for a step on the host.
        from_script = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        settings["optimizer"] = {"type": "AdamW", "params": from_script}
    arguments = trainer_arguments.arguments(job) | {"deepspeed": (job.folder / _FILE).as_posix()}
    launch = job.torchrun('"$@"')
    return {
        "launch.sh": job.script(trainer_arguments.USAGE, trainer_arguments.EXPORT, launch),
        _FILE: json_text(settings),
        trainer_arguments.FILE: json_text(arguments),
    }


def read(settings: Table, launcher: Table, arguments: Table, found: Imported) -> None:
    """An Accelerate file may hold DeepSpeed's main settings, in place of a file of its own."""
    found.keys["train.target"] = "deepspeed"
    launcher.get("distributed_type")
    for key in _OTHER_DEGREES:
        if settings.get(key) != "best" and (settings.count(key) or 1) > 1:
            raise settings.error(key, "the deepspeed target has plain ZeRO only")

    def device_of(what: str) -> str:
        own = settings.word(f"{_ZERO}offload_{what}.device")
        return (own or launcher.word(f"deepspeed_config.offload_{what}_device")).replace("none", "")

    if device_of("param") or device_of("optimizer") == "nvme":
        problem = "only the optimizer's offload to host memory is modelled"
        raise (settings if settings.has_table(_ZERO[:-1]) else launcher).error("offload", problem)
    settings.get(f"{_ZERO}offload_optimizer.pin_memory", "gradient_clipping")
    stage = settings.count(f"{_ZERO}stage") or launcher.count("deepspeed_config.zero_stage") or 0
    if settings.has(f"{_ZERO}stage") and settings.get(f"{_ZERO}stage") is None and not stage:
        raise settings.error(f"{_ZERO}stage", "nothing here says what it will be; write 0 to 3")
    if stage > 3:
        raise settings.error(f"{_ZERO}stage", f"expected 0 to 3, got {stage}")
    found.set_recipe(
        **{"dp_shard" if stage else "dp_replicate": found.devices},
        zero_stage=stage or None,
        offload_optimizer=bool(
            stage and (device_of("optimizer") or settings.switch(f"{_ZERO}cpu_offload"))
        ),
        bucket_size=_bucket(settings, found),
        live_parameters=_live_parameters(settings) if stage == 3 else None,
    )
    bf16 = settings.switch("bf16.enabled", "bfloat16.enabled")
    if bf16 is False and settings.has("fp16.enabled") and settings.get("fp16.enabled") is None:
        bf16 = None  # The script may still ask for fp16.
    if settings.switch("fp16.enabled"):
        found.set_precision(None, fp16=True)
    else:
        read_launcher(launcher, arguments, found, bf16)
    found.global_size = settings.count("train_batch_size")
    found.micro_batch_size = settings.count("train_micro_batch_size_per_gpu")
    steps = launcher.count("deepspeed_config.gradient_accumulation_steps")
    found.micro_batches = settings.count("gradient_accumulation_steps") or steps
    trainer_arguments.read_arguments(arguments, found)


def _bucket(settings: Table, found: Imported) -> int | None:
    key = f"{_ZERO}reduce_bucket_size"
    size = settings.count(key)
    if size is None and settings.has(key):
        found.assumed.append('a bucket size of "auto" is priced as the one that `emit` writes')
        return None
    return size or _DEFAULT_BUCKET


def _live_parameters(settings: Table) -> int:
    """Its prefetching runs ahead until this limit, whatever the reuse distance."""
    keys = f"{_ZERO}stage3_max_live_parameters", f"{_ZERO}max_live_parameters"
    return _DEFAULT_LIVE if settings.get(*keys) is None else settings.count(*keys) or 1
