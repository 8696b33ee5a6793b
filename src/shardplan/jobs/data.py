"""The built-in loop's batches. They depend on the seed and the step, and never on the plan."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.errors import InputError
from shardplan.files import read_prose
from shardplan.hf.config import silenced
from shardplan.models import ModelSource

Batches = Callable[[int], dict[str, Any]]
"""From a step's number to its whole batch."""

MAX_TEXT_BYTES = 256 * 2**20
_SEED_STRIDE = 1_000_003


def synthetic_batches(source: ModelSource, seed: int) -> Batches:
    size = source.config.batch
    return lambda step: source.make_batch(
        size.global_size, size.seq_len, seed * _SEED_STRIDE + step
    )


def text_batches(source: ModelSource, model: nn.Module, path: str, seed: int) -> Batches:
    """The text in rows of `seq_len` tokens, shuffled anew for each pass over it."""
    size = source.config.batch
    if source.task != "causal-lm" or size.seq_len is None:
        raise InputError(
            "--data feeds text to a Hugging Face causal language model, and this model is not one. "
            "Leave it out, or train with your own script: shardplan apply PLAN -- SCRIPT."
        )
    tokens = _tokens(source, model, read_prose(path, MAX_TEXT_BYTES))
    count = len(tokens) // size.seq_len
    if not count:
        raise InputError(f"{path} has {len(tokens)} tokens, and one row takes {size.seq_len}.")
    rows = tokens[: count * size.seq_len].view(count, -1)

    @lru_cache(1)
    def order(epoch: int) -> list[int]:
        generator = torch.Generator().manual_seed(seed * _SEED_STRIDE + epoch)
        return torch.randperm(count, generator=generator).tolist()

    def batch(step: int) -> dict[str, Any]:
        places = range(step * size.global_size, (step + 1) * size.global_size)
        ids = rows[[order(place // count)[place % count] for place in places]].long()
        inputs = {"input_ids": ids, "labels": ids.clone()}
        if size.masking == "padded":
            inputs["attention_mask"] = torch.ones_like(ids)
        if size.masking == "packed":
            inputs["position_ids"] = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return inputs

    return batch


def _tokens(source: ModelSource, model: Any, text: str) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    if (tokenizer := source.tokenizer()) is not None:
        with silenced():
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    else:
        ids = list(text.encode())
    if (largest := max(ids, default=0)) >= vocabulary:
        unit = "The model has no tokenizer, and the text's bytes"
        raise InputError(
            f"{unit if tokenizer is None else 'The tokens of the text'} go up to {largest}, but "
            f"its vocabulary has {vocabulary} entries. Raise model.args.vocab_size and plan again."
        )
    return torch.tensor(ids, dtype=torch.int32)
