"""`generate` on a sharded model gives the plain model's tokens."""

import pytest
import torch
import torch.distributed as dist
from fine_tuning import LORA, RECIPES, TWO_LAYERS
from harness import long_but, sharded
from pool import on_ranks
from training import assert_close, assert_equal, batch_for, own_rows, refused, zoo_plan


def _generates(plan):
    model, reference, source = sharded(plan)
    own = torch.tensor([[5, 9, 7, 30, 41][: 3 + dist.get_rank()]])
    padded = {
        "input_ids": torch.tensor([[0, 0, 8], [4, 5, 6], [0, 7, 9]]),
        "attention_mask": torch.tensor([[0, 0, 1], [1, 1, 1], [0, 1, 1]]),
    }
    for options in [
        {"input_ids": own, "max_new_tokens": 2 + 2 * dist.get_rank()},
        {**padded, "max_new_tokens": 3},
        {**padded, "max_new_tokens": 2, "num_beams": 2},
        {"input_ids": own[:, :1], "max_new_tokens": 3, "do_sample": True},
    ]:
        found = []
        for each in (model, reference):
            torch.manual_seed(0)
            found.append(each.eval().generate(**options))
        assert_equal(*found)
    with pytest.warns(UserWarning, match="passed the plan's batch.seq_len"):
        long = {"input_ids": torch.arange(3, 15)[None], "max_new_tokens": 3}
        assert_equal(model.generate(**long), reference.generate(**long))
    with refused("not used by the model", Exception):
        model.generate(input_ids=own, no_such_option=1)
    batch = batch_for(source)
    loss = model.train().forward_backward(**own_rows(model, batch))
    assert_close(loss, reference.train()(**batch).loss)


@pytest.mark.parametrize("recipe", long_but(["pipeline"], RECIPES))
def test_each_rank_gets_the_tokens_for_its_own_prompts(recipe):
    lora = LORA if recipe == "tensor" else None
    options = {"model": {"lora": lora}, "batch": {"micro_batches": 2}}
    on_ranks(2, _generates, zoo_plan("llama", RECIPES[recipe], TWO_LAYERS, **options))
