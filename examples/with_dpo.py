"""A stock TRL `DPOTrainer` script. Only the two lines that name shardplan were changed.

shardplan plan examples/gpt2.toml --set train.forward_only=true -o examples/reference.json
shardplan plan examples/gpt2.toml --set 'cluster.shared_with=["reference.json"]' -o plan.json
shardplan apply plan.json -- examples/with_dpo.py --per_device_train_batch_size 2 --max_steps 20

LoRA needs no reference model: plan `examples/gpt2-lora.toml` alone, and add `--lora`.
"""

import transformers as hf
from corpus import preferences
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

import shardplan

parser = hf.HfArgumentParser(DPOConfig)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--lora", action="store_true")
parser.set_defaults(bf16=False, max_length=32)
args, options = parser.parse_args_into_dataclasses()
hf.set_seed(args.seed)

adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
data = Dataset.from_list(list(preferences())).train_test_split(8, seed=0)

trainer = shardplan.trainer(DPOTrainer)(
    model=options.model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=adapters if options.lora else None,
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
