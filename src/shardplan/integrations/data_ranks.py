"""What a trainer that knows only data parallelism must be told about the ranks.

Its settings count each process as a data rank. Under tensor, context or pipeline parallelism,
several processes read the same rows, so each of them has to read more.
"""

import copy
from functools import cached_property

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from shardplan.errors import InputError
from shardplan.runtime.distributed.agreement import gathered
from shardplan.runtime.model import ShardedModel


class DataRanks:
    def __init__(self, model: ShardedModel) -> None:
        self._ranks = model._shardplan.ranks
        self.rank, self.count = model.data_shard.rank, model.data_shard.num_replicas
        self.sharing = self._ranks.world_size // self.count
        """The processes that read the same rows."""
        self._data_rank_of = gathered(self._ranks, self.rank)

    @cached_property
    def leaders(self) -> list[int]:
        """For each data rank, its first process."""
        return [self._data_rank_of.index(rank) for rank in range(self.count)]

    def once_each(self, stacked: Tensor) -> Tensor:
        """From one entry for each process, one for each data rank."""
        return stacked if self.sharing == 1 else stacked[self.leaders]

    def with_larger_batches(self, loader: DataLoader) -> DataLoader:
        if self.sharing == 1:
            return loader
        if loader.batch_size is None:
            raise InputError(
                f"Under this plan {self.sharing} ranks read the same rows, so shardplan has to "
                "enlarge their batches, and this loader has no batch_size. Give it one in place "
                "of a batch sampler."
            )
        size, larger = loader.batch_size * self.sharing, copy.copy(loader)
        batches = BatchSampler(loader.sampler, size, loader.drop_last)
        vars(larger).update(batch_size=size, batch_sampler=batches)
        return larger
