"""A stock `Trainer` script. Only the two lines that name shardplan were changed.

shardplan plan examples/gpt2.toml -o plan.json
shardplan apply plan.json -- examples/with_trainer.py --per_device_train_batch_size 4 --max_steps 20

For LoRA, plan `examples/gpt2-lora.toml` and add `--lora`.
"""

import transformers as hf
from corpus import tokenized_lines

import shardplan

parser = hf.HfArgumentParser(hf.TrainingArguments)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--lora", action="store_true")
args, options = parser.parse_args_into_dataclasses()
hf.set_seed(args.seed)

tokenizer = hf.AutoTokenizer.from_pretrained(options.model, pad_token="<|endoftext|>")
model = hf.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, adapters)
data = tokenized_lines(tokenizer, longest=32)

trainer = shardplan.trainer(hf.Trainer)(
    model=model,
    args=args,
    train_dataset=data[:-16],
    eval_dataset=data[-16:],
    data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
