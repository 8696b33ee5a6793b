"""Fused AdamW and Muon: priced, run with sharded state, and offered where they would fit."""

import pytest
import torch
from harness import long, on_mesh, plan_for, sharded, with_limit
from pool import on_ranks
from training import assert_close, batch_for, own_rows, source_of, tensors_of, zoo_plan

from shardplan import NoPlanFitsError
from shardplan.jobs.dry_run import dry_run
from shardplan.jobs.verify import verify

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}


def _with_muon(plan):
    model, reference, source = sharded(plan)
    matrices = [[p for n, p in m.named_parameters() if "_proj" in n] for m in (model, reference)]
    optimizers = [torch.optim.Muon(each, lr=0.02) for each in matrices]
    for step in range(2):
        model.forward_backward(**own_rows(model, batch_for(source, step)))
        # Muon's iteration in bf16 magnifies rounding, so both get the very same gradients.
        for ours, theirs in zip(*matrices, strict=True):
            theirs.grad = ours.grad.full_tensor().clone()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    assert_close(tensors_of(model), tensors_of(reference))
    for weight, state in optimizers[0].state.items():
        assert state["momentum_buffer"].to_local().numel() == weight.numel() // 2


@pytest.mark.parametrize("recipe", [{"dp_shard": 2}, {"tp": 2}], ids=str)
def test_muon_keeps_its_momentum_sharded(recipe):
    on_ranks(2, _with_muon, zoo_plan("llama", recipe, {"num_hidden_layers": 1}))


def _peak(plan):
    return verify(plan, source_of(plan))["peak_memory_bytes"]


@long
@pytest.mark.parametrize("optimizer", ["adamw-fused", "muon"])
def test_the_peak_is_as_estimated(optimizer, request):
    plan = zoo_plan("llama", {"dp_shard": 2}, WIDE, train={"optimizer": optimizer})
    dry = dry_run(plan, request.path, lambda _: None)["peak_memory_bytes"]
    for peak in (on_ranks(2, _peak, plan)[0], dry):
        assert 0.98 <= peak["estimated"] / peak["measured"] <= 1.05


@long
def test_a_refusal_names_the_optimizer_that_would_fit():
    def config(optimizer):
        sections = {"cluster": {"device": "h100"}, "train": {"optimizer": optimizer}}
        found = on_mesh("llama", (2,), 4, **sections)
        args = {**found.model.args, **WIDE, "num_hidden_layers": 24}
        return found.model_copy(update={"model": found.model.model_copy(update={"args": args})})

    weights = plan_for(config("adamw-fused")).estimate.resident_bytes
    state = 4 * (2 * 256 * (256 + 128) + 3 * 256 * 512) * 24 // 2
    assert weights >= 4 * state
    with pytest.raises(NoPlanFitsError, match=r'would fit with.*train.optimizer = "adamw-fused"'):
        plan_for(with_limit(config("adamw"), 4.6 * state))
    assert plan_for(with_limit(config("adamw-fused"), 4.6 * state))
