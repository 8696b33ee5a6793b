"""The errors that users see. Each carries the exit status of the command that it ends."""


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
