"""What the tests of other people's trainers share: a small model, its text and its plans."""

import random
from functools import cache

from harness import built
from training import source_of, zoo_plan

from shardplan.plan import write_plan

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(85))]
TWO_LAYERS = {"num_hidden_layers": 2}
LORA = {"rank": 4, "targets": ["q_proj", "down_proj"]}
ROWS = 8
RECIPES = {"data": {"dp_shard": 2}, "tensor": {"tp": 2}, "pipeline": {"pp": 2}}


def saved_plan(folder, recipe, name="llama-padded", args=TWO_LAYERS, micro_batches=2, **sections):
    """`recipe` is a key of `RECIPES`. Returns the plan and its path."""
    sections["batch"] = {"micro_batches": micro_batches, **sections.get("batch", {})}
    plan = zoo_plan(name, RECIPES[recipe], args, rows=ROWS, **sections)
    path = folder / f"{recipe}{'-forward' if plan.config.train.forward_only else ''}.json"
    write_plan(plan, path)
    return plan, path


def model_for(plan, seed=0):
    return built(source_of(plan), seed)


@cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def token_rows(count, seed=0, shortest=3, longest=12):
    """Few enough distinct tokens that some are predicted right."""
    chance = random.Random(seed)
    lengths = (chance.randint(shortest, longest) for _ in range(count))
    return [[chance.randrange(3, 9) for _ in range(length)] for length in lengths]


def texts(count, seed=0, shortest=2, longest=5):
    rows = token_rows(count, seed, shortest, longest)
    return ["".join(f" {WORDS[token]}" for token in row) + " " for row in rows]
