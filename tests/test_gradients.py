"""Gradients that are reduced where they lie must not be anyone else's too."""

import torch
from harness import assert_match, factory_config, plan_for, sharded
from pool import on_ranks
from torch.distributed.tensor import DTensor, Partial


def offsets_plan():
    model = {"factory": "speed_models.py:Offsets", "inputs": "speed_models.py:planes"}
    sections = {"recipe": {"dp_replicate": 2}, "batch": {"micro_batches": 2}}
    return plan_for(factory_config("", "", (2,), 4, model=model, **sections))


def test_large_weights_that_autograd_gives_one_gradient_are_each_reduced_once():
    assert_match(offsets_plan())


def after_adam(plan):
    model, reference, source = sharded(plan)
    batch, optimizers = source.make_batch(4, None), []
    for each in (model, reference):
        optimizers.append(torch.optim.AdamW(each.parameters(), lr=0.1, amsgrad=True))
    for _ in range(2):
        model.forward_backward(x=batch["x"].chunk(2)[model.data_shard.rank])
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.grad = ours.grad.full_tensor().clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs)
        assert isinstance(optimizers[0].state[ours]["exp_avg"], DTensor)


def test_adam_on_shards_makes_the_same_update_and_keeps_sharded_state():
    on_ranks(2, after_adam, offsets_plan())


def after_adam_on_partial_gradients(plan):
    model, reference, _ = sharded(plan)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        own = torch.full(ours.shape, (-1.0, 3.0)[model.data_shard.rank])
        ours.grad = DTensor.from_local(own, ours.device_mesh, [Partial()])
        theirs.grad = torch.full_like(theirs, 2.0)
    for each in (model, reference):
        torch.optim.Adam(each.parameters(), lr=0.1).step()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


def test_adam_sums_a_gradient_that_the_script_left_partial():
    on_ranks(2, after_adam_on_partial_gradients, offsets_plan())
