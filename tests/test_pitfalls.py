"""Faults that users of other sharding tools have met, each named by its symptom.

Those about weights, checkpoints, batches and the training loop are in `test_meta_models.py`,
`test_checkpoints.py`, `test_batches.py` and `test_own_loop.py`. Those about recomputation, offload
and planning are in `test_schedules.py`, `test_estimates.py`, `test_solver.py` and
`test_plan_and_check.py`.
"""

import json
from pathlib import Path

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
    assert_training_matches,
    batch_for,
    own_plan,
    own_rows,
    refused,
    tensors_of,
    zoo_plan,
)

from shardplan import TraceError
from shardplan.cli.main import main
from shardplan.plan import write_plan
from shardplan.plan.model import Schedule
from shardplan.runtime.optim.state_offload import is_offloaded


def _trains(*plans):
    for plan in plans:
        model, _ = assert_training_matches(plan, steps=3)
        for parameter in model.parameters():
            if all(placement.is_replicate() for placement in parameter.placements):
                copies = [None] * dist.get_world_size()
                dist.all_gather_object(copies, parameter.to_local().tolist())
                assert copies[0] == copies[1]


def test_norm_weights_stay_identical_on_ranks_that_split_the_sequence():
    plan = zoo_plan("gpt2", TENSOR_PARALLEL, ONE_LAYER)
    assert plan.parameters["transformer.ln_f.weight"].stored_dims_mapping == [[]]
    assert any(each.kind == "reduce_scatter" for each in plan.estimate.collectives)
    on_ranks(2, _trains, plan)


@pytest.mark.parametrize(
    "recipe", [{"dp_replicate": 2}, *({**FSDP, "zero_stage": n} for n in (1, 2, 3))]
)
def test_gradients_do_not_shrink_under_any_parameter_layout(recipe):
    on_ranks(2, _trains, own_plan("Plain", recipe, batch={"micro_batches": 2}))


def test_the_two_uses_of_a_tied_weight_do_not_part_ways():
    settings = {"args": ONE_LAYER, "mesh": [2], "search": {"loss_chunks": 1}}
    plans = [zoo_plan("gpt2", random=seed, **settings) for seed in range(4)]
    layouts = [(p.ops.get("transformer.wte:embedding"), p.ops["lm_head:linear"]) for p in plans]
    assert any(lookup != head for lookup, head in layouts)
    on_ranks(2, _trains, *plans)


def _routes_apart(plan):
    model, reference, source = sharded(plan)
    assert_step_matches(model, reference, batch_for(source, seed=5))
    # A row of one token goes to one expert throughout.
    layer, chosen = reference.model.layers[0].mlp, {}
    for token in range(3, 88):
        with layer.gate.register_forward_hook(
            lambda _, __, out, t=token: chosen.update({int(out[-1][0]): t})
        ):
            reference(torch.tensor([[token]]))
    tokens = torch.tensor([chosen[0], chosen[1]]).repeat_interleave(2)[:, None].repeat(1, 12)
    assert_step_matches(model, reference, {"input_ids": tokens, "labels": tokens})


@long
def test_mixtral_matches_however_it_routes_even_with_an_expert_to_each_rank():
    experts = {**ONE_LAYER, "num_local_experts": 2, "num_experts_per_tok": 1}
    on_ranks(2, _routes_apart, zoo_plan("mixtral", args=experts))


def test_a_branch_on_a_tensors_value_is_never_frozen_in():
    with refused("(?s)Branching.*x.sum", TraceError):
        own_plan("Branching")


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_the_common_architectures_plan_on_the_installed_transformers(name):
    assert zoo_plan(name, args=ONE_LAYER).ops_without_rule == []


def test_an_op_without_a_rule_is_named_and_its_backward_matches():
    plan = own_plan("Unusual")
    assert any("cube" in name for name in plan.ops_without_rule)
    on_ranks(2, _trains, plan)


def test_the_report_says_how_each_module_is_split_and_what_it_costs(tmp_path, capsys):
    write_plan(zoo_plan("gpt2", TENSOR_PARALLEL, ONE_LAYER), tmp_path / "plan.json")
    assert main(["explain", str(tmp_path / "plan.json"), "--modules"]) == 0
    report = capsys.readouterr().out
    assert all(word in report for word in ("mlp.c_fc", "column-parallel", "row-parallel"))
    fields = json.loads((tmp_path / "plan.json").read_text())
    page = (Path(__file__).parents[1] / "docs/plan-format.md").read_text()
    assert [field for field in fields if f"`{field}" not in page] == []


def _odd_vocabulary(plan):
    model, reference, source = sharded(plan)
    batch = batch_for(source)
    batch["labels"] = batch["labels"].clone()
    batch["labels"][:, 2], batch["labels"][:, 4] = 10, -100
    assert_step_matches(model, reference, batch)
    assert model(**batch).logits.shape[-1] == 11


@long
def test_a_vocabulary_of_11_split_two_ways_gives_padding_no_probability():
    plan = zoo_plan("llama", TENSOR_PARALLEL, {**ONE_LAYER, "vocab_size": 11})
    assert plan.parameters["lm_head.weight"].dims_mapping[0]
    on_ranks(2, _odd_vocabulary, plan)


def _dropout_masks(plan):
    model, _, source = sharded(plan)
    torch.manual_seed(dist.get_rank())
    batch = own_rows(model, batch_for(source))
    return [(model(**batch)[1] == 0).tolist() for _ in range(2)]


def test_dropout_masks_differ_across_data_ranks_and_steps():
    first, second = on_ranks(2, _dropout_masks, own_plan("Noise"))
    assert first[0] != second[0] and first[0] != first[1]


def _accumulates_and_updates(plan):
    model, reference, source = sharded(plan)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    for seed in range(9):
        assert_step_matches(model, reference, batch_for(source, seed))
        for optimizer in optimizers if seed % 3 == 2 else ():
            optimizer.step()
            optimizer.zero_grad()
    assert all(is_offloaded(state["momentum_buffer"]) for state in optimizers[0].state.values())
    assert_close(tensors_of(model), tensors_of(reference))


def test_an_offloaded_optimizer_loses_none_of_several_backward_calls():
    plan = own_plan("Plain")
    schedule = Schedule(offload_optimizer=list(plan.parameters))
    on_ranks(2, _accumulates_and_updates, plan.model_copy(update={"schedule": schedule}))


def _trains_adapters(plan):
    before = tensors_of(sharded(plan)[1])
    model, _ = assert_training_matches(plan)
    for name, tensor in tensors_of(model).items():
        assert torch.equal(tensor, before[name]) == ("lora_" not in name)


@long
def test_frozen_layers_cut_no_gradient_off_from_adapters_in_recomputed_blocks():
    two, recomputed = {"num_hidden_layers": 2}, {"recompute": "full"}
    plan = zoo_plan("llama-lora", args=two, search=recomputed)
    assert plan.estimate.recomputed_flops
    on_ranks(2, _trains_adapters, plan)
    states = [
        max(phase.first_peak.optimizer for phase in each.estimate.timeline)
        for each in (plan, zoo_plan("llama", args=ONE_LAYER))
    ]
    assert 0 < states[0] < states[1] / 5
