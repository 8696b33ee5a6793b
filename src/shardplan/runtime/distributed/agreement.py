"""Ways for the ranks to agree, so that a fault on one of them ends all of them alike."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError, ShardplanError, StalePlanError
from shardplan.runtime.distributed.host_group import all_reduce_by_doubling
from shardplan.runtime.distributed.ranks import Ranks, all_gather_single

HEADER_LENGTH = 16
WAIT_VARIABLE = "SHARDPLAN_SAVE_WAIT"
DEFAULT_WAIT_S = 60
_NO_SAY = -(2**62)
_ACTIVITIES = (
    "the model",
    "shardplan.save",
    "shardplan.load",
    "an operation on a whole parameter or gradient",
    "torch.save of a state_dict",
    "load_state_dict",
    "clip_grad_norm_",
    "generate",
    "the trainer",
)
_EVERY_RANK = "Every rank holds a part of the model, so make the call on all ranks, outside `if`."


def gathered(ranks: Ranks, own: Any) -> list[Any]:
    """Each rank's object."""
    everyones = [own] * ranks.world_size
    if ranks.world_size > 1 and ranks.host_group is not None:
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


@dataclass(frozen=True)
class Summary:
    """Of all ranks' headers, place by place."""

    least: list[int]
    most: list[int]
    total: int
    """The sum of the ranks' addends."""


def summarize(
    ranks: Ranks,
    header: Sequence[int | None],
    activity: str = "the model",
    wait: timedelta | None = None,
    *,
    addend: int = 0,
    within_stage: bool = False,
) -> Summary:
    """Compare the ranks' headers, at a cost that grows with the logarithm of their number.

    A rank has no say at a place where it gives None. Every collective call of the library starts
    here, so ranks that make different calls find out.
    """
    group = ranks.stage_host_group if within_stage else ranks.host_group
    places = [_ACTIVITIES.index(activity), *header, *[None] * (HEADER_LENGTH - len(header))]
    # The least is the most of the negatives, so one maximum finds both.
    signed = [_NO_SAY if n is None else sign * n for sign in (-1, 1) for n in places]
    merged = torch.tensor([addend, *signed], device="cpu")
    if group is not None:
        merged = all_reduce_by_doubling(group, merged, _merged, wait)
    total, *found = merged.tolist()
    least, most = [-n for n in found[: len(places)]], found[len(places) :]
    if least[0] != most[0]:
        calls: list[Any] = [None] * group.size()
        dist.all_gather_object(calls, (dist.get_rank(), activity), group=group)
        first, other = calls[0], next(call for call in calls if call[1] != calls[0][1])
        raise InputError(
            f"Rank {first[0]} called {first[1]} while rank {other[0]} called {other[1]}. "
            f"{_EVERY_RANK}"
        )
    return Summary(least[1 : 1 + len(header)], most[1 : 1 + len(header)], total)


def _merged(first: Tensor, second: Tensor) -> Tensor:
    merged = torch.maximum(first, second)
    merged[0] = first[0] + second[0]
    return merged


def exchange(
    ranks: Ranks,
    header: list[int],
    activity: str = "the model",
    wait: timedelta | None = None,
    within_stage: bool = False,
) -> Tensor:
    """Each rank's header, padded to one length."""
    header = [*header, *[0] * (HEADER_LENGTH - len(header))]
    summary = summarize(ranks, header, activity, wait, within_stage=within_stage)
    own = torch.tensor(header, device="cpu")
    table = own.repeat(ranks.world_size // (ranks.pipeline_degree if within_stage else 1), 1)
    if summary.least != summary.most:
        group = ranks.stage_host_group if within_stage else ranks.host_group
        all_gather_single(table.view(-1), own, group=group)
    return table


def meet(ranks: Ranks, activity: str) -> None:
    """Wait until every rank makes the same call."""
    seconds = float(os.environ.get(WAIT_VARIABLE, DEFAULT_WAIT_S))
    # Rank 0 is the one that scripts single out, both to save alone and for slow chores. So it
    # waits briefly for the others, and they wait long for it.
    wait = timedelta(seconds=seconds) if dist.get_rank() == 0 else None
    try:
        summarize(ranks, [], activity, wait)
    except RuntimeError as error:
        raise InputError(
            f"Rank {dist.get_rank()} called {activity}, but other ranks ended or did not join it. "
            f"{_EVERY_RANK} If they are only slow, raise {WAIT_VARIABLE} from {seconds:g} seconds."
        ) from error
