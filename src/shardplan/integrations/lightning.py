"""`shardplan.LightningStrategy`: Lightning's DDP strategy, with a plan in place of DDP."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from shardplan.errors import InputError, StalePlanError
from shardplan.hf.lora import settings_of
from shardplan.hf.peft_names import PEFT_PREFIX, unwrapped_name
from shardplan.integrations import whole_state
from shardplan.integrations.data_ranks import DataRanks
from shardplan.integrations.plan_checks import (
    Setting,
    check_global_batch,
    check_optimizer_memory,
    check_precision,
)
from shardplan.plan import Plan, read_plan
from shardplan.plan.names import Lookup
from shardplan.runtime.apply import PLAN_VARIABLE, apply, plan_path
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor

try:
    from lightning.pytorch.strategies import DDPStrategy
except ImportError:
    raise InputError(
        'LightningStrategy needs Lightning: pip install "shardplan[lightning]"'
    ) from None

_PRECISIONS = {
    "fp32": ('precision="32-true"',),
    "bf16-mixed": ('precision="bf16-mixed"',),
    "bf16": ('precision="bf16-true"',),
}


class LightningStrategy(DDPStrategy):
    """Shards the module that the plan is for: the LightningModule, or a model inside it.

    A model that the script has applied a plan to is used as it is. Parameters outside the sharded
    model are kept whole on every rank, and their gradients are averaged as under DDP.

    Args:
        plan: the plan's path. Under `shardplan apply PLAN -- SCRIPT` it may be left out.
        weights: for a model on the meta device, as in `shardplan.apply`.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str] | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        fresh: Collection[str] = (),
        **options: Any,
    ) -> None:
        self._plan_path, self._weights, self._fresh = plan, weights, fresh
        if "LOCAL_WORLD_SIZE" in os.environ:
            # The launcher has chosen the ranks, so the script need not repeat them.
            path = plan or os.environ.get(PLAN_VARIABLE)
            on_cpu = not torch.cuda.is_available() or (
                path and read_plan(plan_path(path)).config.cluster.is_cpu
            )
            count = range(int(os.environ["LOCAL_WORLD_SIZE"]))
            devices = [torch.device("cpu") if on_cpu else torch.device("cuda", n) for n in count]
            options.setdefault("parallel_devices", devices)
        super().__init__(**options)
        self._is_accumulating = False

    def set_world_ranks(self) -> None:
        if "LOCAL_WORLD_SIZE" in os.environ:
            self.num_nodes = int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"])
        super().set_world_ranks()

    # The model.

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self._sharded = self._shard()
        model, module = self._trained, self.lightning_module
        plan, self._data = model._shardplan.plan, DataRanks(model)
        check_precision(plan, f'precision="{trainer.precision}"', _PRECISIONS)
        for each in self._sharded:
            each._shardplan.handle_call = each._shardplan.outputs
            each._shardplan.averages_plain_gradients = True
        if plan.config.train.precision == "bf16":
            self.precision_plugin.convert_module(module)
        self.model_to_device()
        for parameter in self._plain_parameters():
            dist.broadcast(parameter.detach(), src=0)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                check_optimizer_memory(plan, optimizer)
        self.setup_precision_plugin()

    def _shard(self) -> list[ShardedModel]:
        module = self.lightning_module
        found = [each for each in module.modules() if isinstance(each, ShardedModel)]
        trains = any(not each._shardplan.plan.config.train.forward_only for each in found)
        if trains or (found and not (self._plan_path or os.environ.get(PLAN_VARIABLE))):
            return found
        path = plan_path(self._plan_path)
        name = _planned_module(module, read_plan(path))
        model = apply(module.get_submodule(name), path, weights=self._weights, fresh=self._fresh)
        if name:
            module.set_submodule(name, model)  # It has a new wrapper if adapters were added.
        return [model, *found]

    @property
    def _trained(self) -> ShardedModel:
        return min(self._sharded, key=lambda each: each._shardplan.plan.config.train.forward_only)

    def _plain_parameters(self) -> list[nn.Parameter]:
        return [p for p in self.lightning_module.parameters() if not isinstance(p, ShardedTensor)]

    def teardown(self) -> None:
        """The model stays on its devices, since no host could hold it whole."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Data.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._data.count, "rank": self._data.rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            return dataloader
        trainer, plan = self.lightning_module.trainer, self._trained._shardplan.plan
        if isinstance(dataloader.dataset, IterableDataset) or dataloader.batch_size is None:
            return dataloader  # The script shares out these itself, by `model.data_shard`.
        if trainer.training and self.lightning_module.automatic_optimization:
            size = Setting("batch_size", dataloader.batch_size)
            steps = Setting("accumulate_grad_batches", trainer.accumulate_grad_batches)
            if size.value * steps.value == self._trained.data_shard.batch_size:
                return dataloader  # The script has sized it for a data rank.
            check_global_batch(plan, size, steps)
        return self._data.with_larger_batches(dataloader)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        total = super().reduce(tensor, group, reduce_op)
        is_sum = reduce_op == "sum" if isinstance(reduce_op, str) else reduce_op is None
        if not is_sum or not isinstance(total, Tensor) or group not in (None, dist.group.WORLD):
            return total
        return (total / self._data.sharing).to(total.dtype)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        stacked = super().all_gather(tensor, group, sync_grads)
        return self._data.once_each(stacked) if group in (None, dist.group.WORLD) else stacked

    # Gradients.

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self._is_accumulating = True
        try:
            with self._trained._shardplan.accumulator.putting_off("as planned"):
                yield
        finally:
            self._is_accumulating = False

    def post_backward(self, closure_loss: Tensor) -> None:
        trained = [p for p in self._plain_parameters() if p.requires_grad]
        if self._is_accumulating or not trained:
            return
        has_grad = torch.tensor(
            [p.grad is not None for p in trained], device=self.root_device
        ).int()
        dist.all_reduce(has_grad)
        for parameter, is_used in zip(trained, has_grad.tolist(), strict=True):
            if is_used:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(grad)
                parameter.grad = grad.div_(self.world_size)

    # Checkpoints, which a plain LightningModule loads too.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        ranks = self._trained._shardplan.ranks
        return whole_state.whole_on_first(ranks, self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        engine = self._trained._shardplan
        with engine.absent.on_meta():
            order = [name for name, _ in self.lightning_module.named_parameters()]
        return whole_state.whole_optimizer_state(engine.ranks, optimizer, self._names(), order)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            whole_state.load_optimizer_state(optimizer, saved, self._names())

    def _names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.lightning_module.named_parameters()}


def _planned_module(root: nn.Module, plan: Plan) -> str:
    """The path of the one module whose parameters are the plan's, before any adapters are added."""
    bare = {unwrapped_name(name).removeprefix(PEFT_PREFIX): True for name in plan.parameters}
    found: list[str] = []
    for path, module in root.named_modules():
        adds_adapters = plan.config.model.lora and not settings_of(module)
        entries = Lookup(bare if adds_adapters else plan.parameters)
        names = [name for name, _ in module.named_parameters()]
        is_inside = any(path.startswith(f"{outer}.") or not outer for outer in found)
        if names and all(map(entries.get, names)) and not is_inside:
            found.append(path)
    # A frozen teacher or reference may be a model of the same kind.
    trained = [p for p in found if any(w.requires_grad for w in root.get_submodule(p).parameters())]
    if len(trained or found) == 1:
        return (trained or found)[0]
    if not found:
        raise StalePlanError(
            f"No module of {type(root).__name__} has the plan's parameters, such as "
            f"{next(iter(plan.parameters))}. Build the model as the plan's config does."
        )
    raise InputError(
        f"{' and '.join(found)} both have the plan's parameters. Call shardplan.apply on the one "
        "to train, in configure_model."
    )
