"""A sharded Trainer's training and evaluation steps.

Where the loss is the model's own, the batches of one optimizer step are joined, and run as the
plan's micro-batches. Any other `compute_loss` runs as it is, around a call of the sharded model.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor

from shardplan.building import seeded
from shardplan.hf.adapters import base_of
from shardplan.hf.pretrained_models import shifts_labels
from shardplan.integrations.trainer.stock import StockTrainer
from shardplan.runtime.batches import IGNORED
from shardplan.runtime.distributed.agreement import summarize, together

Inputs = dict[str, Any]
_SAMPLES_CHECKED = 256


class Steps(StockTrainer):
    _waiting: tuple[Inputs, ...] = ()
    _shared_batch: Inputs | None = None
    """A short last batch that every data rank runs whole."""
    _last_batch_rows = 0
    """The samples in an epoch's last training batch, over all data ranks; 0 if it is full."""

    def _has_own_loss(self) -> bool:
        is_stock = type(self).compute_loss is StockTrainer.compute_loss
        return is_stock and self.compute_loss_func is None and self.label_smoother is None

    @cached_property
    def _divides_by_step_items(self) -> bool:
        """Some models take the count in `**kwargs` and ignore it. Their batches' means add up."""
        return self.model._shardplan.traces.reads("num_items_in_batch")

    @cached_property
    def _counts_first_labels(self) -> bool:
        """For some causal models the Trainer counts these, though the loss has no term for them."""
        counts_all = not getattr(self, "_loss_shifts_labels", False)
        return counts_all and self._divides_by_step_items and shifts_labels(base_of(self.model)[1])

    def _share_of_step(self, batches: list[Inputs], step_items: Any) -> Any:
        """What the stock Trainer's one process would multiply these batches' mean loss by."""
        if self._counts_first_labels:
            shifted = [each.get("shift_labels", each["labels"][..., 1:]) for each in batches]
            batches = [{"labels": labels} for labels in shifted]
        items = self._get_num_items_in_batch(batches, self.args.device)
        return items / step_items if self._divides_by_step_items else (items > 0).float()

    def _model_inputs(self, inputs: Mapping[str, Any]) -> Inputs:
        return dict(inputs)

    def _call_model(self, given: Mapping[str, Any]) -> Any:
        """What `model(**given)` returns to `compute_loss`."""
        inputs = self._model_inputs(given)
        step_items = inputs.pop("num_items_in_batch", None)
        outputs = self.model._shardplan.outputs(inputs)
        if step_items is not None and isinstance(outputs, dict) and "loss" in outputs:
            # The loss is a mean over all data ranks. The Trainer expects this rank's part of the
            # step's sum, and any parts will do that add up right.
            share = self._share_of_step([inputs], step_items) / self.accelerator.num_processes
            outputs["loss"] = torch.where(share > 0, outputs["loss"], 0) * share
        return convert_to_fp32(outputs) if self.args.bf16 else outputs

    # Training.

    def get_train_dataloader(self) -> Any:
        loader, self._waiting = super().get_train_dataloader(), ()
        dataset = loader.dataset
        if hasattr(dataset, "__len__") and not isinstance(
            dataset, torch.utils.data.IterableDataset
        ):
            self._check_masking(loader)
            if not self.args.dataloader_drop_last:
                rows = self.args.per_device_train_batch_size * self.args.world_size
                self._last_batch_rows = len(dataset) % rows
        return loader

    def _check_masking(self, loader: Any) -> None:
        """The first batches may happen to need no padding, so many samples are collated at once."""
        engine, count = self.model._shardplan, len(loader.dataset)
        if engine.plan.config.batch.global_size == 1 or engine.plan.config.batch.seq_len is None:
            return
        with together(engine.ranks), seeded(0):
            picks = range(0, count, max(count // _SAMPLES_CHECKED, 1))
            batch = loader.collate_fn([loader.dataset[index] for index in picks])
            if isinstance(batch, Mapping):
                engine.rules.check_masking(self._model_inputs(batch))

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        is_last = batches and self.accelerator.gradient_state.end_of_dataloader
        if not (is_last and self._last_batch_rows):
            return batches, items
        if not self.accelerator.shares_last_batch:
            batches[-1] = self._without_repeats(batches[-1], self._last_batch_rows)
            items = self._get_num_items_in_batch(batches, device)
        elif items is not None:
            self._shared_batch, ranks = batches[-1], self.accelerator.num_processes
            counted = self._get_num_items_in_batch(batches[-1:], device)
            items = items - counted + counted / ranks
        return batches, items

    def _without_repeats(self, inputs: Inputs, real_rows: int) -> Inputs:
        """Accelerate fills up a last batch with samples from the first. They get no labels."""
        labels = inputs.get("labels")
        if not isinstance(labels, Tensor) or labels.dtype != torch.long:
            return inputs
        if getattr(getattr(self.model, "config", None), "num_labels", None) == 1:
            return inputs
        labels = labels.clone()
        labels[max(real_rows - self.accelerator.process_index * len(labels), 0) :] = IGNORED
        return {**inputs, "labels": labels}

    def training_step(self, model: Any, inputs: Inputs, num_items_in_batch: Any = None) -> Tensor:
        if inputs is self._shared_batch:
            num_items_in_batch = num_items_in_batch * self.accelerator.num_processes
        if not self._has_own_loss():
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        self._waiting += (self._prepare_inputs(inputs),)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = list(self._waiting), ()
        return self._step(batches, num_items_in_batch).float()

    def _step(self, batches: list[Inputs], step_items: Any) -> Tensor:
        engine = self.model._shardplan
        joined = None
        # Without a count of the step's tokens, the Trainer takes the mean of the batches' means.
        if len(batches) == 1 or (step_items is not None and self._divides_by_step_items):
            joined = engine.rules.joined([self._model_inputs(batch) for batch in batches])
        if len(batches) == 1 or summarize(engine.ranks, [bool(joined)], "the trainer").least[0]:
            assert joined is not None
            if step_items is None or not self._counts_first_labels:
                return self._forward_backward(joined, batches, 1)
            share = float(self._share_of_step(batches, step_items))
            return self._forward_backward(joined, batches, share)
        losses = []
        for batch in batches:
            share = 1 / len(batches)
            if step_items is not None:
                share = float(self._share_of_step([batch], step_items))
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(self.model):
                loss = self._forward_backward(self._model_inputs(batch), [batch], share)
            losses.append(loss if share else torch.zeros_like(loss))
        return torch.stack(losses).sum()

    def _forward_backward(self, joined: Inputs, batches: list[Inputs], share: float) -> Tensor:
        return self.model._shardplan.forward_backward(joined, scale=share)

    # Evaluation.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Seq2SeqTrainer asks for a gather that keeps the samples which fill up the last batch."""
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Inputs, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        has_labels = self.label_names and all(inputs.get(n) is not None for n in self.label_names)
        if prediction_loss_only and has_labels and self._has_own_loss():
            inputs = self._prepare_inputs(inputs)
            loss = model._shardplan.loss(inputs)
            items = self._get_num_items_in_batch([inputs], self.args.device)
            if items is not None and self._counts_first_labels:
                loss = loss * self._share_of_step([inputs], items)
            return loss, None, None
        return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _predict(self, step: Any, inputs: Inputs) -> Any:
        """Around the outermost class's `prediction_step`."""
        progress = self.accelerator.gradient_state
        if (
            progress.end_of_dataloader
            and progress.remainder > 0
            and not self.accelerator.shares_last_batch
        ):
            inputs = self._without_repeats(inputs, progress.remainder)
        loss, *others = step(inputs)
        if loss is not None:
            # The Trainer repeats it for each sample that it believes this rank to have.
            loss = self._of_all_ranks(loss).repeat(self.accelerator.data_ranks.sharing)
        return loss, *others

    def _of_all_ranks(self, loss: Tensor) -> Tensor:
        return loss
