"""What the tests of changes after `apply` share."""

import json
import math
from functools import cache
from unittest import mock

from harness import plan_for
from torch import Tensor
from training import assert_close, whole

from shardplan.config import Config
from shardplan.runtime.traces import chooser


@cache
def _plan(text, random):
    return plan_for(Config.model_validate_json(text), random)


def changing_plan(factory="Tunable", inputs="sequences", *, random=None, ranks=2, **sections):
    """For a model of `changing_models.py`. By default it is FSDP, with two micro-batches."""
    model = sections.pop("model", {})
    named = {"factory": factory, "inputs": inputs} | {k: v for k, v in model.items() if k != "args"}
    data = {
        "model": {key: f"changing_models.py:{name}" for key, name in named.items()},
        "batch": {"global_size": 8, "seq_len": 5, "micro_batches": 2},
        "train": {"precision": "fp32"},
        "cluster": {"device": "cpu", "devices_per_node": ranks},
    }
    data["model"]["args"] = model.get("args", {})
    if random is None:
        data["recipe"] = sections.pop("recipe", {"dp_shard": ranks})
    else:
        data["search"] = {"mesh": [2] * int(math.log2(ranks))}
    data |= {key: data.get(key, {}) | values for key, values in sections.items()}
    return _plan(json.dumps(data), random)


def own_part(model, batch, shares=None):
    """This rank's rows of the tensors that have as many as `x`."""
    shard, rows = model.data_shard, len(batch["x"])
    shares = shares or [rows // shard.num_replicas] * shard.num_replicas
    return {
        key: item.split(shares)[shard.rank]
        if isinstance(item, Tensor) and len(item) == rows
        else item
        for key, item in batch.items()
    }


def assert_same_gradients(model, reference):
    """Of the parameters that this pipeline stage holds. It then clears them."""
    found = {name: whole(p.grad) for name, p in model.named_parameters()}
    assert_close(found, {name: reference.get_parameter(name).grad for name in found})
    model.zero_grad()
    reference.zero_grad()


def assert_same_step(model, reference, batch, shares=None):
    loss, output = model.forward_backward(**own_part(model, batch, shares)), reference(**batch)
    expected = output["loss"] if isinstance(output, dict) else output
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, reference)
    return expected.item()


def counting_traces():
    return mock.patch.object(chooser, "trace", wraps=chooser.trace)
