"""The process groups of a mesh, and the collectives over them."""

import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from shardplan.errors import InputError
from shardplan.kernels.exchange import Counts, Peers
from shardplan.spmd.layout import Axes, Mesh, group_size, real_axes
from shardplan.spmd.position import Position
from shardplan.torch_private import set_timeout

Pending = Callable[[], Tensor]
"""Waits for a collective that is under way, and returns its result."""

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# DTensor advises flattening the mesh whenever a gradient norm spans two axes. Users cannot.
logging.getLogger("torch.distributed.tensor._redistribute").addFilter(
    lambda record: "flatten mesh dimensions" not in record.getMessage()
)

_MESHES: WeakKeyDictionary[Any, dict[tuple[Mesh, int], "Ranks"]] = WeakKeyDictionary()


class Ranks(Peers):
    def __init__(self, mesh: Mesh, device: torch.device, stages: int = 1) -> None:
        """The world is one copy of the mesh for each pipeline stage, with the stage outermost."""
        self.mesh, self.device, self.stages = mesh, device, stages
        self.world_size = stages * math.prod(mesh)
        self.stage, rank = divmod(dist.get_rank(), math.prod(mesh))
        self.position = Position.of_rank(mesh, rank)
        self.stage_group = None
        """The ranks that have this one's position in each pipeline stage."""
        if stages == 1:
            self.device_mesh = init_device_mesh(device.type, mesh)
        else:
            names = tuple(f"axis{axis}" for axis in range(len(mesh)))
            whole = init_device_mesh(device.type, (stages, *mesh), mesh_dim_names=("stage", *names))
            self.device_mesh, self.stage_group = whole[names], whole.get_group("stage")
        self.is_gloo = device.type == "cpu" and dist.get_backend() != "fake"
        self.calls: Counter[tuple[str, Axes]] = Counter()
        self.bytes: Counter[tuple[str, Axes]] = Counter()
        """The whole buffers of the collectives so far, by kind and axes."""
        axes = real_axes(mesh)
        self._groups: dict[Axes, Any] = {(a,): self.device_mesh.get_group(a) for a in axes}
        # Every rank must create every group, in the same order.
        grid = torch.arange(self.world_size).view(stages, *mesh)
        for count in range(2, len(axes) + (stages > 1)):
            for joined in itertools.combinations(axes, count):
                inner = grid.movedim([axis + 1 for axis in joined], list(range(-count, 0)))
                members = inner.reshape(-1, group_size(mesh, joined)).tolist()
                self._groups[joined] = dist.new_subgroups_by_enumeration(members)[0]
        self._groups.setdefault(axes, dist.group.WORLD)
        is_real = dist.get_backend() != "fake"
        seconds = os.environ.get("SHARDPLAN_TIMEOUT")
        timeout = timedelta(seconds=float(seconds)) if seconds else None
        self.host_group = dist.new_group(backend="gloo", timeout=timeout) if is_real else None
        """For agreeing on small things, apart from the GPU and the script's own collectives."""
        if timeout and is_real:
            # New groups do not inherit the world's timeout.
            for group in {*self._groups.values(), self.stage_group} - {None}:
                set_timeout(group, timeout)

    def all_gather(self, tensor: Tensor, axes: Axes) -> Pending:
        """The ranks' tensors, stacked."""
        result = tensor.new_empty((group_size(self.mesh, axes), *tensor.shape))
        buffers = _bytes(result), _bytes(tensor.contiguous())
        return self._start("all_gather", axes, result, all_gather_single, *buffers)

    def all_gather_in_place(self, stacked: Tensor, axes: Axes) -> Pending:
        """Fills the other ranks' rows of `stacked`."""
        buffers = _bytes(stacked), _bytes(stacked[self.position.index(axes)])
        collective = _Broadcasts if self.is_gloo else all_gather_single
        return self._start("all_gather", axes, stacked, collective, *buffers)

    def all_to_all(self, stacked: Tensor, axes: Axes, kind: str = "all_to_all") -> Pending:
        result = stacked.new_empty(stacked.shape)
        buffers = _bytes(result), _bytes(stacked.contiguous())
        return self._start(kind, axes, result, dist.all_to_all_single, *buffers)

    def send(self, rows: Tensor, axes: Axes, sent: Counts, received: Counts) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        self.calls["all_to_all", axes] += 1
        self.bytes["all_to_all", axes] += max(rows.nbytes, result.nbytes)
        # A rank with nothing to send or receive takes part all the same: it cannot know that the
        # others have nothing either.
        dist.all_to_all_single(result, rows, list(received), list(sent), self._groups[axes])
        return result

    def reduce_scatter(self, stacked: Tensor, axes: Axes) -> Pending:
        """The sum over the ranks of this rank's entry in `stacked`."""
        if self.is_gloo:
            # Gloo's own reduce-scatter takes three times as long.
            received = self.all_to_all(stacked, axes, "reduce_scatter")
            return lambda: received().sum(0, dtype=stacked.dtype)
        result = stacked.new_empty(stacked.shape[1:])
        buffers = result.view(-1), stacked.contiguous().view(-1)
        return self._start("reduce_scatter", axes, result, reduce_scatter_single, *buffers)

    def reduce_scatter_own_last(self, stacked: Tensor, axes: Axes) -> Pending:
        """For gloo. This rank's row comes after the others', and so needs no room to arrive in."""
        counts = [int(rank != self.position.index(axes)) for rank in range(len(stacked))]
        rows = torch.empty_like(stacked[:-1])

        def exchange(whole: Tensor, **options: Any) -> Any:
            return dist.all_to_all_single(rows, whole[:-1], counts, counts, **options)

        received = self._start("reduce_scatter", axes, rows, exchange, stacked)
        return lambda: (received().sum(0) if len(rows) > 1 else received()[0]).add_(stacked[-1])

    def all_reduce(self, tensor: Tensor, axes: Axes) -> Pending:
        """Sums a contiguous tensor in place."""
        return self._start("all_reduce", axes, tensor, dist.all_reduce, tensor)

    def _start(
        self, kind: str, axes: Axes, result: Tensor, collective: Any, *buffers: Tensor
    ) -> Pending:
        self.calls[kind, axes] += 1
        self.bytes[kind, axes] += max(buffer.nbytes for buffer in buffers)
        if not result.numel():
            return lambda: result
        work = collective(*buffers, group=self._groups[axes], async_op=True)

        def wait(buffers: tuple[Tensor, ...] = buffers) -> Tensor:
            # The buffers are held until now, so that their memory is not reused in flight.
            work.wait()
            return result

        return wait


