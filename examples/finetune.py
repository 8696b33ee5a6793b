"""Fine-tunes GPT-2, and resumes from its checkpoint if there is one.

shardplan plan examples/finetune.toml -o plan.json
shardplan apply plan.json -- examples/finetune.py --checkpoint ckpt
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from corpus import tokenized_lines
from torch.utils.data import DataLoader, DistributedSampler

import shardplan

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--save-every", type=int, default=25)
parser.add_argument("--checkpoint", type=Path, required=True)
args = parser.parse_args()

config = hf.AutoConfig.from_pretrained(args.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
with torch.device("meta"):
    model = hf.AutoModelForCausalLM.from_config(config)
model = shardplan.apply(model, weights=args.model)
rank, replicas = model.data_shard.rank, model.data_shard.num_replicas
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)

done = 0
if (args.checkpoint / "checkpoint.json").exists():
    done, schedule = shardplan.load(args.checkpoint, model, optimizer)
    scheduler.load_state_dict(schedule)

tokenizer = hf.AutoTokenizer.from_pretrained(args.model, pad_token="<|endoftext|>")
data = tokenized_lines(tokenizer, longest=32)
sampler = DistributedSampler(data, replicas, rank)
collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
loader = DataLoader(data, 8 // replicas, sampler=sampler, collate_fn=collate)

for step, batch in islice(enumerate(loader, 1), done, args.steps):
    loss = model.forward_backward(**batch)
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}", flush=True)
    if step % args.save_every == 0 or step == args.steps:
        shardplan.save(args.checkpoint, model, optimizer, (step, scheduler.state_dict()))
dist.destroy_process_group()
