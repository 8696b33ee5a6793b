"""A `Trainer` LoRA script, ported. Comments name the `TrainingArguments` that each part replaces.

pip install peft
shardplan plan examples/lora.toml -o plan.json
shardplan apply plan.json -- examples/lora.py --output out
"""

import argparse
from itertools import count, islice
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers as hf
from corpus import tokenized_lines
from torch.utils.data import DataLoader, DistributedSampler

import shardplan


def add_adapters(model):
    """The config names this function too, so the plan is for the model that trains."""
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return peft.get_peft_model(model, adapters)


def batches(data, shard, collate):
    # The config's batch.global_size and the plan's micro-batches replace
    # per_device_train_batch_size and gradient_accumulation_steps.
    sampler = DistributedSampler(data, shard.num_replicas, shard.rank)
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from DataLoader(data, shard.batch_size, sampler=sampler, collate_fn=collate)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    hf.set_seed(42)  # seed
    config = hf.AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = add_adapters(hf.AutoModelForCausalLM.from_config(config))
    model = shardplan.apply(model, weights=args.model)  # fsdp, bf16, gradient_checkpointing
    shard, is_first = model.data_shard, dist.get_rank() == 0

    tokenizer = hf.AutoTokenizer.from_pretrained(args.model, pad_token="<|endoftext|>")
    collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    data = tokenized_lines(tokenizer, longest=32)
    held = shard.batch_size * shard.num_replicas
    held_out, data = data[-held:], data[:-held]

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3, weight_decay=0.0)  # learning_rate
    scheduler = hf.get_scheduler("linear", optimizer, 0, args.steps)  # lr_scheduler_type

    for step, batch in enumerate(islice(batches(data, shard, collate), args.steps), 1):  # max_steps
        loss = model.forward_backward(**batch)
        model.clip_grad_norm_(1.0)  # max_grad_norm
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if is_first:
            print(f"step {step} loss {loss.item():.4f}", flush=True)  # logging_steps

    model.eval()  # trainer.evaluate()
    with torch.no_grad():
        loss = model(**collate(held_out[shard.rank :: shard.num_replicas])).loss

    # trainer.save_model()
    shardplan.save(args.output / "checkpoint", model, optimizer, tokenizer=tokenizer)
    if is_first:
        print(f"held-out loss {loss.item():.4f}")
        shardplan.export(args.output / "checkpoint", args.output / "model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