class _Broadcasts:
    """An all-gather in place. Gloo's own gathers into a second buffer as large, and copies that."""

    def __init__(self, whole: Tensor, own: Tensor, **options: Any) -> None:
        rows = enumerate(whole.split(len(own)))
        self._works: list[Any] = [dist.broadcast(row, group_src=i, **options) for i, row in rows]

    def wait(self) -> None:
        for work in self._works:
            work.wait()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor


def join(mesh: Mesh, on_cpu: bool, stages: int = 1) -> Ranks:
    """Join the process group, or start it, and lay the mesh over it."""
    started = dist.is_initialized()
    world_size = dist.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    if world_size != (devices := stages * math.prod(mesh)):
        raise InputError(
            f"The plan is for {devices} devices, but {world_size} "
            f"{'rank is' if world_size == 1 else 'ranks are'} running. Launch it with `shardplan "
            "apply PLAN -- SCRIPT`, or plan for this cluster."
        )
    on_gpu = torch.cuda.is_available() and not on_cpu
    on_gpu = "nccl" in dist.get_backend_config() if started and on_gpu else on_gpu
    device = _own_gpu() if on_gpu else torch.device("cpu")
    if not started:
        start_process_group(device)
    meshes = _MESHES.setdefault(dist.group.WORLD, {})
    if (mesh, stages) not in meshes:
        meshes[mesh, stages] = Ranks(mesh, device, stages)
    return meshes[mesh, stages]


def start_process_group(device: torch.device) -> None:
    options: dict[str, Any] = {}
    if "RANK" not in os.environ:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    if device.type == "cuda":
        options.update(device_id=device)
    if seconds := os.environ.get("SHARDPLAN_TIMEOUT"):
        options.update(timeout=timedelta(seconds=float(seconds)))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)


def _own_gpu() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"Local rank {index} has no GPU: this node has {torch.cuda.device_count()}. Plan for "
            "that many devices per node."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
