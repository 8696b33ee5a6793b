"""Calls that the plan did not price: they stay under its memory limit, or say that they may not."""

import warnings

import pytest
import torch
from changing import assert_same_gradients, changing_plan, own_part
from harness import long, sharded
from pool import on_ranks
from training import assert_close, batch_for, own_rows, zoo_plan

from shardplan.errors import InputError
from shardplan.jobs.meter import peak_bytes, training_state


def _with_limit(plan, share):
    limit = int(plan.estimate.peak_memory_bytes * share)
    cluster = plan.config.cluster.model_copy(update={"memory_limit": limit})
    return plan.model_copy(update={"config": plan.config.model_copy(update={"cluster": cluster})})


@torch.no_grad()
def _evaluates_in_parts(plan):
    model, reference, source = sharded(plan)
    for shares in ([4, 4], [4, 1]) if model.data_shard.num_replicas == 2 else ([8], [5]):
        batch = batch_for(source, rows=sum(shares))
        found, expected = model(**own_part(model, batch, shares)), reference(**batch)
        assert_close(found["loss"], expected["loss"])
        assert_close(found["logits"], own_part(model, {"x": expected["logits"]}, shares)["x"])
        torch.testing.assert_close(found["positive"], expected["positive"])


@pytest.mark.parametrize("recipe", [{"dp_shard": 2}, pytest.param({"pp": 2}, marks=long)])
def test_losses_rows_and_counts_of_a_cut_evaluation_match(recipe):
    on_ranks(2, _evaluates_in_parts, changing_plan(recipe=recipe))


@torch.no_grad()
def _evaluates_text(plan):
    model, reference, source = sharded(plan)
    batch = batch_for(source)
    batch["labels"][0, 2:] = -100
    own = own_rows(model, batch | {"attention_mask": torch.ones_like(batch["labels"])})
    found, expected = model.eval()(**own), reference.eval()(**batch)
    assert_close(found.loss, expected.loss)
    assert_close(found.logits, own_rows(model, {"logits": expected.logits})["logits"])


@long
def test_labelled_tokens_weigh_alike_in_a_cut_evaluation():
    plan = zoo_plan("llama", args={"num_hidden_layers": 1}, batch={"micro_batches": 2})
    on_ranks(2, _evaluates_text, plan)


def _measure(plan, habit):
    """The habit's peak as a share of the limit, and the warnings that came before it."""
    model, _, source = sharded(plan)
    optimizer, own = torch.optim.AdamW(model.parameters()), own_rows(model, batch_for(source))

    def step(set_to_none=True):
        model.forward_backward(**own)
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    habits = {
        "evaluate": torch.no_grad()(lambda: model(**own)),
        "accumulate": lambda: (model.forward_backward(**own), step()),
        "keep zeros": lambda: (step(False), step()),
    }
    step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = peak_bytes(habits[habit], training_state(model, optimizer))
    said = [str(each.message) for each in caught if "memory limit" in str(each.message)]
    return peak / plan.config.cluster.memory_limit, said


def _many_tokens(**args):
    model = {"args": {"width": 8, "classes": 512, **args}}
    batch = {"global_size": 16, "seq_len": 32, "micro_batches": 4}
    plan = changing_plan("Wide", "tokens", model=model, batch=batch, search={"loss_chunks": 4})
    return _with_limit(plan, 1.02)


def _many_weights(recipe, micro_batches):
    model, batch = {"args": {"width": 128, "classes": 32}}, {"micro_batches": micro_batches}
    plan = changing_plan("Wide", "tokens", model=model, batch=batch, recipe=recipe)
    return _with_limit(plan, 1.02)


def test_evaluating_a_whole_step_stays_under_the_limit():
    for share, said in on_ranks(2, _measure, _many_tokens(), "evaluate"):
        assert share <= 1 and not said


def test_logits_that_cannot_fit_are_announced():
    for share, said in on_ranks(2, _measure, _many_tokens(returns_logits=True), "evaluate"):
        assert share > 1 and len(said) == 1 and "whole outputs" in said[0]


@pytest.mark.parametrize("habit", ["accumulate", "keep zeros"])
def test_sharded_gradients_that_are_kept_stay_under_the_limit(habit):
    for share, _ in on_ranks(2, _measure, _many_weights({"dp_shard": 2}, 2), habit):
        assert share <= 1


@pytest.mark.parametrize("recipe", [{"dp_shard": 2}, pytest.param({"dp_replicate": 2}, marks=long)])
def test_kept_gradients_that_the_plan_has_no_room_for_are_announced(recipe):
    for share, said in on_ranks(2, _measure, _many_weights(recipe, 1), "accumulate"):
        assert share > 1 and len(said) == 1 and "earlier gradients" in said[0]


def _accumulates(plan):
    model, reference, source = sharded(plan)
    for seed in range(3):
        batch = batch_for(source, seed)
        model.forward_backward(**own_part(model, batch))
        reference(**batch)["loss"].backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("recipe", [{"dp_shard": 2}, pytest.param({"tp": 2}, marks=long)])
def test_steps_add_up_in_gradients_that_are_already_there(recipe):
    on_ranks(2, _accumulates, changing_plan(recipe=recipe))


def _steps_with_gradients_off(plan):
    model, _, source = sharded(plan)
    batch = own_part(model, batch_for(source))
    with torch.inference_mode(), pytest.raises(InputError, match="call the model itself"):
        model.forward_backward(**batch)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        model.forward_backward(**batch)
    return [str(each.message) for each in caught]


def test_forward_backward_is_not_taken_for_an_evaluation():
    (warning,), _ = on_ranks(2, _steps_with_gradients_off, changing_plan())
    assert "adds to the gradients even under no_grad" in warning
