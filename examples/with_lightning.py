"""A stock Lightning script. Only the two lines that name shardplan were changed.

shardplan plan examples/gpt2.toml -o plan.json
shardplan apply plan.json -- examples/with_lightning.py --batch-size 4
"""

import argparse

import lightning
import torch
import transformers as hf
from corpus import tokenized_lines
from torch.utils.data import DataLoader

import shardplan


class LanguageModel(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = hf.AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("eval_loss", self.model(**batch).loss, sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output", default="trainer_output")
parser.add_argument("--resume")
args = parser.parse_args()
lightning.seed_everything(0)

tokenizer = hf.AutoTokenizer.from_pretrained(args.model, pad_token="<|endoftext|>")
collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
data = tokenized_lines(tokenizer, longest=32)
train, held_out = (
    DataLoader(part, args.batch_size, collate_fn=collate) for part in (data[:56], data[-16:])
)

trainer = lightning.Trainer(
    strategy=shardplan.LightningStrategy(),
    max_epochs=args.epochs,
    gradient_clip_val=1.0,
    log_every_n_steps=1,
    logger=lightning.pytorch.loggers.CSVLogger(args.output),
)
trainer.fit(LanguageModel(args.model), train, held_out, ckpt_path=args.resume)
