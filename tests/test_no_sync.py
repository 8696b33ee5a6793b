"""`no_sync` puts off the reduction of gradients, and a script can never see that it has."""

import pytest
from harness import sharded, with_limit
from pool import on_ranks
from training import assert_close, batch_for, grads_of, own_rows, zoo_plan

TWO_LAYERS = {"num_hidden_layers": 2}


def _reduced_bytes(model):
    """The loss and the label counts are a few bytes."""
    sizes = model._shardplan.ranks.bytes
    return sum(size for (kind, _), size in sizes.items() if "reduce" in kind)


def _accumulates(plan, reduces_early):
    model, reference, source = sharded(plan)
    is_staged = plan.pipeline is not None

    def backward(seed, rows=None):
        batch = batch_for(source, seed, rows)
        reference(**batch).loss.backward()
        if is_staged or seed % 2:
            model.forward_backward(**own_rows(model, batch))
        else:
            model(**own_rows(model, batch)).loss.backward()

    def assert_gradients_match():
        found, expected = grads_of(model), grads_of(reference)
        assert_close(found, {name: expected[name] for name in found})

    before = _reduced_bytes(model)
    with model.no_sync():
        backward(1)
        backward(3)
    early = _reduced_bytes(model) - before
    backward(5)
    late = _reduced_bytes(model) - before - early
    if not is_staged:
        assert (early > late) if reduces_early else (early < late / 20)
    assert_gradients_match()
    # On top of those gradients, through two programs, and read before any pass has reduced them.
    with model.no_sync():
        backward(7)
        backward(2, rows=2)
    assert_gradients_match()
    with model.no_sync():
        backward(9)
    for each in (model, reference):
        each.zero_grad()
    backward(4, rows=2)
    assert_gradients_match()


@pytest.mark.parametrize(
    "recipe",
    [{"dp_replicate": 2}, {"dp_shard": 2}, {"dp_shard": 2, "zero_stage": 1}, {"pp": 2}],
    ids=str,
)
def test_gradients_add_up_and_are_reduced_once(recipe):
    plan = zoo_plan("gpt2", recipe, TWO_LAYERS, batch={"micro_batches": 2})
    on_ranks(2, _accumulates, plan, False)


def _without_room(plan):
    with pytest.warns(UserWarning, match="still reduce-scattered"):
        _accumulates(plan, True)


def test_zero_3_still_scatters_where_whole_gradients_would_not_fit():
    plan = zoo_plan("gpt2", {"dp_shard": 2}, TWO_LAYERS, batch={"micro_batches": 2})
    tight = with_limit(plan.config, plan.estimate.peak_memory_bytes)
    on_ranks(2, _without_room, plan.model_copy(update={"config": tight}))
