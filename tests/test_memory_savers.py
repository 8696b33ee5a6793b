"""The chunked loss and optimizer offload, on real ranks."""

import pytest
import torch
from harness import (
    assert_match,
    factory_config,
    least_memory,
    long,
    on_mesh,
    plan_for,
    sharded,
    with_limit,
)
from pool import on_ranks
from test_pipelines import measured_peak, own_rows, staged

import shardplan
from shardplan.errors import InputError


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(name, marks=long) for name in ("gemma2", "bert"))]
)
def test_a_chunked_loss_matches(name):
    config = on_mesh(name, (2,), search={"loss_chunks": 3})
    plans = [plan_for(config, seed) for seed in range(3)]
    plans.append(plan_for(on_mesh(name, (2,), recipe={"tp": 2}, search={"loss_chunks": 3})))
    assert {plan.loss_chunks for plan in plans} == {3}
    assert_match(*plans)


def test_shifted_and_transposed_logits_are_chunked_too():
    model = {"factory": "sweep.own_samples:Head", "inputs": "sweep.own_samples:labelled_batch"}
    sections = {"model": model, "batch": {"seq_len": 6}, "search": {"loss_chunks": 3}}
    assert_match(*(plan_for(factory_config("", "", (2,), 8, **sections), n) for n in range(3)))


def wordy(**sections):
    return staged(
        "llama", 1, 1, global_size=32, micro_batches=1, model={"vocab_size": 4096}, **sections
    )


def test_the_search_chunks_the_loss_only_when_the_logits_do_not_fit():
    loose = plan_for(wordy())
    tight = plan_for(with_limit(wordy(), loose.estimate.peak_memory_bytes * 0.6))
    assert loose.loss_chunks == 1 < tight.loss_chunks
    assert tight.estimate.flops == loose.estimate.flops
    assert tight.estimate.recomputed_flops > 0
    assert on_ranks(1, measured_peak, tight) == pytest.approx(
        [tight.estimate.peak_memory_bytes], rel=0.03
    )


def test_a_loss_that_cannot_be_chunked_is_refused():
    config = factory_config(
        "Chain", "narrow", (1,), 8, {"widths": [32] * 3}, search={"loss_chunks": 2}
    )
    with pytest.raises(InputError, match="not a plain cross-entropy"):
        plan_for(config)


def heavy(**search):
    return factory_config("Chain", "narrow", (2,), 4, {"widths": [32, *[256] * 12]}, search=search)


def trained_weights(plan, folder):
    model, _, source = sharded(plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(3):
        model.forward_backward(**own_rows(model, source.make_batch(4, None, step)))
        optimizer.step()
        assert all(parameter.grad is not None for parameter in model.parameters())
        scheduler.step()
        optimizer.zero_grad()
        if step == 1:
            shardplan.save(folder, model, optimizer)
            optimizer.state.clear()
            shardplan.load(folder, model, optimizer)
    return [parameter.full_tensor().detach() for parameter in model.parameters()]


def test_offloaded_optimizer_state_saves_memory_and_changes_no_weight(tmp_path):
    limit = int(least_memory(heavy()) * 0.8)
    plan = plan_for(with_limit(heavy(offload_optimizer=True), limit))
    assert plan.schedule.offload_optimizer
    assert 0.95 * plan.estimate.peak_memory_bytes <= max(on_ranks(2, measured_peak, plan)) <= limit
    schedule = plan.schedule.model_copy(update={"offload_optimizer": []})
    resident = plan.model_copy(update={"schedule": schedule})
    weights = [on_ranks(2, trained_weights, each, str(tmp_path))[0] for each in (plan, resident)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
