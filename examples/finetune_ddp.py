"""`finetune.py` without shardplan: torchrun examples/finetune_ddp.py --checkpoint ckpt.pt"""

import argparse
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from corpus import tokenized_lines
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--save-every", type=int, default=25)
parser.add_argument("--checkpoint", type=Path, required=True)
args = parser.parse_args()

config = hf.AutoConfig.from_pretrained(args.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
dist.init_process_group("gloo")
model = hf.AutoModelForCausalLM.from_pretrained(args.model, config=config).train()
model = torch.nn.parallel.DistributedDataParallel(model)
rank, replicas = dist.get_rank(), dist.get_world_size()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)

done = 0
if args.checkpoint.exists():
    weights, state, done, schedule = torch.load(args.checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    scheduler.load_state_dict(schedule)

tokenizer = hf.AutoTokenizer.from_pretrained(args.model, pad_token="<|endoftext|>")
data = tokenized_lines(tokenizer, longest=32)
sampler = DistributedSampler(data, replicas, rank)
collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
loader = DataLoader(data, 8 // replicas, sampler=sampler, collate_fn=collate)

for step, batch in islice(enumerate(loader, 1), done, args.steps):
    loss = model(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}", flush=True)
    if rank == 0 and (step % args.save_every == 0 or step == args.steps):
        state = model.state_dict(), optimizer.state_dict(), step, scheduler.state_dict()
        torch.save(state, args.checkpoint)
dist.destroy_process_group()
