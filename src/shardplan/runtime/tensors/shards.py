"""Moves between a whole tensor and its shards, for a script's own reads and edits.

A script may do such a thing on one rank only, as it could under DDP. So the ranks meet on the host
before any collective, and a rank that is left alone gets an error instead of waiting for ever.
"""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardplan.compat.dtensor import Spec, spec_of
from shardplan.compat.storage import as_bytes
from shardplan.errors import InputError
from shardplan.runtime.distributed.agreement import (
    DEFAULT_WAIT_S,
    WAIT_VARIABLE,
    exchange,
    gathered,
)
from shardplan.runtime.distributed.collectives import Cut, gather
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.tensors.nf4 import dense
from shardplan.sharding.layout import Axes, group_size, real_axes

_PATIENCE = 5
"""How many times longer the other ranks wait than rank 0, to which scripts give slow chores."""
_ON_ALL_RANKS = "Each rank holds only a part, so do that on all ranks, outside `if rank == 0`."
_SPLIT_AXES, _STAGES = "_shardplan_split_axes", "_shardplan_stages"
_EDIT_TAG = 1
"""Keeps an edit's values apart from the headers that the same group carries."""
_ranks: WeakValueDictionary[DeviceMesh, Ranks] = WeakValueDictionary()


def register(ranks: Ranks) -> None:
    _ranks[ranks.device_mesh] = ranks


def ranks_of(spec: Spec) -> Ranks:
    if not dist.is_initialized() or spec.mesh not in _ranks:
        raise InputError(
            "This needs the other ranks' shards, but the process group is gone. Do it before "
            "destroy_process_group()."
        )
    return _ranks[spec.mesh]


def split_axes(spec: Spec) -> Axes:
    """The mesh axes along which ranks hold different parts."""
    # Nearly every op asks, and tensors that lie alike share a spec.
    if _SPLIT_AXES not in vars(spec):
        sharding = [axis for axis, each in enumerate(spec.placements) if each.is_shard()]
        spec.__dict__[_SPLIT_AXES] = tuple(axis for axis in sharding if spec.mesh.size(axis) > 1)
    return vars(spec)[_SPLIT_AXES]


def meet_for(what: str, spec: Spec) -> None:
    """Wait until all the ranks that hold a part of a tensor are about to do `what` to it."""
    what = f"{what} on a sharded tensor of shape {list(spec.shape)}"
    ranks, code = ranks_of(spec), zlib.crc32(what.encode())
    table = meet_all(ranks, "an operation on a whole parameter or gradient", what, [code], True)
    if (table[:, 0] != code).any():
        raise InputError(
            f"Rank {dist.get_rank()} called {what}, while other ranks did something else to a "
            f"sharded tensor. {_ON_ALL_RANKS} Keep the order the same too."
        )


def meet_all(
    ranks: Ranks, activity: str, what: str, header: Sequence[int] = (), within_stage: bool = False
) -> Tensor:
    """Each rank's header, once all have come."""
    if ranks.host_group is None:
        return torch.tensor([header], device="cpu")
    with _within_limit(what) as wait:
        return exchange(ranks, list(header), activity, wait, within_stage)


@contextmanager
def _within_limit(what: str) -> Iterator[timedelta]:
    seconds = float(os.environ.get(WAIT_VARIABLE, DEFAULT_WAIT_S))
    try:
        yield timedelta(seconds=seconds if dist.get_rank() == 0 else seconds * _PATIENCE)
    except RuntimeError as error:
        raise InputError(
            f"Rank {dist.get_rank()} called {what}, but other ranks ended or did not join it. "
            f"{_ON_ALL_RANKS} If they are only slow, raise {WAIT_VARIABLE} from {seconds:g} "
            "seconds."
        ) from error


def note_tied_weights(model: nn.Module, ranks: Ranks) -> None:
    """Mark the parameters of which several pipeline stages hold a copy. Their aliases and their
    gradients share their spec, and so the mark."""
    own = dict(model.named_parameters())
    held = gathered(ranks, set(own))[:: ranks.world_size // ranks.pipeline_degree]
    for name, parameter in own.items():
        stages = [stage for stage, names in enumerate(held) if name in names]
        if len(stages) > 1:
            setattr(spec_of(parameter), _STAGES, stages)


def note_view(view: Spec, base: Spec) -> None:
    if _STAGES in vars(base):
        setattr(view, _STAGES, getattr(base, _STAGES))


def gather_whole(shard: Tensor, spec: Spec) -> Tensor:
    """The whole tensor. If it is not split, that is `shard` itself, and otherwise a copy."""
    axes, shard = split_axes(spec), dense(shard)
    if not axes:
        return shard
    ranks = ranks_of(spec)
    whole = shard.to(ranks.device)
    for axis in reversed(axes):
        dim = spec.placements[axis].dim
        so_far = tuple(each for each in _axes_of(dim, spec) if each <= axis)
        cut = Cut.of(ranks.position, dim, spec.shape[dim], so_far, (axis,))
        whole = gather(ranks, (axis,), cut, whole)
    return whole.contiguous().to(shard.device)


def own_part(whole: Tensor, spec: Spec) -> Tensor:
    """A view of this rank's part of `whole`, which may be a tensor that broadcasts to it."""
    if not whole.dim() or not split_axes(spec):
        return whole
    return whole.expand(spec.shape)[own_slices(spec)]


def own_slices(spec: Spec) -> tuple[slice, ...]:
    position = ranks_of(spec).position
    bounds = (position.bounds(size, _axes_of(dim, spec)) for dim, size in enumerate(spec.shape))
    return tuple(slice(start, start + length) for start, length in bounds)


def equalize_replicas(shard: Tensor, spec: Spec) -> None:
    """Give the ranks that hold the same part the first one's values."""
    ranks = ranks_of(spec)
    axes = [axis for axis in real_axes(ranks.mesh) if axis not in split_axes(spec)]
    if axes and shard.numel():
        values = shard.to(ranks.device).contiguous()
        for axis in axes:
            group = ranks.device_mesh.get_group(axis)
            dist.broadcast(as_bytes(values), group=group, group_src=0)
        shard.copy_(values)
    if _STAGES in vars(spec) and shard.numel():
        _copy_from_first_stage(shard, vars(spec)[_STAGES], ranks)


def _copy_from_first_stage(shard: Tensor, stages: Sequence[int], ranks: Ranks) -> None:
    """It goes by way of the hosts, where a stage that does not take part can be given up on."""
    per_stage, values = ranks.world_size // ranks.pipeline_degree, shard.cpu().contiguous()
    first, *others = (dist.get_rank() + (stage - ranks.stage) * per_stage for stage in stages)
    data, works = as_bytes(values), list[Any]()
    with _within_limit("an edit of a weight that pipeline stages share") as wait:
        if dist.get_rank() == first:
            works += [dist.isend(data, other, ranks.host_group, _EDIT_TAG) for other in others]
        else:
            works.append(dist.irecv(data, first, ranks.host_group, _EDIT_TAG))
        for work in works:
            work.wait(wait)
    shard.copy_(values)


def mean_over_ranks(whole: Tensor, spec: Spec) -> Tensor:
    ranks = ranks_of(spec)
    axes = real_axes(ranks.mesh)
    total = whole.to(ranks.device, copy=True, memory_format=torch.contiguous_format)
    for axis in axes:
        ranks.all_reduce(total, (axis,))()
    return total.div_(group_size(ranks.mesh, axes)).to(whole.device)


def _axes_of(dim: int, spec: Spec) -> Axes:
    return tuple(axis for axis in split_axes(spec) if spec.placements[axis].dim == dim)
