"""The Accelerator of a sharded Trainer. Its processes are the plan's data ranks.

Trainer and its subclasses share out batches, count tokens and gather metrics through it, so all of
that comes out as in a data-parallel run on that many processes.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shardplan.integrations.data_ranks import DataRanks
from shardplan.runtime.model import ShardedModel
from shardplan.trace.trees import tree_leaves


class _WholeLastBatch(BatchSamplerShard):
    """Gives every data rank all of a short last batch. Accelerate would fill it with repeats, and
    those cannot be hidden from a loss that we do not know."""

    def __iter__(self) -> Iterator[list[int]]:
        group: list[list[int]] = []
        for batch in self.batch_sampler:
            group.append(batch)
            if len(group) == self.num_processes and len(batch) == self.batch_size:
                yield group[self.process_index]
                group = []
        if group and not self.drop_last:
            yield [index for batch in group for index in batch]


class ShardedAccelerator(Accelerator):
    shares_last_batch = False
    model: ShardedModel
    data_ranks: DataRanks
    prepare_other_model: Callable[[nn.Module], nn.Module | None]
    """Returns the model sharded, or None to leave it to Accelerate."""

    @staticmethod
    def take_over(
        stock: Any, model: ShardedModel, other: Callable[[nn.Module], nn.Module | None]
    ) -> None:
        stock.__class__ = ShardedAccelerator
        stock.model, stock.data_ranks, stock.prepare_other_model = model, DataRanks(model), other
        stock.dataloader_config.dispatch_batches = False  # It would deal them to all processes.

    @property
    def num_processes(self) -> int:
        return self.data_ranks.count

    @property
    def process_index(self) -> int:
        return self.data_ranks.rank

    def prepare(self, *objects: Any, **options: Any) -> Any:
        stock = partial(super().prepare, **options)
        prepared = tuple(
            each if isinstance(each, ShardedModel) else stock(each) for each in objects
        )
        return prepared if len(prepared) > 1 else prepared[0]

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if model is self.model:
            return model
        sharded = self.prepare_other_model(model)
        return super().prepare_model(model, *args, **kwargs) if sharded is None else sharded

    def prepare_data_loader(self, loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        if not getattr(loader, "_is_accelerate_prepared", False):
            loader = self.data_ranks.with_larger_batches(loader)
            seed_worker = loader.worker_init_fn
            if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
                loader.worker_init_fn = partial(seed_worker, rank=self.process_index)
        prepared = super().prepare_data_loader(loader, *args, **kwargs)
        batches = prepared.batch_sampler
        if self.shares_last_batch and type(batches) is BatchSamplerShard and batches.batch_size:
            batches.__class__ = _WholeLastBatch
        return prepared

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self.model._shardplan.accumulator.putting_off("as planned")

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return self.model.clip_grad_norm_(max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        def once_each(joined: Tensor) -> Tensor:
            by_process = joined.unflatten(0, (self.state.num_processes, -1))
            return self.data_ranks.once_each(by_process).flatten(0, 1)

        everyones = super().gather(tensor)
        return (
            everyones if self.data_ranks.sharing == 1 else recursively_apply(once_each, everyones)
        )

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        tensors = tree_leaves(input_data, Tensor).values()
        if use_gather_object or not tensors:
            is_leader = self.state.process_index in self.data_ranks.leaders
            return super().gather_for_metrics(input_data if is_leader else [], True)
        if not any(tensor.dim() for tensor in tensors):
            return self.gather(input_data)  # A sum has no rows to drop from a last batch.
        return super().gather_for_metrics(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        total, sharing = super().reduce(tensor, reduction, scale), self.data_ranks.sharing
        if reduction != "sum" or sharing == 1:
            return total
        return recursively_apply(lambda each: (each / sharing).to(each.dtype), total)
