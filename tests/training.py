"""What the tests of training scripts share."""

import json
import math
from functools import cache

import pytest
import torch
from harness import on_mesh, plan_for, sharded
from torch.distributed.tensor import DTensor
from zoo import DIRECTORY

from shardplan import InputError
from shardplan.config import Config
from shardplan.jobs.compare import TOLERANCE, differences
from shardplan.models import ModelSource
from shardplan.runtime.apply import shard, trace_as_planned

ONE_LAYER = {"num_hidden_layers": 1}
FSDP = {"dp_shard": 2}
TENSOR_PARALLEL = {"tp": 2, "sequence_parallel": True}
BOTH = {"dp_shard": 2, "tp": 2, "sequence_parallel": True}


@cache
def _plan(text, random):
    return plan_for(Config.model_validate_json(text), random)


def _ranks_of(recipe):
    return math.prod(recipe.get(key, 1) for key in ("dp_replicate", "dp_shard", "tp", "pp"))


def zoo_plan(name, recipe=FSDP, args=None, *, mesh=None, random=None, rows=4, **sections):
    """A recipe's plan, or with `mesh` a random one. `args` replace some of the model's."""
    if mesh is None:
        sections["recipe"] = recipe
    sections["train"] = {"precision": "fp32", **sections.get("train", {})}
    model = sections.pop("model", {})
    data = on_mesh(name, mesh or [_ranks_of(recipe)], rows, **sections).model_dump(
        mode="json", exclude_unset=True
    )
    data["model"].setdefault("args", {}).update(args or {})
    data["model"] |= model
    return _plan(json.dumps(data), random)


def own_plan(
    factory, recipe=FSDP, inputs="zoo_models.py:points", rows=4, batch=None, device="cpu", **model
):
    """For a model of `training_models.py`."""
    data = {
        "model": {"factory": f"training_models.py:{factory}", "inputs": inputs, **model},
        "batch": {"global_size": rows, **(batch or {})},
        "train": {"precision": "fp32"},
        "cluster": {"device": device, "devices_per_node": _ranks_of(recipe)},
        "recipe": recipe,
    }
    return _plan(json.dumps(data), None)


def source_of(plan):
    return ModelSource(plan.config, DIRECTORY)


def applied(model, plan, **options):
    loss = source_of(plan).loss
    return shard(model, plan, trace_as_planned(model, plan, loss), loss, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def tensors_of(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: whole(tensor.detach()).clone() for name, tensor in named}


def grads_of(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def assert_close(found, expected):
    """For two tensors, or two dicts of them."""
    if not isinstance(expected, dict):
        found, expected = {"": found.detach()}, {"": expected.detach()}
    assert found.keys() == expected.keys()
    (difference,) = differences({"tensors": found}, {"tensors": expected})
    assert difference.error < TOLERANCE, difference


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def own_rows(model, batch, shares=None):
    """This rank's rows of a batch for all data ranks."""
    data = model.data_shard
    rows = len(next(iter(batch.values())))
    shares = shares or [rows // data.num_replicas] * data.num_replicas
    return {key: tensor.split(shares)[data.rank] for key, tensor in batch.items()}


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output.loss


def assert_step_matches(model, reference, batch, own=None):
    """The loss and the gradients, which it leaves in both models."""
    loss = model.forward_backward(**(own or own_rows(model, batch)))
    expected = loss_of(reference(**batch))
    expected.backward()
    assert_close(loss, expected)
    assert_close(grads_of(model), grads_of(reference))


def batch_for(source, seed=0, rows=None, length=None):
    batch = source.config.batch
    return source.make_batch(rows or batch.global_size, length or batch.seq_len, seed)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_training_matches(plan, make_optimizer=sgd, steps=2):
    model, reference, source = sharded(plan)
    optimizers = make_optimizer(model), make_optimizer(reference)
    for step in range(steps):
        assert_step_matches(model, reference, batch_for(source, step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(tensors_of(model), tensors_of(reference))
    return model, reference


def refused(match, kind=InputError):
    return pytest.raises(kind, match=match)
