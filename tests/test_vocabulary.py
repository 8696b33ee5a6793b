"""The vocabulary-parallel embedding and loss."""

import torch
from harness import assert_match, factory_config, plan_for, sharded
from pool import on_ranks

from shardplan.compat.torch_private import TorchDispatchMode

VOCABULARY = 50_257


def plan_of(factory, mesh, **args):
    pins = {"embed.weight": [0, -1]}
    search = {"mesh": list(mesh), "pin": pins}
    return plan_for(factory_config(factory, "words", mesh, 2, args, search=search))


def look_up(plan):
    model, reference, source = sharded(plan)
    words = source.make_batch(2, None)["words"]
    ranks = model._shardplan.ranks
    ranks.calls.clear()
    with torch.no_grad():
        assert torch.equal(model(words), reference(words))
    return dict(ranks.calls), model.program_source()


def test_a_row_split_lookup_is_bit_identical_and_reduces_once():
    plan = plan_of("Lookup", (3,))
    assert plan.mesh.data_axes == []
    calls, code = on_ranks(3, look_up, plan)[0]
    assert calls == {("all_reduce", (0,)): 1}
    assert "masked_embedding" in code


class WidestTensor(TorchDispatchMode):
    widest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.dim() > 1:
            self.widest = max(self.widest, *result.shape)
        return result


def widest_dim(plan):
    model, _, source = sharded(plan)
    with WidestTensor() as watch:
        model.forward_backward(**source.make_batch(2, None))
    return watch.widest


def test_no_rank_holds_the_whole_table_or_the_whole_logits():
    plan = plan_of("TiedWords", (3,), smoothing=0.1, weighted=True)
    assert max(on_ranks(3, widest_dim, plan)) == -(-VOCABULARY // 3)
    assert_match(plan, plan_of("TiedWords", (3,), smoothing=0.0, weighted=False))
