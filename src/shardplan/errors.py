"""The errors that users see. Each carries the exit status of the command that it ends."""

import re

_LOST_RANK = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")


class ShardplanError(Exception):
    """A fault in what shardplan was given, as opposed to a bug in shardplan."""

    exit_status = 2


class InputError(ShardplanError, ValueError):
    """A config, plan, batch or argument that cannot be used."""


class TraceError(InputError):
    """A model whose forward pass cannot be captured faithfully."""


class NoPlanFitsError(ShardplanError):
    """Every plan needs more memory than the limit allows."""

    exit_status = 3


class StalePlanError(ShardplanError):
    """The model is not the one that the plan was made for."""

    exit_status = 4


def is_lost_rank(error: BaseException | None) -> bool:
    """Whether it comes from a collective whose peer has gone. torch has no class for that."""
    while error:
        if isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
            return True
        error = error.__cause__
    return False
