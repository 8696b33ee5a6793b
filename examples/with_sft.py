"""A stock TRL `SFTTrainer` script. Only the two lines that name shardplan were changed.

shardplan plan examples/gpt2.toml -o plan.json
shardplan apply plan.json -- examples/with_sft.py --per_device_train_batch_size 4 --max_steps 20

For LoRA, plan `examples/gpt2-lora.toml` and add `--lora`.
"""

import transformers as hf
from corpus import lines
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import shardplan

parser = hf.HfArgumentParser(SFTConfig)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--lora", action="store_true")
parser.set_defaults(bf16=False, max_length=32)
args, options = parser.parse_args_into_dataclasses()
hf.set_seed(args.seed)

adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
data = Dataset.from_dict({"text": lines()}).train_test_split(16, seed=0)

trainer = shardplan.trainer(SFTTrainer)(
    model=options.model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=adapters if options.lora else None,
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
