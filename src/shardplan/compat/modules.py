"""The tables in which an `nn.Module` keeps its members."""

from typing import Any

from torch import nn

MEMBER_TABLES = "_modules", "_parameters", "_buffers"
"""The attributes that `nn.Module.__getattr__` looks through."""


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """A module's forward hooks and pre-hooks, each under the id of its handle."""
    return module._forward_hooks, module._forward_pre_hooks
