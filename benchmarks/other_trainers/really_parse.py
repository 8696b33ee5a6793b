"""Do torchtitan's parser and megatron-core's config class accept what `emit` writes?

python benchmarks/other_trainers/really_parse.py [DRAWS]
"""

import dataclasses
import logging
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
from test_targets import emitted, random_plans

from shardplan.integrations.targets import torchtitan
from shardplan.integrations.targets.shell import read_flags
from shardplan.search.driver import Driver

sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # It needs Triton.
logging.disable(logging.WARNING)
Driver.compare_with_recipes = lambda _: None


def check_torchtitan(plan, file):
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims

    config, recipe = (
        ConfigManager().parse_args(file.read_text().split()),
        plan.trainer.settings.recipe,
    )
    dims = ParallelDims.from_config(config.parallelism, plan.config.cluster.devices)
    assert all(getattr(dims, name) == degree for name, degree in plan.degrees)
    assert config.parallelism.enable_sequence_parallel == recipe.sequence_parallel
    assert config.training.global_batch_size == plan.config.batch.global_size
    policy = type(config.activation_checkpoint).__qualname__.lower()
    assert policy.startswith(plan.trainer.settings.recompute)


def check_flavors():
    """Each one in our table is what torchtitan builds."""
    from importlib import import_module

    for flavor in torchtitan.FLAVORS:
        if flavor.config:
            registry = import_module(f"torchtitan.models.{flavor.module}.config_registry")
            config = getattr(registry, flavor.config)()
        else:
            exec(torchtitan.own_config(flavor), scope := {})
            config = scope["planned"]()
        with torch.device("meta"):
            model = config.model_spec.model.build()
        assert sum(each.numel() for each in model.parameters()) == flavor.parameters, flavor


def check_megatron(plan, file):
    """Megatron names a flag after the field that it sets."""
    from megatron.core.transformer import TransformerConfig

    flags, fields = read_flags(file, file.read_text()), {}
    for field in dataclasses.fields(TransformerConfig):
        if (value := flags.get("--" + field.name.replace("_", "-"))) is not None:
            fields[field.name] = value if value is True else number_or_text(value)
    recipe = plan.trainer.settings.recipe
    config = TransformerConfig(**fields, pipeline_dtype=torch.bfloat16)
    assert (config.tensor_model_parallel_size, config.context_parallel_size) == (
        recipe.tp,
        recipe.cp,
    )
    assert (config.virtual_pipeline_model_parallel_size or 1) == recipe.virtual_stages


def number_or_text(value):
    return int(value) if value.isdecimal() else float(value) if value[0].isdecimal() else value


if __name__ == "__main__":
    draws = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as scratch:
        for name, check in (("torchtitan", check_torchtitan), ("megatron", check_megatron)):
            for plan in random_plans(name, draws):
                check(plan, emitted(plan, Path(scratch)))
            print(f"{name} accepts {draws} random recipes", flush=True)
    check_flavors()
    print(f"torchtitan builds all {len(torchtitan.FLAVORS)} models with our parameter counts")
