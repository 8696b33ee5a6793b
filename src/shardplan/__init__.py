"""Plans how to shard a PyTorch model over a cluster, then trains it that way."""

import importlib
from typing import TYPE_CHECKING, Any

from shardplan.compat import meta_models
from shardplan.errors import InputError, NoPlanFitsError, ShardplanError, StalePlanError, TraceError

if TYPE_CHECKING:
    from shardplan.ops import TensorSpec, check_rule, infer_sharding, register_rule
    from shardplan.runtime.apply import apply
    from shardplan.runtime.checkpoint import load, save
    from shardplan.runtime.checkpoint_folder import checkpoints
    from shardplan.runtime.export import export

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
    "register_rule",
    "save",
]

# Loaded on first use, so that `shardplan diff` never waits for torch.
_HOMES = {
    "apply": "shardplan.runtime.apply",
    "checkpoints": "shardplan.runtime.checkpoint_folder",
    "export": "shardplan.runtime.export",
    **dict.fromkeys(["load", "save"], "shardplan.runtime.checkpoint"),
    **dict.fromkeys(
        ["TensorSpec", "check_rule", "infer_sharding", "register_rule"], "shardplan.ops"
    ),
}

meta_models.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
