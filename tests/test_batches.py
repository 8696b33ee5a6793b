"""Batches as data loaders make them: padded, packed, of changing length, and short."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import long, sharded
from pool import on_ranks
from training import (
    FSDP,
    ONE_LAYER,
    TENSOR_PARALLEL,
    assert_close,
    assert_step_matches,
    batch_for,
    own_plan,
    own_rows,
    refused,
    zoo_plan,
)


def _in_two_micro_batches(name, recipe=FSDP):
    return zoo_plan(name, recipe, ONE_LAYER, batch={"micro_batches": 2})


def _padded(lengths):
    tokens = torch.randint(3, 88, (len(lengths), max(lengths)), generator=torch.Generator())
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def _trimmed(batch):
    length = max(batch["attention_mask"].sum(1).tolist(), default=0)
    return {key: tensor[:, :length] for key, tensor in batch.items()}


def _changing_lengths(plan):
    model, reference, _ = sharded(plan)
    with mock.patch(
        "shardplan.runtime.traces.chooser.trace", side_effect=AssertionError("retraced")
    ):
        for lengths in ([12, 3, 5, 7], [2, 3, 9, 4], [3, 2, 2, 3], [5, 5, 5, 5]):
            batch = _padded(lengths)
            assert_step_matches(model, reference, batch, _trimmed(own_rows(model, batch)))
    with torch.no_grad():
        own = _trimmed(own_rows(model, _padded([4, 3, 9, 9])))
        assert_close(model(**own).logits, reference(**own).logits)


@pytest.mark.parametrize("recipe", [FSDP, TENSOR_PARALLEL], ids=["fsdp", "tp"])
def test_lengths_change_by_step_and_rank_without_a_retrace(recipe):
    on_ranks(2, _changing_lengths, _in_two_micro_batches("llama-padded", recipe))


def _few_labels(plan):
    model, reference, _ = sharded(plan)
    batch = _padded([12] * 4)
    for row, labelled in enumerate([0, 1, 5, 9]):
        batch["labels"][row, 1 + labelled :] = -100
    assert_step_matches(model, reference, batch)
    batch["labels"][:2] = -100
    assert_step_matches(model, reference, batch)


def test_tokens_weigh_the_same_in_micro_batches_of_0_1_5_and_9_labels():
    on_ranks(2, _few_labels, _in_two_micro_batches("llama-padded"))


def _short_text_batches(plan):
    model, reference, _ = sharded(plan)
    for shares in ([2, 1], [1, 0], [0, 2]):
        batch = _padded([7, 4, 9][: sum(shares)])
        assert_step_matches(model, reference, batch, _trimmed(own_rows(model, batch, shares)))


def _short_batches(plan):
    model, reference, source = sharded(plan)
    for shares in ([2, 1], [1, 0], [0, 2]):
        batch = batch_for(source, rows=sum(shares))
        assert_step_matches(model, reference, batch, own_rows(model, batch, shares))
    with refused("empty on every rank"):
        model.forward_backward(**{key: tensor[:0] for key, tensor in batch.items()})


@long
def test_a_last_batch_of_3_rows_or_of_1_matches():
    on_ranks(2, _short_text_batches, _in_two_micro_batches("llama-padded"))
    on_ranks(2, _short_batches, own_plan("Plain", batch={"micro_batches": 2}))
    on_ranks(2, _short_batches, zoo_plan("gpt2", args=ONE_LAYER))


def _packed(plan):
    model, reference, _ = sharded(plan)
    rows = [[3, 9], [12], [4, 2, 2], [5, 3]]
    documents = _padded([length for row in rows for length in row])
    is_token = documents["attention_mask"].bool()
    positions = torch.arange(12).expand(is_token.shape)[is_token]
    tokens = documents["input_ids"][is_token]
    labels = tokens.masked_fill(positions == 0, -100)
    flat = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    own = {k: v.split([24, 16])[dist.get_rank()].view(2, -1) for k, v in flat.items()}
    assert_step_matches(model, reference, documents, own)


def test_packed_rows_match_their_documents_run_apart():
    on_ranks(2, _packed, _in_two_micro_batches("llama-packed"))


def _wrong_kinds(plain, padded, packed):
    rank = dist.get_rank()
    full = _padded([6, 6])
    with_padding = _padded([6, 4]) if rank else full
    restarts = torch.tensor([0, 1, 2, 0, 1, 2] if rank else range(6)).expand(2, -1)
    for plan, batch, message in [
        (plain, with_padding, 'Rank 1: .*masking = "padded"'),
        (packed, with_padding, 'Rank 1: .*masking = "padded"'),
        (plain, {**full, "position_ids": restarts}, 'Rank 1: .*masking = "packed"'),
        (padded, {**with_padding, "position_ids": restarts}, 'Rank 1: .*masking = "packed"'),
        (plain, _padded([6 + rank] * 2), "differ in length"),
        (padded, _padded([12 + rank] * 2), "Rank 1: .*up to 12"),
        (padded, _padded([6] * (2 + rank)), "Rank 1: .*given 3 rows"),
        (padded, {**full, "num_items_in_batch": torch.tensor(10)}, "Leave num_items_in_batch"),
        (padded, {**full, "position_ids": torch.arange(6)[None] + rank}, "no batch dim"),
    ]:
        with refused(message):
            sharded(plan)[0].forward_backward(**batch)


def test_a_batch_of_the_wrong_kind_is_refused_on_every_rank():
    plans = [_in_two_micro_batches(name) for name in ("llama-padded", "llama-packed")]
    on_ranks(2, _wrong_kinds, zoo_plan("llama", args=ONE_LAYER), *plans)


def _sampled_by_global_rank(plan):
    model, _, _ = sharded(plan)
    with refused("model.data_shard.rank"):
        model.forward_backward(**_padded([6, 6, 6, 5 + dist.get_rank()]))


def test_different_batches_on_ranks_that_share_a_data_shard_are_refused():
    on_ranks(2, _sampled_by_global_rank, _in_two_micro_batches("llama-padded", TENSOR_PARALLEL))


def _leaves_out_an_input(plan):
    model, reference, source = sharded(plan)
    batch = {**batch_for(source), "hint": torch.ones(4, 10)}
    own = own_rows(model, batch)
    with refused("calls differ.*hint"):
        model.forward_backward(**{**own, "hint": None if dist.get_rank() else own["hint"]})
    assert_step_matches(model, reference, batch)


def test_an_optional_input_left_out_on_one_rank_raises_on_both():
    on_ranks(2, _leaves_out_an_input, own_plan("OptionalInput"))
