"""Plans how to shard a PyTorch model over a cluster, then trains it that way."""

import importlib
from typing import TYPE_CHECKING, Any

from shardplan.errors import InputError, NoPlanFitsError, ShardplanError, StalePlanError, TraceError
from shardplan.hf import meta_models

if TYPE_CHECKING:
    from shardplan.api.in_hand import make_plan
    from shardplan.checkpoint.export import export
    from shardplan.checkpoint.folder import checkpoints
    from shardplan.checkpoint.saving import load, save
    from shardplan.integrations.lightning import LightningStrategy as LightningStrategy
    from shardplan.integrations.trainer import trainer as trainer
    from shardplan.ops import TensorSpec, check_rule, infer_sharding, register_rule
    from shardplan.runtime.apply import apply

# `trainer` and `LightningStrategy` need optional extras, which `import *` must not ask for.
__all__ = [
    "InputError",
    "NoPlanFitsError",
    "ShardplanError",
    "StalePlanError",
    "TensorSpec",
    "TraceError",
    "apply",
    "check_rule",
    "checkpoints",
    "export",
    "infer_sharding",
    "load",
    "make_plan",
    "register_rule",
    "save",
]

# Loaded on first use, so that `shardplan diff` never waits for torch.
_HOMES = {
    "apply": "shardplan.runtime.apply",
    "make_plan": "shardplan.api.in_hand",
    "trainer": "shardplan.integrations.trainer",
    "LightningStrategy": "shardplan.integrations.lightning",
    "checkpoints": "shardplan.checkpoint.folder",
    "export": "shardplan.checkpoint.export",
    **dict.fromkeys(["load", "save"], "shardplan.checkpoint.saving"),
    **dict.fromkeys(
        ["TensorSpec", "check_rule", "infer_sharding", "register_rule"], "shardplan.ops"
    ),
}

meta_models.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
