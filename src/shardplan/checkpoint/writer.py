"""Writes one save's shards in the format of `torch.distributed.checkpoint`, now or in a thread.

This takes the steps of `dcp.save` one by one. All that needs a collective comes first, so that the
writing can run beside the training, and even outlive the process group.
"""

import os
import pickle
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from shardplan.checkpoint import folder
from shardplan.checkpoint.background import BackgroundSave
from shardplan.checkpoint.checksums import Checksum, checksum
from shardplan.errors import InputError
from shardplan.runtime.distributed.agreement import gathered, together
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.tensors.nf4 import dense

_POLL_S = 0.05
_SPARE_FILES = 512
_DEFAULT_TIMEOUT_S = 1800


@dataclass(frozen=True)
class _Receipt:
    """What one rank has written."""

    chunks: list[WriteResult]
    checksums: dict[str, Checksum]


class _Planner(dcp.DefaultSavePlanner):
    """Can answer with copies, which training does not change."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Any, Tensor] = {}

    def copy_to_host(self, items: list[WriteItem]) -> None:
        for item in items:
            shard: Any = self.resolve_data(item)
            self._copies[item.index] = shard.detach().to("cpu", copy=True)
        self.state_dict = {}

    def resolve_data(self, write_item: WriteItem) -> Any:
        if write_item.index in self._copies:
            return self._copies.pop(write_item.index)
        return dense(super().resolve_data(write_item))  # type: ignore[arg-type]


class CheckpointWriter:
    """Every rank makes one and calls `write` or `write_in_background`. `files` are rank 0's."""

    def __init__(
        self,
        ranks: Ranks,
        path: Path,
        tensors: dict[str, Tensor],
        files: dict[str, bytes],
        keep: int | None,
    ) -> None:
        self._ranks, self._files, self._keep = ranks, files, keep
        self._rank, self._failure = dist.get_rank(), f"Cannot save to {path}"
        name = ""
        with self._on_all_ranks():
            if self._rank == 0:
                name = folder.new_shards(path).name
        # The script may change its directory while a thread writes.
        self._shards = path.absolute() / gathered(ranks, name)[0]
        # Copying ahead would take a stream and pinned memory, which no plan has room for.
        self._storage = dcp.FileSystemWriter(self._shards, per_thread_copy_ahead=0)
        self._planner = _Planner()
        with self._discarded_on_failure():
            self._share_out(tensors)

    def write(self) -> None:
        with self._discarded_on_failure():
            with self._on_all_ranks():
                receipt = self._write_own()
            receipts = gathered_on_first(self._ranks, receipt)
            with self._on_all_ranks():
                if self._rank == 0:
                    self._commit(receipts)

    def write_in_background(self) -> BackgroundSave:
        with self._discarded_on_failure(), self._on_all_ranks():
            self._planner.copy_to_host(self._plan.items)
        world: Any = dist.group.WORLD
        store = dist.PrefixStore(f"shardplan/{self._shards.name}", world.get_group_store())
        finish = self._lead if self._rank == 0 else self._follow
        return BackgroundSave(lambda: finish(store), logs_failure=self._rank == 0)

    def _share_out(self, tensors: dict[str, Tensor]) -> None:
        """Rank 0 gives each chunk to one of the ranks that hold it."""
        is_first = self._rank == 0
        with self._on_all_ranks():
            if not self._shards.is_dir():
                raise InputError(
                    f"{self._failure}: it is not rank 0's folder. Use a shared file system."
                )
            self._planner.set_up_planner(tensors, is_coordinator=is_first)
            self._storage.set_up_storage_writer(is_first)
            offer = self._storage.prepare_local_plan(self._planner.create_local_plan())
        plans = gathered_on_first(self._ranks, offer)
        with self._on_all_ranks():
            if is_first:
                plans, self._metadata = self._planner.create_global_plan(plans)
                plans = self._storage.prepare_global_plan(plans)
        self._plan = self._planner.finish_plan(_scattered(self._ranks, plans))

    def _write_own(self) -> _Receipt:
        chunks = self._storage.write_data(self._plan, self._planner).wait()
        names = {chunk.storage_data.relative_path for chunk in chunks}
        return _Receipt(chunks, {name: checksum(self._shards / name) for name in names})

    def _commit(self, receipts: list[_Receipt]) -> None:
        self._storage.finish(self._metadata, [receipt.chunks for receipt in receipts])
        # In the order of the ranks, so that a load under the same plan checks the file it reads.
        sums = {name: each for receipt in receipts for name, each in receipt.checksums.items()}
        for name, data in self._files.items():
            folder.write_file(self._shards / name, data)
        for name in (folder.METADATA_FILE, *self._files):
            sums[name] = checksum(self._shards / name)
        folder.commit(self._shards, sums, self._keep)

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        with together(self._ranks), folder.explained(self._failure):
            yield

    @contextmanager
    def _discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Only rank 0 knows that no commit is under way. If it is lost, the next save tidies.
            if self._rank == 0:
                folder.discard(self._shards)
            if isinstance(error, InputError):
                gathered(self._ranks, None)  # All ranks have this error, and find the folder gone.
            raise

    # The threads speak through the store, since the process groups belong to the training.

    def _attempt(self) -> _Receipt | str:
        try:
            with folder.explained(self._failure):
                return self._write_own()
        except InputError as error:
            return f"Rank {self._rank}: {error}"

    def _lead(self, store: dist.Store) -> None:
        outcome = ""
        try:
            reports: list[Any] = [self._attempt()]
            with folder.explained(self._failure):
                reports += [self._report_of(r, store) for r in range(1, self._ranks.world_size)]
                for report in reports:
                    if isinstance(report, str):
                        raise InputError(report)
                self._commit(reports)
        except InputError as error:
            outcome = str(error)
            folder.discard(self._shards)
            raise
        finally:
            store.set("outcome", outcome)

    def _report_of(self, rank: int, store: dist.Store) -> _Receipt | str:
        seconds = float(os.environ.get("SHARDPLAN_TIMEOUT") or _DEFAULT_TIMEOUT_S)
        if not _appears(store, str(rank), seconds):
            raise InputError(
                f"{self._failure}: rank {rank} has ended, or did not write its part within "
                f"{seconds:g} seconds (SHARDPLAN_TIMEOUT). What was saved before is still whole."
            )
        report = pickle.loads(store.get(str(rank)))
        store.delete_key(str(rank))
        return report

    def _follow(self, store: dist.Store) -> None:
        report = self._attempt()
        outcome = f"{self._failure}: rank 0 has ended, or did not complete the save."
        seconds = 2 * float(os.environ.get("SHARDPLAN_TIMEOUT") or _DEFAULT_TIMEOUT_S)
        try:
            store.set(str(self._rank), pickle.dumps(report))  # type: ignore[arg-type]
            if _appears(store, "outcome", seconds):
                outcome = store.get("outcome").decode()
        except dist.DistError:
            # The store may live in rank 0, which is free to exit once it has committed.
            if folder.is_committed(self._shards):
                return
        if outcome:
            raise InputError(outcome)


def gathered_on_first(ranks: Ranks, own: Any) -> list[Any]:
    """On rank 0 each rank's object, and on the others nothing."""
    if ranks.world_size == 1:
        return [own]
    if dist.get_rank() == 0:
        _allow_open_files(2 * ranks.world_size + _SPARE_FILES)
    everyones = [None] * ranks.world_size if dist.get_rank() == 0 else None
    dist.gather_object(own, everyones, dst=0, group=ranks.host_group)
    return everyones or []


def _allow_open_files(count: int) -> None:
    """Gathering opens a socket to each rank, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _scattered(ranks: Ranks, objects: list[Any]) -> Any:
    """This rank's among rank 0's objects."""
    if ranks.world_size == 1:
        return objects[0]
    own = [None]
    dist.scatter_object_list(own, objects or None, src=0, group=ranks.host_group)
    return own[0]


def _appears(store: dist.Store, key: str, seconds: float) -> bool:
    """`store.wait` would keep the training thread from using the store."""
    deadline = time.monotonic() + seconds
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True
