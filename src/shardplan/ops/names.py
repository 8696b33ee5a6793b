"""Finds the operator that a user means."""

from typing import Any

import torch

from shardplan.compat import torch_private
from shardplan.errors import InputError


def find_operator(op: Any) -> Any:
    """One overload, or all of an op's, from the op or a name such as `aten.mm` or `lib::op`."""
    name = op if isinstance(op, str) else torch_private.operator_name(op)
    parts = (name or "").replace("::", ".").split(".")
    found: Any = torch.ops
    for part in parts:
        found = getattr(found, part, None) if part else None
    if torch_private.operator_name(found) is None:
        raise InputError(
            f"{op!r} is not a torch operator. Give one as torch.ops.aten.mm.default or "
            "'aten.mm.default', after importing the module that defines it."
        )
    return found
