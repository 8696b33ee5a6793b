"""Ways for the ranks to agree, so that a fault on one of them ends all of them alike."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError, ShardplanError, StalePlanError
from shardplan.runtime.ranks import Ranks, all_gather_single
from shardplan.torch_private import all_gather_within

HEADER_LENGTH = 16
WAIT_VARIABLE = "SHARDPLAN_SAVE_WAIT"
_DEFAULT_WAIT_S = 60
_ACTIVITIES = ("the model", "shardplan.save", "shardplan.load")
_EVERY_RANK = "Every rank holds a part of the model, so make the call on all ranks, outside `if`."


def gathered(ranks: Ranks, own: Any) -> list[Any]:
    """Each rank's object."""
    everyones = [own] * ranks.world_size
    if ranks.world_size > 1 and dist.get_backend() != "fake":
        dist.all_gather_object(everyones, own, group=ranks.host_group)
    return everyones


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """If the body, which must hold no collective, raises on any rank, raise on all."""
    failure: Exception | None = None
    report = None
    try:
        yield
    except Exception as error:
        failure, is_ours = error, isinstance(error, ShardplanError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        report = isinstance(error, StalePlanError), message
    reports = gathered(ranks, report)
    if failure and (reports.count(report) == len(reports)):
        raise failure
    for rank, found in enumerate(reports):
        if found:
            kind = StalePlanError if found[0] else InputError
            raise kind(f"Rank {rank}: {found[1]}") from failure


def first_disagreement(ranks: Ranks, own: Mapping[str, object]) -> str | None:
    """How some rank's facts differ from rank 0's, if any do."""
    first, *others = gathered(ranks, own)
    for rank, facts in enumerate(others, 1):
        for name in {**first, **facts}:
            if first.get(name) != facts.get(name):
                return f"{name} is {first.get(name)} on rank 0 and {facts.get(name)} on rank {rank}"
    return None


def exchange(
    ranks: Ranks, header: list[int], activity: str = "the model", wait: timedelta | None = None
) -> Tensor:
    """Each rank's header, padded to one length.

    Every collective call of the library starts here, so ranks that make different calls find out.
    """
    padding = [0] * (HEADER_LENGTH - len(header))
    own = torch.tensor([_ACTIVITIES.index(activity), *header, *padding], device="cpu")
    table = own.repeat(ranks.world_size, 1)
    if ranks.world_size > 1 and wait:
        all_gather_within(ranks.host_group or dist.group.WORLD, list(table), own, wait)
    elif ranks.world_size > 1:
        all_gather_single(table.view(-1), own, group=ranks.host_group)
    calls = [_ACTIVITIES[index] for index in table[:, 0].tolist()]
    if other := next((rank for rank, call in enumerate(calls) if call != calls[0]), None):
        raise InputError(
            f"Rank 0 called {calls[0]} while rank {other} called {calls[other]}. {_EVERY_RANK}"
        )
    return table[:, 1:]


def meet(ranks: Ranks, activity: str) -> None:
    """Wait until every rank makes the same call."""
    seconds = float(os.environ.get(WAIT_VARIABLE, _DEFAULT_WAIT_S))
    # Rank 0 is the one that scripts single out, both to save alone and for slow chores. So it
    # waits briefly for the others, and they wait long for it.
    wait = timedelta(seconds=seconds) if dist.get_rank() == 0 else None
    try:
        exchange(ranks, [], activity, wait)
    except RuntimeError as error:
        raise InputError(
            f"Rank {dist.get_rank()} called {activity}, but other ranks ended or did not join it. "
            f"{_EVERY_RANK} If they are only slow, raise {WAIT_VARIABLE} from {seconds:g} seconds."
        ) from error
