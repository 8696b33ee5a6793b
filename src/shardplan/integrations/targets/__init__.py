"""Writes and reads other trainers' settings. No trainer is imported for that.

Each target's module has `files(job)`, which is what `emit` writes, and one or more readers.
"""

from collections.abc import Callable
from pathlib import Path

from shardplan.config import Config
from shardplan.errors import InputError
from shardplan.integrations.targets import deepspeed, megatron, torchtitan, transformers
from shardplan.integrations.targets.job import Job
from shardplan.plan import Plan
from shardplan.plan.model import Architecture

_FILES: dict[str, Callable[[Job], dict[str, str]]] = {
    "transformers": transformers.files,
    "deepspeed": deepspeed.files,
    "torchtitan": torchtitan.files,
    "megatron": megatron.files,
}


def files_for(plan: Plan, folder: Path) -> dict[str, str]:
    """Each file's text by its name. `folder` is where they will be, as the user has named it."""
    if plan.trainer is None:
        raise InputError(
            "This plan is for shardplan's own runtime, which `shardplan apply` launches. To emit "
            f"settings, plan again with --target and one of {', '.join(_FILES)}."
        )
    return _FILES[plan.config.train.target](Job(plan, plan.trainer, folder))


def check_model(config: Config, architecture: Architecture | None) -> None:
    """For a target that has its own code for the model."""
    name = config.train.target
    if architecture is None:
        raise InputError(
            f"{name} runs only its own decoder language models, and this model is not a causal "
            "language model of transformers. Use --target transformers, deepspeed or shardplan."
        )
    if name == "torchtitan":
        torchtitan.flavor_of(architecture)
    else:
        megatron.model_flags(architecture)
