"""Tiny models of transformers on disk, and what scripts do to them before `apply`."""

import json

import torch
import transformers as hf
from harness import plan_for

from shardplan.config import Config
from shardplan.runtime.apply import shard, trace_as_planned

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(kind="llama", **fields):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES | fields))


def on_meta(folder, auto=hf.AutoModelForCausalLM, **options):
    with torch.device("meta"):
        return auto.from_config(hf.AutoConfig.from_pretrained(folder), **options)


def pretrained(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def plan_of(folder, transform=None, precision="fp32"):
    """FSDP on two ranks."""
    model = {"hf": str(folder)}
    if transform:
        model["transform"] = f"weights_models.py:{transform.__name__}"
    data = {
        "model": model,
        "batch": {"global_size": 4, "seq_len": 8, "micro_batches": 1},
        "train": {"precision": precision},
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "recipe": {"dp_shard": 2},
    }
    return plan_for(Config.model_validate(data))


def applier(plan):
    """Applies the plan to several models that compute alike, and traces only the first."""
    traces = []

    def apply(model, **options):
        if not traces:
            traces.append(trace_as_planned(model, plan, None))
        return shard(model, plan, traces[0], None, **options)

    return apply


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def word_tokenizer(*words):
    from tokenizers import Tokenizer, models

    vocabulary = {word: index for index, word in enumerate(("?", *words))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages }}")


def add_tokens(model):
    model.resize_token_embeddings(43)
    return model


def _adapter():
    import peft

    return peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )


def add_adapter(model):
    import peft

    return peft.get_peft_model(model, _adapter())


def hold_adapter(model):
    model.add_adapter(_adapter())
    return model
