"""`shardplan.trainer`: makes a subclass of any transformers Trainer that runs under a plan.

The subclass has two layers. One lies beneath the given class, just above the stock Trainer, so that
it sees the model as that class has prepared it, and so that the class's own methods still run. The
other lies on top, and takes the new arguments.
"""

import sys
from collections.abc import Collection
from functools import cache, cached_property
from typing import Any, TypeVar

from shardplan.errors import InputError
from shardplan.integrations.trainer.stock import StockTrainer

# isort: split
from transformers import TrainingArguments

from shardplan.integrations.plan_checks import check_optimizer_memory
from shardplan.integrations.trainer.accelerator import ShardedAccelerator
from shardplan.integrations.trainer.arguments import check_arguments, override_arguments
from shardplan.integrations.trainer.checkpoints import Checkpoints
from shardplan.integrations.trainer.models import Sharding
from shardplan.integrations.trainer.steps import Steps
from shardplan.runtime.apply import agreed_plan, plan_path, ranks_for
from shardplan.runtime.model import ShardedModel

Class = TypeVar("Class", bound=type)


def trainer(cls: Class) -> Class:
    """A subclass of `cls` that is given the plain model, and applies a plan to it.

    It takes what `cls` takes, and these keywords:
        plan: the plan's path. Under `shardplan apply PLAN -- SCRIPT` it may be left out.
        weights, fresh: as in `shardplan.apply`. A model on the meta device is by default filled
            from the plan's `model.hf`, and with `weights=False` it is initialised anew.
    """
    if not (isinstance(cls, type) and issubclass(cls, StockTrainer)):
        raise InputError("Pass a Trainer class, as in shardplan.trainer(SFTTrainer)(model=model).")
    given: Any = cls
    return cls if issubclass(cls, _OnTop) else _subclass(given)


@cache
def _subclass(cls: Any) -> Any:
    bases: list[type] = [_OnTop]
    if "trl" in sys.modules and any(base.__module__.startswith("trl.") for base in cls.__mro__):
        from shardplan.integrations.trainer.trl import layer_for

        bases.append(layer_for(cls))
    if cls is not StockTrainer:
        bases.append(cls)
    return type(cls.__name__, (*bases, _Beneath), {"__module__": cls.__module__})


class _OnTop:
    def __init__(
        self: Any,
        *args: Any,
        plan: Any = None,
        weights: Any = None,
        fresh: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        self._sharding = Sharding(plan, weights, fresh)
        super().__init__(*args, **kwargs)
        self.accelerator.shares_last_batch = not self._has_own_loss()

    def prediction_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = super().prediction_step  # type: ignore[misc]
        return self._predict(lambda batch: step(model, batch, *args, **kwargs), inputs)


class _Beneath(Steps, Checkpoints):
    _sharding: Sharding
    _rows_in_a_sample = 1

    def __init__(self, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any) -> None:
        if model is None or kwargs.get("model_init"):
            raise InputError("A plan is for one model. Pass model=, in place of model_init.")
        args = args or TrainingArguments("tmp_trainer")
        if isinstance(model, ShardedModel):
            plan = model._shardplan.plan
        else:
            plan = agreed_plan(plan_path(self._sharding.plan))
        check_arguments(args, plan, ranks_for(plan), self._rows_in_a_sample)
        override_arguments(args)
        model = self._shard(model, kwargs.get("optimizers", (None,))[0])
        model._shardplan.handle_call = self._call_model
        super().__init__(model, args, *rest, **kwargs)

    def _shard(self, model: Any, optimizer: Any) -> ShardedModel:
        return self._sharding.apply_to(model, optimizer)

    def _shard_other(self, model: Any) -> ShardedModel | None:
        sharded = self._sharding.apply_to_reference(model, self.model._shardplan.plan)
        if sharded is not None:
            sharded._shardplan.handle_call = sharded._shardplan.outputs
        return sharded

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        ShardedAccelerator.take_over(self.accelerator, self.model, self._shard_other)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """By now the optimizer exists, whoever has built it."""
        check_optimizer_memory(self.model._shardplan.plan, self._plain_optimizer())
        return super().create_scheduler(*args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> float:
        """The Trainer adds up every rank's, and would count only this stage's parameters."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if tokens is None:
            return 0
        return 6 * tokens.numel() * self._counted_parameters / self.accelerator.data_ranks.sharing

    @cached_property
    def _counted_parameters(self) -> int:
        if not hasattr(self.model, "num_parameters"):
            return 0
        with self.model._shardplan.absent.on_meta():
            return self.model.num_parameters(exclude_embeddings=True)
