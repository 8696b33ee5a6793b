"""A sharded Trainer's checkpoints: the stock files for the model, and a folder to resume from."""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardplan.checkpoint import random_state
from shardplan.checkpoint.export import export
from shardplan.checkpoint.saving import has_optimizer_state, load, save
from shardplan.errors import InputError
from shardplan.hf.adapters import is_frozen_base
from shardplan.hf.lora import settings_of
from shardplan.integrations.trainer.stock import TRAINING_ARGS_NAME, StockTrainer
from shardplan.integrations.whole_state import whole_on_first
from shardplan.runtime.distributed.agreement import meet, together

_TO_RESUME, _SCRATCH = "shardplan", ".shardplan-export"


class Checkpoints(StockTrainer):
    _is_checkpointing = False
    _loaded_generators: Any = None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._is_checkpointing = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._is_checkpointing = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this."""
        folder, model = Path(output_dir or self.args.output_dir), self.model
        ranks, has_adapters = model._shardplan.ranks, settings_of(model) is not None
        shards = folder / (_TO_RESUME if self._is_checkpointing else _SCRATCH)
        meet(ranks, "the trainer")
        if self._is_checkpointing and not self.args.save_only_model:
            schedule = self.lr_scheduler.state_dict()
            save(shards, model, self._plain_optimizer(), schedule, frozen=not has_adapters)
        elif self._is_checkpointing or not has_adapters:
            save(shards, model, frozen=not has_adapters)
        adapters = self._whole_adapters() if has_adapters else None
        with together(ranks):
            if dist.get_rank() == 0:
                self._write_stock_files(folder, shards, adapters)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _whole_adapters(self) -> dict[str, Any]:
        model = self.model
        entries = model.state_dict(keep_vars=True).items()
        own = {name: each for name, each in entries if not is_frozen_base(model, name, each)}
        return whole_on_first(model._shardplan.ranks, own)

    def _write_stock_files(self, folder: Path, shards: Path, adapters: Any) -> None:
        if adapters is None:
            export(shards, folder)
        else:
            with self.model._shardplan.absent.on_meta():
                plain: Any = type(self.model).__bases__[-1]
                plain.save_pretrained(self.model, str(folder), state_dict=adapters)
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
            tokenizer.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """They were saved with the model."""

    def _save_rng_state(self, output_dir: str) -> None:
        """So were the generators, by data rank."""

    def _load_from_checkpoint(self, checkpoint: str, *args: Any) -> None:
        """Ours is loaded once the optimizer exists. A stock one holds whole tensors."""
        if Path(checkpoint, _TO_RESUME).is_dir():
            return
        if self.model._shardplan.ranks.pipeline_degree > 1:
            raise InputError(
                f"{checkpoint} has no folder {_TO_RESUME}, so a stock Trainer wrote it. Resume it "
                "under a plan without pipeline stages first, or start from its model alone."
            )
        super()._load_from_checkpoint(checkpoint, *args)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _TO_RESUME).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        shards = Path(checkpoint, _TO_RESUME)
        if has_optimizer_state(shards):
            self.lr_scheduler.load_state_dict(load(shards, self.model, self._plain_optimizer()))
        else:
            load(shards, self.model)
        self._loaded_generators = random_state.capture(self.args.device)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer asks for them only after it has skipped the batches that were trained on."""
        if self._loaded_generators is None:
            super()._load_rng_state(checkpoint)
        else:
            random_state.restore([(0, self._loaded_generators)], [0], 0, self.args.device)
            self._loaded_generators = None

    def _load_best_model(self) -> None:
        load(Path(self.state.best_model_checkpoint, _TO_RESUME), self.model)

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        """Without Accelerate's wrappers, of which each call of `train` adds one."""
        optimizer = self.optimizer
        while hasattr(optimizer, "gradient_state"):
            optimizer = optimizer.optimizer
        return optimizer
