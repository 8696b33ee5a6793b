"""`shardplan.LightningStrategy` follows Lightning's one-process run, and writes its checkpoints."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fine_tuning import ROWS, model_for, saved_plan, token_rows, tokenizer
from pool import on_ranks
from torch.utils.data import DataLoader
from training import applied, assert_close, refused

import shardplan


def _module(model):
    import lightning

    class Language(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = model, []
            self.plain = torch.nn.Parameter(torch.tensor(0.5))

        def training_step(self, batch):
            outputs = self.model(**batch)
            penalty = (self.plain * outputs.logits[:, 0]).square().mean()
            self.log("loss", outputs.loss + penalty, sync_dist=True)
            return outputs.loss + penalty

        def on_train_batch_end(self, *_):
            self.seen.append(float(self.trainer.callback_metrics["loss"]))

        def validation_step(self, batch):
            self.log("held_out", self.model(**batch).loss, sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-3, eps=1e-4)

    return Language()


def _trainer(folder, **options):
    import lightning

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    steps = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "num_sanity_val_steps": 0}
    return lightning.Trainer(
        default_root_dir=folder, accelerator="cpu", **quiet, **steps, **options
    )


def _loader(count, rows=ROWS // 2):
    from transformers import DataCollatorForLanguageModeling

    data = [{"input_ids": row} for row in token_rows(count, count)]
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    collate = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return DataLoader(data, rows // ranks, collate_fn=collate)


def _as_under_torchrun():
    return mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="0", GROUP_RANK="0", MASTER_PORT="1")


def _fits(plan, path, folder, epochs, resume=None):
    module = _module(model_for(plan))
    with _as_under_torchrun() if path else mock.patch.dict(os.environ):
        strategy = shardplan.LightningStrategy(path) if path else "auto"
        trainer = _trainer(folder, strategy=strategy, max_epochs=epochs, enable_checkpointing=False)
        # Each epoch's batches are the same rows on any number of ranks only if none is shuffled.
        loader = _loader(16)
        with mock.patch("torch.randperm", lambda count, **_: torch.arange(count)):
            trainer.fit(module, loader, _loader(8), ckpt_path=resume)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return [*module.seen, float(trainer.callback_metrics["held_out"])]


def test_it_follows_the_stock_run_and_resumes_under_other_plans(tmp_path):
    plans = [saved_plan(tmp_path, recipe) for recipe in ("data", "pipeline", "tensor")]
    stock = tmp_path / "stock"
    for epochs, (plan, path) in enumerate(plans, 1):
        ours, theirs = (
            each / f"{epochs - 1}.ckpt" if epochs > 1 else None for each in (tmp_path, stock)
        )
        expected = _fits(plan, None, stock, epochs, theirs)
        for found in on_ranks(2, _fits, plan, path, tmp_path, epochs, ours):
            assert found == pytest.approx(expected, rel=1e-4)
    # A plain run goes on from the checkpoint that pipeline stages wrote.
    assert _fits(plan, None, stock, 3, tmp_path / "2.ckpt") == pytest.approx(expected, rel=1e-4)
    ours, theirs = (torch.load(each / "3.ckpt")["state_dict"] for each in (tmp_path, stock))
    assert {type(tensor) for tensor in ours.values()} == {torch.Tensor}
    assert_close(ours, theirs)


def _refusals(plan, path, folder):
    with _as_under_torchrun():
        with refused("strategy=shardplan.LightningStrategy"):
            module = _module(applied(model_for(plan), plan))
            _trainer(folder, strategy="ddp", devices=2, max_steps=1).fit(module, _loader(16))
        with refused("global batch of 8.* has 16.*batch_size=2 and accumulate_grad_batches=2"):
            trainer = _trainer(folder, strategy=shardplan.LightningStrategy(), max_steps=1)
            trainer.fit(module, _loader(16, rows=8))
        with refused('Use precision="32-true"'):
            strategy = shardplan.LightningStrategy()
            _trainer(folder, strategy=strategy, precision="bf16-mixed").fit(module, _loader(16))


def test_ddp_and_settings_that_contradict_the_plan_are_refused(tmp_path):
    on_ranks(2, _refusals, *saved_plan(tmp_path, "data"), tmp_path)
